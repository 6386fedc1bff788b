"""The recurrent layers of a hybrid model. They keep their own kind of cache: one for each sequence."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
State = Any  # The model's stock cache, with nothing in its attention layers


def cache_argument(module: torch.nn.Module) -> str | None:
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), None)


def is_recurrent(stock_cache: object) -> bool:
    return any(hasattr(part, "recurrent_states") for part in [stock_cache, *getattr(stock_cache, "layers", [])])


def find_mixers(decoder: torch.nn.Module, attention: Collection[torch.nn.Module]) -> list[torch.nn.Module]:
    """The innermost modules that are given the cache, apart from attention."""
    users = {module for module in decoder.modules() if hasattr(module, "layer_idx") and cache_argument(module)}
    return [
        module
        for module in decoder.modules()
        if module in users and not any(part in attention or part in users - {module} for part in module.modules())
    ]


@dataclass(frozen=True)
class Recurrence:
    mixers: list[torch.nn.Module]
    state_class: type[State]
    config: PreTrainedConfig
    # Some versions of transformers forget the state when they get several tokens at once.
    goes_on_by_token: bool = False

    def new_state(self) -> State:
        return self.state_class(config=self.config)

    def mix(
        self, forward: Callable[..., Any], cache: str, hidden: torch.Tensor, first: int, state: State, **options: Any
    ) -> torch.Tensor:
        """Runs one sequence's rows ([1, tokens, hidden]), which start at the position `first`, through a mixer."""
        outputs = []
        for rows in hidden.split(1, dim=1) if first > 0 and self.goes_on_by_token else [hidden]:
            if not isinstance(state, DynamicCache) or "cache_position" in options:
                options["cache_position"] = torch.arange(first, first + rows.shape[1], device=rows.device)
            outputs.append(forward(rows, **options, **{cache: state}))
            first += rows.shape[1]
        return torch.cat(outputs, dim=1)

    def forgets_state(self, hidden_size: int, dtype: torch.dtype, device: torch.device) -> bool:
        """Tries a mixer on four rows, fed in different ways."""
        mixer = self.mixers[-1]  # A state counts as begun once its last layer has been fed.
        rows = torch.randn(1, 4, hidden_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)

        def last_output(*counts: int) -> torch.Tensor:
            state, first = self.new_state(), 0
            for part in rows.split(counts, dim=1):
                output = self.mix(mixer.forward, cache_argument(mixer) or "", part, first, state)
                first += part.shape[1]
            return output[0, -1].float()

        whole = last_output(4)
        rounding = (last_output(2, 1, 1) - whole).norm() + 4 * torch.finfo(dtype).eps * whole.norm()
        return bool((last_output(2, 2) - whole).norm() > 3 * rounding)
