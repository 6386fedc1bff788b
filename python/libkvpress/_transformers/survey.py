"""Learns what a cache must know of a model by watching it run, and refuses what the cache cannot serve."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from .. import _core
from .._errors import InputError
from . import rope
from .interception import intercepted, stock_attention
from .recurrence import Recurrence, cache_argument, find_mixers, is_recurrent

LONGEST_WINDOW = 1 << 20
# What attention functions are passed that changes nothing, or that the mask says as well.
HARMLESS_OPTIONS = {
    *("scaling", "sliding_window", "position_ids", "cache_position", "position_embeddings", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep", "num_items_in_batch"),
}
FEATURES = {"softcap": "soft-capped attention logits", "s_aux": "sink logits", "dropout": "dropout; call eval()"}


def refuse(model: torch.nn.Module, feature: str) -> NoReturn:
    raise InputError(f"libkvpress.Cache cannot serve {type(model).__name__}, which has {feature}")


def check_options(model: torch.nn.Module, module: torch.nn.Module, options: dict[str, Any]) -> None:
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        refuse(model, "attention that is not causal")
    for name in options.keys() - HARMLESS_OPTIONS - {"is_causal"}:
        if isinstance(options[name], torch.Tensor) or options[name]:
            refuse(model, FEATURES.get(name, f"attention that takes `{name}`"))


def input_device(model: PreTrainedModel) -> torch.device:
    """A model whose weights are offloaded moves its inputs itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


@dataclass(frozen=True)
class Layer:
    module: torch.nn.Module
    rope: rope.Rope


@dataclass(frozen=True)
class Layout:
    model: PreTrainedModel
    decoder: torch.nn.Module  # Without the head
    configs: list[PreTrainedConfig]
    layers: list[Layer]  # Those with attention
    info: _core.ModelInfo
    recurrence: Recurrence | None
    length_limit: tuple[int, str] | None  # With its reason

    @property
    def device(self) -> torch.device:
        return input_device(self.model)

    @property
    def is_eager(self) -> bool:
        return stock_attention(self.model.config.get_text_config(decoder=True)) == "eager"

    def module_for_scorer(self, layer: int) -> torch.nn.Module:
        """Shares the weights of the attention module, and has the `rotary_emb` that NVIDIA's package adds to it."""
        if self.layers[layer].rope.is_interleaved:
            raise InputError(f"the cache reorders the channels of {type(self.model).__name__}'s keys; use score(view)")
        module = copy.copy(self.layers[layer].module)
        vars(module)["rotary_emb"] = getattr(self.model.get_decoder(), "rotary_emb", None)
        return module


@dataclass
class Call:
    module: torch.nn.Module
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    window: int


class Watcher:
    """Takes note of each attention call, and attends to nothing, so that no layer's input depends on its position."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.calls: list[Call] = []
        self._model = model

    def mask(self, is_visible: Callable[..., torch.Tensor]) -> torch.Tensor:
        keys, zero = torch.arange(LONGEST_WINDOW + 2), torch.zeros(1, dtype=torch.long)
        rows = {query: is_visible(zero, zero, zero + query, keys) for query in (LONGEST_WINDOW - 1, LONGEST_WINDOW)}
        window = int(rows[LONGEST_WINDOW].sum())
        if not all(row.equal((keys <= query) & (keys > query - window)) for query, row in rows.items()):
            refuse(self._model, "a mask that is neither causal nor a sliding window, such as chunked attention")
        # No real mask has this type. The value says it all, as a model that is spread over devices passes on copies.
        return torch.full((2, 1, 1, 1), window if window < LONGEST_WINDOW else 0, dtype=torch.int32)

    def attend(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        check_options(self._model, module, options)
        if mask is not None and mask.dtype != torch.int32:
            refuse(self._model, "an attention mask or bias of its own")
        if keys.shape != values.shape:
            refuse(self._model, "keys and values of different sizes")
        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        self.calls.append(Call(module, queries, keys, values, scale, 0 if mask is None else int(mask.max())))
        return torch.zeros_like(queries).transpose(1, 2).contiguous()


def stock_model(model: object) -> PreTrainedModel:
    """From within whatever wraps it, such as an adapter."""
    parts = model.modules() if isinstance(model, torch.nn.Module) else []
    found = next((part for part in parts if isinstance(part, PreTrainedModel)), None)
    if found is None:
        raise InputError(f"libkvpress.Cache needs a transformers model, but got {type(model).__name__}")
    if "PREFIX_TUNING" in str(getattr(getattr(model, "active_peft_config", None), "peft_type", "")):
        refuse(found, "prefix tuning, which brings a cache of its own")
    return found


def decoder_of(model: PreTrainedModel) -> torch.nn.Module:
    """The outermost module that every pass goes through. OPT's head skips its base model."""
    return getattr(model.base_model, "decoder", model.base_model)


