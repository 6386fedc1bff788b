"""Gets a model's attention, its masks and some of its methods to call us, and leaves it as it was afterwards.

What is done on behalf of a cache holds only in the thread that uses the cache. Others run the stock model meanwhile.
"""

import collections
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class Interceptor(Protocol):
    def attend(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""

    def mask(self, is_visible: Callable[..., torch.Tensor]) -> torch.Tensor | None:
        """What attention gets in place of the mask that `is_visible(batch, head, query, key)` describes."""


current: ContextVar[Interceptor | None] = ContextVar("libkvpress_interceptor", default=None)
PREFIX = "libkvpress_"

_lock = threading.RLock()
_passes_under_way: collections.Counter[int] = collections.Counter()  # By the id of a config


@functools.cache
def _name_in_place_of(stock: str) -> str:
    """Registers an attention function and a mask function, which outside an interception are the `stock` ones."""

    def attend(module: Any, queries: Any, keys: Any, values: Any, attention_mask: Any = None, **options: Any) -> Any:
        if interceptor := current.get():
            return interceptor.attend(module, queries, keys, values, attention_mask, options), None
        own = ALL_ATTENTION_FUNCTIONS.get(stock) or sys.modules[type(module).__module__].eager_attention_forward
        return own(module, queries, keys, values, attention_mask, **options)

    def mask(**options: Any) -> Any:
        if interceptor := current.get():
            return interceptor.mask(options["mask_function"])
        return ALL_MASK_ATTENTION_FUNCTIONS[stock](**options) if stock in ALL_MASK_ATTENTION_FUNCTIONS else None

    AttentionInterface.register(PREFIX + stock, attend)
    AttentionMaskInterface.register(PREFIX + stock, mask)
    return PREFIX + stock


def stock_attention(config: PreTrainedConfig) -> str:
    return str(config._attn_implementation or "eager").removeprefix(PREFIX)


@contextmanager
def intercepted(configs: Sequence[PreTrainedConfig], interceptor: Interceptor) -> Iterator[None]:
    """Sends the attention of the modules that have these configs to `interceptor`."""
    with _lock:
        for config in configs:
            _passes_under_way[id(config)] += 1
            config._attn_implementation = {"": _name_in_place_of(stock_attention(config))}  # Not of its sub-configs
    token = current.set(interceptor)
    try:
        yield
    finally:
        current.reset(token)
        with _lock:
            for config in configs:
                _passes_under_way[id(config)] -= 1
                if not _passes_under_way[id(config)]:
                    del _passes_under_way[id(config)]
                    config._attn_implementation = {"": stock_attention(config)}


class Wrapping:
    """While this lives, a module's method calls `wrapper(module, original, *args, **kwargs)`.

    A forward hook would not do: it cannot run a module twice, and is not told of a KeyboardInterrupt.
    """

    _living: "weakref.WeakValueDictionary[tuple[int, str, object], Wrapping]" = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, module: torch.nn.Module, method: str, wrapper: Callable[..., Any]) -> "Wrapping":
        """All caches of one model share theirs."""
        with _lock:
            key = (id(module), method, wrapper)
            return cls._living.get(key) or cls._living.setdefault(key, cls(module, method, wrapper))

    def __init__(self, module: torch.nn.Module, method: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(module, method)
        self._module, self._method, self._earlier = module, method, vars(module).get(method)
        self._wrapped = functools.update_wrapper(functools.partial(wrapper, module, original), original, updated=())
        setattr(module, method, self._wrapped)

    # weakref.finalize would keep a model alive for ever if the model holds its own cache.
    def __del__(self) -> None:
        with _lock:
            if vars(self._module).get(self._method) is not self._wrapped:
                return  # Someone has wrapped ours in turn. It does nothing for a call without a Cache.
            delattr(self._module, self._method)
            if self._earlier is not None:
                setattr(self._module, self._method, self._earlier)
