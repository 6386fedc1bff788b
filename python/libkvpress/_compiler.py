"""Turns presses into the library's own, by way of their specs. A scorer in Python becomes an entry of the registry."""

import inspect
import itertools
import numbers
import os
import re
import secrets

from . import _core
from ._errors import InputError, warn
from ._nvidia_form import ModelAccess, NvidiaForm
from ._press import BasePress, BuiltinPress, BuiltinScorer, NoRatio, PressLike, ScorerPress
from ._scorer_identity import declares, identity, name_of, overrides, scorers_within
from ._scorer_inputs import Undigestible, digest_of

BUDGET = ("compression_ratio", "budget")
# NVIDIA's package calls these, and we do not, so a press that has its own would not do what its author meant.
UNSERVED_METHODS = ("compress", "forward_hook")
# It counts only if the scorer's own score() calls it.
SCORING_HELPERS = ("compute_window_attention",)


def literal(value: object) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Real):
        return str(int(value)) if isinstance(value, numbers.Integral) else repr(float(value))
    if isinstance(value, str | os.PathLike):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", os.fspath(value)) + '"'
    if hasattr(value, "tolist"):
        return literal(value.tolist())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    raise InputError(f"a press's parameter must be a number, a string or a list of numbers, but got {value!r:.60}")


def call(name: str, arguments: list[str]) -> str:
    return f"{name}({', '.join(arguments)})" if arguments else name


def takes_view(scorer: ScorerPress) -> bool:
    return len(inspect.signature(scorer.score).parameters) == 1


def inputs_of(scorer: ScorerPress) -> str:
    """A digest of all that it can read, or else a mark that no stored result has."""
    try:
        return digest_of(scorer)
    except Undigestible as cause:
        warn(f"{type(scorer).__name__} is measured anew each time, as a change to it could not be noticed: {cause}")
        return f"unknown-{secrets.token_hex(8)}"


class Compiler:
    """Holds the registry that the specs which it writes refer to."""

    def __init__(self, model: ModelAccess | None = None, *, digests_inputs: bool = False) -> None:
        """With `digests_inputs`, a Python scorer's spec changes with anything that it reads, which takes longer."""
        self.registry = _core.Registry()
        self.scorer_marks: dict[str, str] = {}  # By a Python scorer's class: the end of its spec
        self._model = model
        self._digests_inputs = digests_inputs
        self._names: dict[int, str] = {}  # Of the Python scorers so far, by their ids

    def compile(self, press: PressLike) -> _core.Press:
        return self.registry.make(self.spec_of(press))

    def spec_of(self, press: PressLike) -> str:
        if press is None or isinstance(press, str):
            return "none" if press is None else press
        if not isinstance(press, BasePress):
            is_class = isinstance(press, type) and issubclass(press, BasePress)
            advice = f"; call it, as in {press.__name__}()" if is_class else ", which is none of libkvpress's"
            raise InputError(f"expected a press or a spec, but got {press if is_class else type(press)}{advice}")
        is_python = isinstance(press, ScorerPress) and overrides(press, "score")
        for method in UNSERVED_METHODS if is_python else UNSERVED_METHODS + SCORING_HELPERS:
            if overrides(press, method):
                raise InputError(f"{type(press).__name__} has its own {method}(), but only a score() can be in Python")
        if self._model is not None and overrides(press, "post_init_from_model"):
            press.post_init_from_model(self._model.model)
        if isinstance(press, ScorerPress) and is_python:
            return self._python_spec(press)
        if not isinstance(press, BuiltinPress):
            raise InputError(f"{type(press).__name__} must derive from ScorerPress and have a score()")
        for method in ("score", "needs", "pins", "update"):
            if overrides(press, method):
                raise InputError(f"{type(press).__name__} has a {method}(), which only a scorer's own score() can use")
        return self.builtin_spec(press)

    def builtin_spec(self, press: BuiltinPress, with_budget: bool = True) -> str:
        arguments: list[str] = []
        for name, default in press._defaults.items():
            value = getattr(press, name)
            if name in press._inner:
                arguments += map(self.spec_of, value if isinstance(value, list | tuple) else [value])
            elif literal(value) != literal(default) and (with_budget or name not in BUDGET):
                arguments.append(f"{name}={literal(value)}")
        return call(press._name, sorted(arguments, key=lambda argument: bool(re.match(r"\w+=", argument))))

    def _python_spec(self, scorer: ScorerPress) -> str:
        name = self._names.get(id(scorer)) or self._register(scorer)
        family = list(scorers_within(scorer, set()))
        arguments = [self.builtin_spec(own, with_budget=False) for own in family if isinstance(own, BuiltinScorer)]
        # NVIDIA's classes have no `budget`, so a scorer that was written for them means something of its own by one.
        budget = BUDGET[:1] if not takes_view(scorer) and declares(scorer, "budget") else BUDGET
        for option in budget:
            value = getattr(scorer, option)
            if value is not None and not isinstance(value, NoRatio):
                arguments.append(f"{option}={literal(value)}")
        marks = [f"{key}={literal(text)}" for key, text in identity(family, leave_out=budget).items() if text]
        self.scorer_marks[type(scorer).__name__] = ", ".join(marks)
        if self._digests_inputs:
            marks.append(f"inputs={literal(inputs_of(scorer))}")
        return call(name, arguments + marks)

    def _register(self, scorer: ScorerPress) -> str:
        needs = scorer.needs() if takes_view(scorer) or overrides(scorer, "needs") else NvidiaForm.USUAL_NEEDS
        if not isinstance(needs, _core.Needs):
            raise InputError(f"{type(scorer).__name__}.needs() must return Needs, but returned {needs!r:.60}")
        score = scorer.score if takes_view(scorer) else NvidiaForm(scorer, needs, self._model)
        update, pins = (getattr(scorer, hook) if overrides(scorer, hook) else None for hook in ("update", "pins"))
        # The registry ignores underscores in names.
        taken = {name.replace("_", "") for name in ["none", *self.registry.names()]}
        names = itertools.chain([name_of(scorer)], (f"{name_of(scorer)}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name.replace("_", "") not in taken)
        _core.add_scorer(self.registry, name, needs, score, update, pins, isinstance(scorer, BuiltinScorer))
        self._names[id(scorer)] = name
        return name
