"""One pass of a model over a step of the library. All sequences lie in one row, one after another, without padding."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from .. import _core
from .._errors import InputError
from .interception import Wrapping, current, intercepted
from .recurrence import CACHE_ARGUMENTS, State, cache_argument
from .survey import Layout, check_options, refuse

Adapter = dict[torch.nn.Module, tuple[torch.Tensor, torch.Tensor]]  # A projection's factors, down and up


class Host:
    """A model that is ready to run passes for a press with these `needs`, for as long as this lives."""

    def __init__(self, layout: Layout, needs: _core.Needs) -> None:
        self.layout = layout
        self.index_of = {layer.module: index for index, layer in enumerate(layout.layers)}
        self.cache_argument = cache_argument(layout.decoder) or ""
        self.takes_cache_position = "cache_position" in inspect.signature(layout.decoder.forward).parameters
        mixers = layout.recurrence.mixers if layout.recurrence else []
        self._wrappings = [Wrapping.of(mixer, "forward", mix_each_sequence) for mixer in mixers]
        if needs.hidden_states:
            self._wrappings += [Wrapping.of(module, "forward", note_hidden_states) for module in self.index_of]


class RowsThrough(DynamicCache):
    """The cache that the model's own code sees. It keeps nothing: attention hands the new rows to the step."""

    def __init__(self, running: "PackedPass") -> None:
        super().__init__()
        self._running = running

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._running.check_attended()
        self._running.cached = (keys, values)
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if len(self._running.counts) > 1:
            refuse(self._running.host.layout.model, "layers that take positions from the cache, so it runs no batch")
        return int(self._running.positions[0])

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # For the mask, which is never made


@dataclass
class PackedPass:
    host: Host
    step: _core.Step
    counts: Sequence[int]  # Of each sequence's tokens
    states: Sequence[State]  # Of each sequence's recurrent layers
    adapter: Adapter = field(default_factory=dict)
    cached: tuple[torch.Tensor, torch.Tensor] | None = None
    hidden_states: torch.Tensor | None = None

    @functools.cached_property
    def positions(self) -> torch.Tensor:
        return self.step.positions()

    def run(self, forward: Callable[..., Any], **inputs: Any) -> Any:
        """`forward` is the decoder's or the whole model's, and `inputs` has ids or embeddings, as one row."""
        layout = self.host.layout
        positions = self.positions.to(layout.device)
        inputs |= {"position_ids": positions[None], "use_cache": True, "return_dict": True}
        inputs[self.host.cache_argument] = RowsThrough(self)
        if self.host.takes_cache_position:
            inputs["cache_position"] = positions
        adapted = [Wrapping.of(projection, "forward", add_adapter) for projection in self.adapter]
        try:
            with torch.no_grad(), intercepted(layout.configs, self):
                output = forward(**inputs)
        finally:
            adapted.clear()
        self.check_attended()
        return output

    def check_attended(self) -> None:
        if self.cached is not None:
            refuse(self.host.layout.model, "a layer that uses the cache, but not transformers' attention interface")

    def mask(self, is_visible: Callable[..., torch.Tensor]) -> None:
        return None  # The step knows the sequences and the windows.

    def attend(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        layout, index = self.host.layout, self.host.index_of[module]
        check_options(layout.model, module, options)
        cached, self.cached = self.cached, None
        if cached is None or cached[0] is not keys or cached[1] is not values or mask is not None:
            refuse(layout.model, "attention over something else than what it has just cached")
        if keys.dtype != layout.info.dtype and not torch.is_autocast_enabled(keys.device.type):
            raise InputError(f"this cache was made for a model in {layout.info.dtype}, but got {keys.dtype}")
        rope = layout.layers[index].rope
        hidden_states, self.hidden_states = self.hidden_states, None
        return self.step.attend(
            index, rope.in_library_order(queries), rope.in_library_order(keys), values, hidden_states
        )


def running_pass() -> PackedPass | None:
    """A pass is never compiled, and a look at `current` would break the graph of a stock call that is."""
    running = None if torch.compiler.is_compiling() else current.get()
    return running if isinstance(running, PackedPass) else None


def note_hidden_states(module: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if running := running_pass():
        running.hidden_states = args[0] if args else kwargs["hidden_states"]
    return forward(*args, **kwargs)


def add_adapter(module: torch.nn.Module, forward: Callable[..., Any], /, rows: torch.Tensor) -> Any:
    output, running = forward(rows), running_pass()
    if running is None or module not in running.adapter:
        return output
    down, up = (factor.to(rows.device, torch.float32) for factor in running.adapter[module])
    return (output + rows.float() @ down.T @ up.T).to(output.dtype)


def mix_each_sequence(module: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    running = running_pass()
    name = next((name for name in CACHE_ARGUMENTS if isinstance(kwargs.get(name), RowsThrough)), None)
    if running is None or name is None or running.host.layout.recurrence is None:
        return forward(*args, **kwargs)
    del kwargs[name]
    hidden = args[0] if args else kwargs.pop("hidden_states")
    sequences = zip(hidden.split(running.counts, dim=1), running.positions.split(running.counts), running.states)
    mix = running.host.layout.recurrence.mix
    return torch.cat([mix(forward, name, rows, int(at[0]), state, **kwargs) for rows, at, state in sequences], dim=1)
