"""Makes a scorer in Python an entry of a compiler's registry."""

import inspect
import itertools
import secrets
from collections.abc import Collection, Sequence

from . import _core
from ._compiler import Compiler, Scorer, literal
from ._errors import InputError, warn
from ._nvidia_form import NvidiaForm
from ._scorer_identity import identity, name_of, overrides
from ._scorer_inputs import Undigestible, digest_of


def takes_view(scorer: Scorer) -> bool:
    return len(inspect.signature(scorer.score).parameters) == 1


def inputs_of(scorer: object) -> str:
    """A digest of all that it can read, or else a mark that no stored result has."""
    try:
        return digest_of(scorer)
    except Undigestible as cause:
        warn(f"{type(scorer).__name__} is measured anew each time, as a change to it could not be noticed: {cause}")
        return f"unknown-{secrets.token_hex(8)}"


def marks_of(family: Sequence[object], compiler: Compiler, leave_out: Collection[str]) -> list[str]:
    """The arguments that tell the first of `family`, which holds the others, from scorers of the same name."""
    marks = [f"{key}={literal(text)}" for key, text in identity(family, leave_out).items() if text]
    compiler.scorer_marks[type(family[0]).__name__] = ", ".join(marks)
    return [*marks, f"inputs={literal(inputs_of(family[0]))}"] if compiler.digests_inputs else marks


def registered_name(scorer: Scorer, compiler: Compiler, derives_from_builtin: bool) -> str:
    if id(scorer) in compiler.scorer_names:
        return compiler.scorer_names[id(scorer)]
    needs = scorer.needs() if takes_view(scorer) or overrides(scorer, "needs") else NvidiaForm.USUAL_NEEDS
    if not isinstance(needs, _core.Needs):
        raise InputError(f"{type(scorer).__name__}.needs() must return Needs, but returned {needs!r:.60}")
    score = scorer.score if takes_view(scorer) else NvidiaForm(scorer, needs, compiler.model)
    update, pins = (getattr(scorer, hook) if overrides(scorer, hook) else None for hook in ("update", "pins"))
    # The registry ignores underscores in names.
    taken = {name.replace("_", "") for name in ["none", *compiler.registry.names()]}
    names = itertools.chain([name_of(scorer)], (f"{name_of(scorer)}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name.replace("_", "") not in taken)
    _core.add_scorer(compiler.registry, name, needs, score, update, pins, derives_from_builtin)
    compiler.scorer_names[id(scorer)] = name
    return name
