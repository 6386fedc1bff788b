"""The bases of all presses. A press is a plain description, which is compiled each time that it is put to use."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from ._compiler import Compilable, Compiler, call, literal
from ._compiler import PressLike as PressLike  # For presses.pyi
from ._core import Extent, LayerView, Needs, Pins
from ._errors import InputError
from ._nvidia_form import call_with_view, ratio_in_force
from ._optional import pressing
from ._scorer_identity import attributes, declares, overrides
from ._scorer_registration import marks_of, registered_name, takes_view

BUDGET = ("compression_ratio", "budget")
# NVIDIA's package calls these, and we do not, so a press that has its own would not do what its author meant.
UNSERVED_METHODS = ("compress", "forward_hook")
# It counts only if the scorer's own score() calls it.
SCORING_HELPERS = ("compute_window_attention",)


class BasePress(Compilable):
    """A method of compression. To write one, derive from `ScorerPress`."""

    @property
    def spec(self) -> str:
        """The press as the `kvpress` program takes it, without the parameters that have their defaults."""
        return Compiler().spec_of(self)

    def __call__(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        """Within `with press(model):`, a transformers model that starts a sequence gets a `Cache` with this press."""
        return pressing(model, self)

    def post_init_from_model(self, model: torch.nn.Module) -> None:
        """Is called before the press meets a transformers model."""

    def _spec_in(self, compiler: Compiler) -> str:
        kind = type(self).__name__
        is_python = isinstance(self, ScorerPress) and overrides(self, "score")
        for method in UNSERVED_METHODS if is_python else UNSERVED_METHODS + SCORING_HELPERS:
            if overrides(self, method):
                raise InputError(f"{kind} has its own {method}(), but only a score() can be in Python")
        if compiler.model is not None and overrides(self, "post_init_from_model"):
            self.post_init_from_model(compiler.model.model)
        if isinstance(self, ScorerPress) and is_python:
            return self._python_spec(compiler)
        if not isinstance(self, BuiltinPress):
            raise InputError(f"{kind} must derive from ScorerPress and have a score()")
        for method in ("score", "needs", "pins", "update"):
            if overrides(self, method):
                raise InputError(f"{kind} has a {method}(), which only a scorer's own score() can use")
        return self._builtin_spec(compiler)


class NoRatio(float):
    """Reads as 0, which scorers written for NVIDIA's package expect, but counts as no ratio at all."""


@dataclass
class ScorerPress(BasePress):
    """A press that scores entries. Each head keeps its pinned entries, and then its highest scores.

    Override `score`, and make the class a dataclass if it has parameters. Its methods may be called from any thread.
    Caches call this very object, so change it only once they are done with it.
    """

    compression_ratio: float | None = NoRatio()
    """The fraction of entries to remove."""
    budget: int | None = field(default=None, kw_only=True)
    """The entries to keep per head, in place of a ratio."""

    def __post_init__(self) -> None:
        if self.compression_ratio is not None and not 0 <= self.compression_ratio < 1:
            raise InputError(f"compression_ratio must be in [0, 1), but got {self.compression_ratio}")

    def score(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Higher scores stay. It takes one of two forms:

        score(self, view: LayerView) returns [heads, entries].
        score(self, module, hidden_states, keys, values, attentions, kwargs), as in NVIDIA's package, returns
        [1, heads, entries].
        """
        raise NotImplementedError(f"{type(self).__name__} has no score()")

    def needs(self) -> Needs:
        """What `score(view)` reads besides the cache. Reading more is an error."""
        return Needs()

    def pins(self, extent: Extent) -> Pins:
        """The entries of a head that stay whatever their score. They count against the budget."""
        return Pins()

    def update(self, view: LayerView) -> torch.Tensor:
        """With `Needs(tally=True)`, is called after every step, and returns what `view.tally()` is from now on."""
        raise NotImplementedError(f"{type(self).__name__} asks for a tally, but has no update()")

    def _python_spec(self, compiler: Compiler) -> str:
        name = registered_name(self, compiler, derives_from_builtin=isinstance(self, BuiltinScorer))
        family = list(self._scorers_within(set()))
        arguments = [own._builtin_spec(compiler, with_budget=False) for own in family if isinstance(own, BuiltinScorer)]
        # NVIDIA's classes have no `budget`, so a scorer that was written for them means something of its own by one.
        budget = BUDGET[:1] if not takes_view(self) and declares(self, "budget") else BUDGET
        for option in budget:
            value = getattr(self, option)
            if value is not None and not isinstance(value, NoRatio):
                arguments.append(f"{option}={literal(value)}")
        return call(name, arguments + marks_of(family, compiler, leave_out=budget))

    def _scorers_within(self, seen: set[int]) -> Iterator["ScorerPress"]:
        """Itself, and those that it holds."""
        seen.add(id(self))
        yield self
        for value in attributes(self).values() if overrides(self, "score") else []:
            for member in value if isinstance(value, list | tuple) else [value]:
                if isinstance(member, ScorerPress) and id(member) not in seen:
                    yield from member._scorers_within(seen)

    if not TYPE_CHECKING:  # Which would take it to mean that any attribute exists

        def __getattribute__(self, name: str) -> Any:
            scorer, ratio = ratio_in_force.get() if name == "compression_ratio" else (None, None)
            return ratio if scorer is self else super().__getattribute__(name)


class BuiltinPress(BasePress):
    """The base of the classes that are made from the library's registry."""

    _name: ClassVar[str]
    _defaults: ClassVar[dict[str, Any]]  # In the order of the registry
    _inner: ClassVar[tuple[str, ...]]  # The parameters that hold presses

    def __post_init__(self) -> None:
        if "_name" in vars(type(self)):  # A subclass may not be whole yet.
            Compiler().compile(self)

    def __setattr__(self, name: str, value: object) -> None:
        if "_name" in vars(type(self)) and name not in self._defaults:
            raise AttributeError(f"{type(self).__name__} has no parameter {name!r}, only {', '.join(self._defaults)}")
        super().__setattr__(name, value)

    def _builtin_spec(self, compiler: Compiler, with_budget: bool = True) -> str:
        arguments: list[str] = []
        for name, default in self._defaults.items():
            value = getattr(self, name)
            if name in self._inner:
                arguments += map(compiler.spec_of, value if isinstance(value, list | tuple) else [value])
            elif literal(value) != literal(default) and (with_budget or name not in BUDGET):
                arguments.append(f"{name}={literal(value)}")
        return call(self._name, sorted(arguments, key=lambda argument: bool(re.match(r"\w+=", argument))))


class BuiltinScorer(BuiltinPress, ScorerPress):
    """A built-in press that a scorer in Python can call, as its base class or through an attribute."""

    def score(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """In either form of `ScorerPress.score`, for the arguments that the calling scorer got. Pinned entries get
        more than any other."""
        compiler = Compiler()
        spec = compiler.registry.make(self._builtin_spec(compiler, with_budget=False)).spec

        def by_view(view: LayerView) -> torch.Tensor:
            scores, pins = view._inner_scores(spec)
            index = torch.arange(view.entries(), device=scores.device)
            is_pinned = (index < pins.sinks) | (index >= view.entries() - pins.recent)
            return torch.where(is_pinned, 2 * scores.abs().max() + 1, scores)

        return by_view(*args, **kwargs) if len(args) + len(kwargs) == 1 else call_with_view(by_view, *args, **kwargs)
