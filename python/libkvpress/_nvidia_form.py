"""Calls a score() of NVIDIA's form, score(module, hidden_states, keys, values, attentions, kwargs), for a view."""

import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch

from ._compiler import ModelAccess, Scorer
from ._core import LayerView, Needs
from ._errors import InputError

# During its score(), a scorer reads this ratio in place of its own. Other threads may be using it under other budgets.
ratio_in_force: ContextVar[tuple[object, float | None]] = ContextVar("libkvpress_ratio", default=(None, None))


class Shape(SimpleNamespace):
    """Stands in for an attention module, or its config, where there is no transformers model."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a scorer's module has {name!r} only in a transformers model, as with libkvpress.Cache")


def stand_in(view: LayerView) -> Shape:
    model = view._model()
    query_heads, kv_heads, head_dim = view._shape()
    config = Shape(
        num_attention_heads=query_heads,
        num_key_value_heads=kv_heads,
        num_hidden_layers=len(model.layers),
        hidden_size=model.hidden_size,
        head_dim=head_dim,
    )
    return Shape(
        config=config,
        layer_idx=view.layer_index(),
        head_dim=head_dim,
        scaling=view._scale(),
        num_key_value_groups=query_heads // kv_heads,
    )


class NvidiaForm:
    """Such a scorer expects all of a layer's heads at one length. Where their lengths differ it is called for each
    head, and is shown that head in the place of every other."""

    USUAL_NEEDS = Needs(queries=Needs.ALL, hidden_states=Needs.ALL)

    def __init__(self, scorer: Scorer, needs: Needs, model: ModelAccess | None) -> None:
        try:
            inspect.signature(scorer.score).bind(*[None] * 6)
        except TypeError:
            raise InputError(
                f"{type(scorer).__name__}.score() must take either (view) or "
                "(module, hidden_states, keys, values, attentions, kwargs)"
            ) from None
        self._scorer = scorer
        self._model = model
        self._needs = needs

    def __call__(self, view: LayerView) -> torch.Tensor:
        _, kv_heads, _ = view._shape()
        dtype = view._model().dtype if self._model else torch.float32  # The module's weights take no other.

        def as_batch(heads: torch.Tensor) -> torch.Tensor:
            return heads.to(dtype).expand(1, kv_heads, *heads.shape[1:])

        module = self._model.module_for_scorer(view.layer_index()) if self._model else stand_in(view)
        keys, values = as_batch(view.keys()), as_batch(view.values())
        hidden_states = view.hidden_states().to(dtype)[None] if self._needs.hidden_states else None
        has_attentions = self._model is not None and self._model.is_eager and view.query_count() > 0
        attentions = as_batch(view.attention()).flatten(1, 2) if has_attentions else None
        kwargs = {"view": view, "keys": keys, "hidden_states": hidden_states}
        if hidden_states is not None:
            kwargs |= position_arguments(view, hidden_states)

        token = ratio_in_force.set((self._scorer, self._ratio_for(view)))
        try:
            scores = self._scorer.score(module, hidden_states, keys, values, attentions, kwargs)
        finally:
            ratio_in_force.reset(token)
        if not isinstance(scores, torch.Tensor) or scores.shape != keys.shape[:3]:
            got = list(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
            raise InputError(
                f"{type(self._scorer).__name__} must give scores of {list(keys.shape[:3])}, but gave {got}"
            )
        return scores[0].narrow(0, view.first_head(), view.heads())

    def _ratio_for(self, view: LayerView) -> float:
        """Some scorers work out from their ratio what will be kept, but a wrapper or a budget may decide that."""
        ratio = self._scorer.compression_ratio or 0.0
        if view.kept() in (view.entries(), math.floor(view.entries() * (1 - ratio))):
            return ratio
        return 1 - (view.kept() + 0.5) / view.entries()


def position_arguments(view: LayerView, hidden_states: torch.Tensor) -> dict[str, Any]:
    tokens = hidden_states.shape[1]
    if view.query_count() == tokens:
        positions = view.query_positions()  # Which, for a part of the context, are those of that part
    else:
        positions = torch.arange(view.next_position() - tokens, view.next_position(), device=hidden_states.device)
    embeddings = tuple(half.repeat(1, 1, 2).to(hidden_states.dtype) for half in view._angles(positions))
    return {"position_embeddings": embeddings, "cache_position": positions, "position_ids": positions[None]}


def call_with_view(
    score: Callable[[LayerView], torch.Tensor],
    module: object,
    hidden_states: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attentions: torch.Tensor | None,
    kwargs: dict[str, Any],
) -> torch.Tensor:
    """The other way round, for a built-in scorer that one of this form calls."""
    if not isinstance(kwargs, dict) or "view" not in kwargs or kwargs["keys"] is not keys:
        raise InputError(
            "a built-in score() reads the cache itself, so pass it the keys and kwargs that your score() got"
        )
    return score(kwargs["view"]).expand(keys.shape[:3]).clone()
