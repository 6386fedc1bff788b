"""The bases of all presses. A press is a plain description, which is compiled each time that it is put to use."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch

from ._core import Extent, LayerView, Needs, Pins
from ._errors import InputError


class BasePress:
    """A method of compression. To write one, derive from `ScorerPress`."""

    @property
    def spec(self) -> str:
        """The press as the `kvpress` program takes it, without the parameters that have their defaults."""
        from ._compiler import Compiler

        return Compiler().spec_of(self)

    def __call__(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        """Within `with press(model):`, a transformers model that starts a sequence gets a `Cache` with this press."""
        from ._transformers.hooks import pressing

        return pressing(model, self)

    def post_init_from_model(self, model: torch.nn.Module) -> None:
        """Is called before the press meets a transformers model."""


PressLike: TypeAlias = BasePress | str | None


# During its score(), a scorer reads this ratio in place of its own. Other threads may be using it under other budgets.
ratio_in_force: ContextVar[tuple[object, float | None]] = ContextVar("libkvpress_ratio", default=(None, None))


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
        from ._compiler import Compiler

        if "_name" in vars(type(self)):  # A subclass may not be whole yet.
            Compiler().compile(self)

    def __setattr__(self, name: str, value: object) -> None:
        if "_name" in vars(type(self)) and name not in self._defaults:
            raise AttributeError(f"{type(self).__name__} has no parameter {name!r}, only {', '.join(self._defaults)}")
        super().__setattr__(name, value)


class BuiltinScorer(BuiltinPress, ScorerPress):
    """A built-in press that a scorer in Python can call, as its base class or through an attribute."""

    def score(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """In either form of `ScorerPress.score`, for the arguments that the calling scorer got. Pinned entries get
        more than any other."""
        from ._compiler import Compiler
        from ._nvidia_form import call_with_view

        compiler = Compiler()
        spec = compiler.registry.make(compiler.builtin_spec(self, with_budget=False)).spec

        def by_view(view: LayerView) -> torch.Tensor:
            scores, pins = view._inner_scores(spec)
            index = torch.arange(view.entries(), device=scores.device)
            is_pinned = (index < pins.sinks) | (index >= view.entries() - pins.recent)
            return torch.where(is_pinned, 2 * scores.abs().max() + 1, scores)

        return by_view(*args, **kwargs) if len(args) + len(kwargs) == 1 else call_with_view(by_view, *args, **kwargs)
