"""What contexts, answers, conversations and caches tell of their entries."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from . import _core
from ._errors import warn


@dataclass(frozen=True)
class CacheStats:
    """The size of a cache. For a batch, each figure is the sum over its rows."""

    tokens: int
    """Seen."""
    entries: int
    """Over all layers and heads."""
    heads: int
    """Of one row, over all layers."""
    bytes: int
    """Allocated, with slack and bookkeeping."""
    uncompressed_bytes: int
    """Of every token's keys and values in the model's type."""
    peak_bytes: int
    press_state_bytes: int
    """Buffered queries and the like, which `bytes` leaves out."""
    shared_bytes: int
    """The part of `bytes` that it shares with the cache that it was forked from."""

    @property
    def compression_ratio(self) -> float:
        """The fraction of entries that is gone."""
        return 1 - self.entries / (self.heads * self.tokens) if self.tokens else 0.0


@dataclass(frozen=True)
class Choice:
    """What the press `auto` made of one document or turn."""

    tokens: int
    shrink: float
    kept: float
    cache_dtype: str
    expected_kl: float | None


class Compressed(ABC):
    @abstractmethod
    def _reading(self) -> AbstractContextManager[Sequence[_core.Session]]:
        """A session for each row, which no other thread changes meanwhile."""

    def stats(self) -> CacheStats:
        """The cache's entries and bytes."""
        with self._reading() as sessions:
            rows = [session.stats() for session in sessions]
        return CacheStats(**{name: sum(row[name] for row in rows) for name in rows[0]} | {"heads": rows[0]["heads"]})

    def kept(self, row: int = 0) -> list[list[list[int]]]:
        """kept()[layer][head] lists the tokens that a head holds, in rising order."""
        with self._reading() as sessions:
            return sessions[row].kept()

    def dense(self, layer: int, row: int = 0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A copy of a layer's keys and values ([heads, entries, dim]) and positions, if its heads are of one length."""
        with self._reading() as sessions:
            return sessions[row].dense(layer)

    def choices(self, row: int = 0) -> list[Choice]:
        """What the press `auto` has made of each document and turn, oldest first."""
        with self._reading() as sessions:
            return [Choice(**choice) for choice in sessions[row].choices()]

    def warnings(self) -> list[str]:
        """What may make a result other than you expect. Each is also given as a `PressWarning` when it arises."""
        with self._reading() as sessions:
            return list(dict.fromkeys(warning for session in sessions for warning in session.warnings()))

    def _give_warnings(self, known: Sequence[str] = ()) -> None:
        for warning in self.warnings():
            if warning not in known:
                warn(warning)
