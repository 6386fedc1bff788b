"""Turns presses into the library's own, by way of their specs."""

import numbers
import os
import re
from typing import Any, Protocol, TypeAlias

import torch

from . import _core
from ._errors import InputError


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


class ModelAccess(Protocol):
    """A transformers model, as far as scorers see it."""

    @property
    def model(self) -> torch.nn.Module: ...
    @property
    def is_eager(self) -> bool: ...
    def module_for_scorer(self, layer: int) -> torch.nn.Module: ...


class Scorer(Protocol):
    """A `ScorerPress`, as far as the registry calls it."""

    compression_ratio: float | None

    def score(self, *args: Any, **kwargs: Any) -> torch.Tensor: ...
    def needs(self) -> _core.Needs: ...


class Compilable:
    """A `BasePress` as those who run it know it."""

    def _spec_in(self, compiler: "Compiler") -> str:
        """Adds to the compiler's registry any Python scorers that the spec names."""
        raise NotImplementedError


PressLike: TypeAlias = Compilable | str | None


class Compiler:
    """Holds the registry that the specs which it writes refer to."""

    def __init__(self, model: ModelAccess | None = None, *, digests_inputs: bool = False) -> None:
        """With `digests_inputs`, a Python scorer's spec changes with anything that it reads, which takes longer."""
        self.registry = _core.Registry()
        self.scorer_names: dict[int, str] = {}  # Of the Python scorers in the registry, by their ids
        self.scorer_marks: dict[str, str] = {}  # By a Python scorer's class: the end of its spec
        self.model = model
        self.digests_inputs = digests_inputs

    def compile(self, press: PressLike) -> _core.Press:
        return self.registry.make(self.spec_of(press))

    def spec_of(self, press: PressLike) -> str:
        if press is None or isinstance(press, str):
            return "none" if press is None else press
        if not isinstance(press, Compilable):
            is_class = isinstance(press, type) and issubclass(press, Compilable)
            advice = f"; call it, as in {press.__name__}()" if is_class else ", which is none of libkvpress's"
            raise InputError(f"expected a press or a spec, but got {press if is_class else type(press)}{advice}")
        return press._spec_in(self)
