"""The helpers of NVIDIA's `kvpress.utils` that scorers call."""

import math
from typing import Any

import torch

from ._errors import InputError

__all__ = ["compute_n_kept", "get_prerope_key_states", "get_prerope_query_states"]


def _heads_before_rope(module: Any, hidden_states: torch.Tensor, letter: str) -> torch.Tensor:
    query_heads, key_heads = module.config.num_attention_heads, module.config.num_key_value_heads
    heads = query_heads if letter == "q" else key_heads
    if hasattr(module, "qkv_proj"):
        first = 0 if letter == "q" else query_heads
        projected = module.qkv_proj(hidden_states).narrow(-1, first * module.head_dim, heads * module.head_dim)
    else:
        projected = getattr(module, f"{letter}_proj")(hidden_states)
    if projected.shape[-1] != heads * module.head_dim:
        raise InputError(f"{type(module).__name__} projects more than its heads; use kwargs['view'] instead")
    norm = getattr(module, f"{letter}_norm", torch.nn.Identity())
    is_of_all_heads = hasattr(norm, "weight") and norm.weight.shape == projected.shape[-1:]
    by_head = (heads, module.head_dim)
    normed = norm(projected).unflatten(-1, by_head) if is_of_all_heads else norm(projected.unflatten(-1, by_head))
    return normed.transpose(1, 2)


def get_prerope_query_states(module: torch.nn.Module, hidden_states: torch.Tensor) -> torch.Tensor:
    """[batch, query heads, tokens, dim], from `hidden_states` of [batch, tokens, hidden]."""
    return _heads_before_rope(module, hidden_states, "q")


def get_prerope_key_states(module: torch.nn.Module, hidden_states: torch.Tensor) -> torch.Tensor:
    """[batch, key heads, tokens, dim], from `hidden_states` of [batch, tokens, hidden]."""
    return _heads_before_rope(module, hidden_states, "k")


def compute_n_kept(k_len: int, compression_ratio: float) -> int:
    """The entries that a ratio keeps. 0.8 of 200 leaves 40, although the product of the floats is below that."""
    return min(k_len, max(1, math.floor(round(k_len * (1 - compression_ratio), 6))))


def window_attention(
    module: Any,
    hidden_states: torch.Tensor,
    keys: torch.Tensor,
    window_size: int,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
) -> torch.Tensor:
    """[batch, query heads, window, entries - window]: what the last tokens pay the entries before them."""
    queries = get_prerope_query_states(module, hidden_states[:, -window_size:])
    cos, sin = (angles[:, None, -window_size:].chunk(2, -1)[0] for angles in position_embeddings)
    first, second, rest = queries.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    queries = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    logits = (queries.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].mT).flatten(1, 2) * module.scaling
    entry = torch.arange(keys.shape[2], device=keys.device)
    weights = logits.masked_fill(entry > entry[-window_size:, None], -math.inf).softmax(-1, dtype=torch.float32)
    return weights[..., :-window_size].to(keys.dtype)
