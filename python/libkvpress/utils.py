"""The helpers of NVIDIA's `kvpress.utils` that scorers call. They need a transformers model's attention module."""

from typing import Any

import torch

from ._errors import InputError

__all__ = ["get_prerope_key_states", "get_prerope_query_states"]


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
