"""The wrappers by which a model's calls reach a Cache, and `with press(model):`, which supplies one."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from transformers import DynamicCache, GenerationConfig

from .._errors import InputError
from .batch import CONTINUATION
from .interception import Wrapping, current
from .recurrence import CACHE_ARGUMENTS
from .sessions import SessionCache
from .survey import Layout

# The empty cache of each open `with press(model):`, by the decoder's id. It holds for all threads, as a script that
# streams its answer generates in another.
_open_blocks: dict[int, SessionCache] = {}


@contextmanager
def block_of(empty: SessionCache) -> Iterator[None]:
    key = id(empty._host.layout.decoder)
    if _open_blocks.setdefault(key, empty) is not empty:
        raise InputError(
            "this model is in a `with press(model):` already; use a ComposedPress, or a Cache for each thread"
        )
    try:
        yield
    finally:
        del _open_blocks[key]


def block_cache(decoder: torch.nn.Module) -> SessionCache | None:
    return _open_blocks.get(id(decoder))


def adopted(given: Any, empty: SessionCache) -> SessionCache:
    """A fork of `empty`. Scripts for NVIDIA's package go on using the DynamicCache that they gave, so it becomes one."""
    if given is None:
        return empty.fork()
    if type(given) is not DynamicCache or given.get_seq_length() > 0 or given.offloading:
        raise InputError(
            f"a press needs an empty DynamicCache or a libkvpress.Cache, which has a cache_dtype, but got {given!r:.60}"
        )
    vars(given).update(vars(empty.fork()))
    given.__class__ = type(empty)
    return cast(SessionCache, given)


def cache_among(values: list[Any]) -> SessionCache | None:
    return next((value for value in values if isinstance(value, SessionCache)), None)


def forward_with_cache(decoder: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Nothing here may break the graph of a compiled model that has no Cache.
    if cache_among([*args, *kwargs.values()]) is None and block_cache(decoder) is None:
        return forward(*args, **kwargs)
    return serve_pass(decoder, forward, args, kwargs)


@torch.compiler.disable
def serve_pass(decoder: torch.nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if current.get() is not None:
        return forward(*args, **kwargs)
    arguments = dict(zip(inspect.signature(forward).parameters if args else [], args)) | kwargs
    caches = [cache for name in CACHE_ARGUMENTS if (cache := arguments.pop(name, None)) is not None]
    cache, empty = caches[0] if caches else None, block_cache(decoder)
    if not isinstance(cache, SessionCache):
        if empty is None:
            return forward(*args, **kwargs)
        cache = adopted(cache, empty)
    elif cache._host.layout.decoder is not decoder:
        cache.update()
    elif empty is not None and cache._given_press is not empty._given_press and cache._press.spec != empty._press.spec:
        raise InputError(f"this cache keeps its own press, {cache._press.spec}; prefill_decoding combines two")
    return cache._forward(forward, arguments)


def check_generation(
    model: Any, prepare: Callable[..., Any], /, settings: GenerationConfig, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuses, before anything is fed, the ways of generating that would fail late or leave the cache aside."""
    blocks = [empty for empty in list(_open_blocks.values()) if empty._host.layout.model is model]
    if (cache := cache_among([*inputs.values(), *blocks])) is not None:
        if settings.use_cache is False:
            raise InputError("libkvpress.Cache needs generate(use_cache=True)")
        if settings.prefill_chunk_size:
            raise InputError("libkvpress.Cache takes no prefill_chunk_size; give each chunk to its prefill()")
        if "assisted_generation" in (*args, *kwargs.values()):
            raise InputError("libkvpress.Cache cannot be cropped, which assisted generation and prompt lookup need")
        mask = inputs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and 0 < mask.shape[-1] <= cache.get_seq_length():
            raise InputError(f"the cache has seen {cache.get_seq_length()} tokens; {CONTINUATION}")
        if isinstance(mask, torch.Tensor) and mask.numel() and not mask[..., -1].all():
            raise InputError("generate() needs a batch that is padded on the left")
        cache._check_length(settings.max_length)
    return prepare(settings, inputs, *args, **kwargs)


def check_prompt(model: Any, prepare: Callable[..., Any], /, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """generate() skips as many ids as the cache has seen, whatever they are."""
    cache = cache_among(list(kwargs.values())) if kwargs.get("is_first_iteration") else None
    if cache is not None:
        # It also takes the new ids alone, with a mask for all.
        others = [
            own for name in ("attention_mask", "position_ids") if isinstance(own := kwargs.get(name), torch.Tensor)
        ]
        if all(own.shape[-1] == input_ids.shape[1] for own in others):
            cache._check_prefix(input_ids, kwargs.get("attention_mask"))
    return prepare(input_ids, *args, **kwargs)


def wrap(layout: Layout) -> list[Wrapping]:
    checks: dict[str, Callable[..., Any]] = {
        "_prepare_cache_for_generation": check_generation,
        "prepare_inputs_for_generation": check_prompt,
    }
    wrappings = [Wrapping.of(layout.decoder, "forward", forward_with_cache)]
    return wrappings + [Wrapping.of(layout.model, name, checks[name]) for name in checks if hasattr(layout.model, name)]
