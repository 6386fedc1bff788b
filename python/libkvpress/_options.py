"""The keyword arguments that several calls share. The defaults are the library's."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, TypeVar

import torch

from . import _core
from ._errors import InputError

Path = str | os.PathLike[str]
Native = TypeVar("Native")


class CompressOptions(TypedDict, total=False):
    """How a context or a chat is fed."""

    system: str
    """A system prompt."""
    protect_system: bool
    """Keeps the system prompt whole, on top of any budget. True by default."""
    enable_thinking: bool
    """Lets a reasoning model think first."""
    cache_dtype: str | torch.dtype | None
    """Such as "int8", "int4" or "k4v2". By default the model's type."""
    prefill_chunk: int
    """The press acts after every so many tokens, which bounds the cache."""
    cache_limit: int
    """In bytes. The chunk and the budget are chosen to fit it, and what would pass it raises `OverCacheLimit`."""
    question_tokens: int
    """Under a limit, the room to leave for a question: 256 by default."""
    answer_tokens: int
    """Likewise for its answer."""
    protected_tokens: int
    """No press evicts so many first tokens."""
    seed: int
    """For presses that draw random numbers."""
    progress: Callable[[float], object] | None
    """Gets the fraction of the prefill that is done."""


class AnswerOptions(TypedDict, total=False):
    """How an answer is generated."""

    max_new_tokens: int
    """256 by default."""
    answer_prefix: str
    """The answer goes on from this."""
    stop: str | Sequence[str]
    """The answer ends before the first of these."""
    ignore_stop_tokens: bool
    temperature: float
    """0, the default, is greedy."""
    top_p: float
    top_k: int
    repetition_penalty: float
    seed: int
    protect_prompt: bool
    """A decoding press evicts from the answer alone."""
    on_text: Callable[[str], object] | None
    """Gets the text piece by piece."""


class SweepOptions(TypedDict, total=False):
    """The samples of a sweep and how they are asked. Each but `progress` is the flag of `kvpress eval` of that name."""

    data: Path
    tasks: str | Sequence[str]
    mode: str
    encoding: str
    plain_rows: bool
    samples: int
    context_tokens: int
    max_new_tokens: int
    distractors: int
    haystack: Path
    query_aware: bool
    keep_prompt: bool
    prefill_chunk: int
    batch_size: int
    seed: int
    progress: Callable[[int, int], object] | None
    """Gets the number of answers so far, and of all."""


def dtype_name(dtype: str | torch.dtype | None) -> str:
    return "auto" if dtype is None else str(dtype).removeprefix("torch.")


def filled(native: Native, known: type, given: Mapping[str, object]) -> Native:
    """`native`, the library's options, with those of `given`."""
    for name, value in given.items():
        if name not in known.__annotations__:
            raise TypeError(f"unexpected option {name!r}; there are {', '.join(known.__annotations__)}")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, torch.dtype):
            value = dtype_name(value)
        elif name in ("stop", "tasks") and isinstance(value, str):
            value = [value]
        try:
            setattr(native, name, value)
        except TypeError:
            raise InputError(f"{name} cannot be {value!r:.60}") from None
    return native


def compress_settings(options: CompressOptions, goes_on: bool = False) -> _core.CompressOptions:
    """`goes_on` says that they are for a cache that exists already."""
    settings = filled(_core.CompressOptions(), CompressOptions, options)
    for name in ("cache_dtype", "protected_tokens", "seed"):
        if goes_on and name in options:
            raise InputError(f"a cache keeps the {name} that it began with, so leave that out")
    return settings


def answer_settings(options: AnswerOptions) -> _core.AnswerOptions:
    return filled(_core.AnswerOptions(), AnswerOptions, options)