def check_config(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        refuse(model, "cross-attention")
    if getattr(config, "kv_lora_rank", None):
        refuse(model, "multi-head latent attention (MLA)")
    if getattr(config, "num_kv_shared_layers", 0) or "reuse" in (getattr(config, "kv_sharing_modes", None) or []):
        refuse(model, "layers that share another layer's cache")
    decoder = decoder_of(model)
    if cache_argument(decoder) is None or "position_ids" not in inspect.signature(decoder.forward).parameters:
        refuse(model, "a decoder that takes no cache or no position_ids")


def check_calls(model: PreTrainedModel, calls: list[Call]) -> None:
    if not calls:
        refuse(model, "no layer that uses transformers' attention interface")
    if len({call.module for call in calls}) < len(calls):
        refuse(model, "layers that attend more than once")
    if len({(call.queries.shape, call.keys.shape, call.keys.dtype, call.scale) for call in calls}) > 1:
        refuse(model, "layers that differ in their heads, their type or their attention scale")
    if calls[0].keys.shape[::2] != (2, 1):
        refuse(model, "keys beyond those of its tokens")


def length_limit(config: PreTrainedConfig) -> tuple[int, str] | None:
    """Past it the model changes its frequencies, and the keys that it has cached no longer fit."""
    settings = getattr(config, "rope_parameters", None) or {}
    for own in [settings, *(value for value in settings.values() if isinstance(value, dict))]:
        if own.get("rope_type") == "longrope":
            return own["original_max_position_embeddings"], "LongRoPE"
        if own.get("rope_type") == "dynamic":
            return config.max_position_embeddings, "dynamic RoPE"
    return None


def find_recurrence(model: PreTrainedModel, stock_cache: object, calls: list[Call]) -> Recurrence | None:
    config = model.config.get_text_config(decoder=True)
    kind = type(stock_cache)
    is_plain = kind is DynamicCache or (
        is_recurrent(stock_cache) and list(inspect.signature(kind).parameters) == ["config"]
    )
    if not is_plain:
        refuse(model, "a cache of its own kind" + ("" if stock_cache is None else f", {kind.__name__}"))
    mixers = find_mixers(decoder_of(model), {call.module for call in calls}) if is_recurrent(stock_cache) else []
    if not mixers:
        return None
    recurrence = Recurrence(mixers, kind, config)
    forgets = recurrence.forgets_state(config.hidden_size, model.dtype, input_device(model))
    return dataclasses.replace(recurrence, goes_on_by_token=forgets)


def output_projection(call: Call, model: str) -> torch.Tensor:
    """[hidden, query heads × dim]. The library asks for it only in the steps in which a press reads it."""
    names = [name for name in ("o_proj", "out_proj", "dense", "c_proj") if hasattr(call.module, name)]
    if not names:
        raise InputError(
            f"libkvpress.Cache cannot serve {model}, which has no output projection that this press could read"
        )
    projection, device = getattr(call.module, names[0]), call.keys.device
    if type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter:
        if projection.weight.device == device:
            return projection.weight.detach()
    # Quantized, offloaded or adapted weights show only in what they do.
    width = call.queries[0].numel()
    images = projection(torch.eye(width + 1, width, dtype=call.keys.dtype, device=device))
    return (images[:-1] - images[-1]).T


def describe(model: PreTrainedModel, calls: list[Call], layers: list[Layer]) -> _core.ModelInfo:
    info = _core.ModelInfo()
    info.name = model.name_or_path
    info.layers = [
        _core.LayerInfo(
            layer.rope.frequencies,
            layer.rope.attention_factor,
            call.window,
            call.keys.device,
            functools.partial(output_projection, call, type(model).__name__),
        )
        for call, layer in zip(calls, layers)
    ]
    info.query_heads = calls[0].queries.shape[1]
    _, info.kv_heads, _, info.head_dim = calls[0].keys.shape
    info.hidden_size = model.config.get_text_config(decoder=True).hidden_size
    info.attention_scale = calls[0].scale
    info.dtype = calls[0].keys.dtype
    return info


@torch.no_grad()
def survey(given: torch.nn.Module) -> Layout:
    """Runs one token through the model, at two positions."""
    model = stock_model(given)
    decoder, config = decoder_of(model), model.config.get_text_config(decoder=True)
    check_config(model, config)
    owned = (vars(part).get("config") for part in decoder.modules())
    configs = list({id(own): own for own in owned if isinstance(own, PreTrainedConfig)}.values())

    watcher = Watcher(model)
    token = torch.full((2, 1), config.vocab_size // 2, device=input_device(model))
    positions = torch.tensor([[0], [rope.PROBED_POSITION]], device=token.device)
    try:
        with intercepted(configs, watcher):
            output = decoder.forward(input_ids=token, position_ids=positions, use_cache=True, return_dict=True)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        refuse(model, f"layers that fail on a trial of one token ({error})")
    check_calls(model, watcher.calls)

    ropes = rope.candidates(decoder)
    layers = [
        Layer(
            call.module,
            rope.identify(call.keys, call.values, ropes) or refuse(model, "a rotary embedding of an unknown form"),
        )
        for call in watcher.calls
    ]
    stock_cache = next((output[name] for name in ("cache", "past_key_values") if name in output), None)
    recurrence = find_recurrence(model, stock_cache, watcher.calls)
    return Layout(
        model, decoder, configs, layers, describe(model, watcher.calls, layers), recurrence, length_limit(config)
    )
