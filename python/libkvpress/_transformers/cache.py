"""The cache that users give to a transformers model."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
from transformers import DynamicLayer, PreTrainedTokenizerBase

from .._compiler import PressLike
from .._core import Phase
from .._errors import InputError
from .._options import dtype_name
from . import hooks
from .batch import Batch
from .sessions import SessionCache
from .survey import survey


class NoTensors(DynamicLayer):
    """Stands in `Cache.layers`, where scripts look for keys and values."""

    def _refuse(self) -> NoReturn:
        raise InputError("libkvpress.Cache has no tensors for each layer; see its stats(), kept() and dense()")

    keys = values = property(_refuse, lambda self, value: None)


class Cache(SessionCache):
    """A compressed cache for a transformers decoder, to pass to `generate` or a forward pass as `past_key_values`.

    The first pass is the context, which the press compresses. Later ones are a question or generated tokens, which
    only decoding presses act on. To compress a document without its question, feed it with `prefill`.
    """

    is_compileable = False
    is_croppable = False

    def __init__(
        self,
        model: torch.nn.Module,
        press: PressLike = None,
        *,
        cache_dtype: str | torch.dtype | None = None,
        protected_tokens: int = 0,
        seed: int = 0,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        """Raises an `InputError` that names the feature if the model has one that the cache cannot serve.

        cache_dtype: such as "int8", "int4" or "k4v2"; by default the model's type.
        protected_tokens: no press evicts so many first tokens.
        seed: for presses that draw random numbers.
        tokenizer: for presses that ask the model about the context; by default the one beside its weights.
        """
        if not all(isinstance(count, int) and 0 <= count < 2**63 for count in (protected_tokens, seed)):
            raise InputError(f"protected_tokens and seed must be 0 or more, but got {protected_tokens!r} and {seed!r}")
        layout = survey(model)
        super().__init__(layout, press, dtype_name(cache_dtype), protected_tokens, seed, tokenizer)
        self._wrappings = hooks.wrap(layout)
        self.layers = [NoTensors() for _ in layout.layers]

    def prefill(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, *, protect: bool = False
    ) -> Self:
        """Feeds and compresses `input_ids` ([batch, tokens]) as a context, or as one more part of it.

        A ratio applies to each part once, and a budget bounds them all together. No press evicts from a protected part.
        `attention_mask` marks the padding among these tokens.
        """
        if not isinstance(input_ids, torch.Tensor) or input_ids.is_floating_point():
            raise InputError(f"prefill() takes a tensor of token ids, but got {input_ids!r:.60}")
        batch = Batch.of({"input_ids": input_ids.to(self._host.layout.device), "attention_mask": attention_mask})
        if attention_mask is not None and attention_mask.shape == batch.rows.shape:
            batch = dataclasses.replace(batch, earlier_mask=None)
        with self._lock, torch.no_grad():
            self._feed(self._host.layout.decoder, batch, Phase.context, protect)
            self._next_phase = Phase.question
        return self

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        """Keeps these rows, in this order. One that is named twice is forked."""
        with self._lock:
            chosen = torch.arange(len(self._rows))[torch.as_tensor(indices).cpu()].tolist()
            self._rows = [self._rows[i].fork() if i in chosen[:at] else self._rows[i] for at, i in enumerate(chosen)]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """For beam search."""
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Forks each row."""
        self.batch_select_indices(torch.arange(len(self._rows)).repeat_interleave(repeats))

    def crop(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Is refused, as the tokens to take back may have caused evictions."""
        raise InputError("libkvpress.Cache cannot be cropped; fork() it before what you may want to take back")

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def __repr__(self) -> str:
        return f"Cache(press={self._press.spec!r}, tokens={self._columns})"


@contextmanager
def pressing(model: torch.nn.Module, press: PressLike) -> Iterator[None]:
    with hooks.block_of(Cache(model, press)):
        yield
