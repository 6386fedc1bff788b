"""Runs the model again for a press that asks it about the context, such as kvzip or auto."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _core
from .._errors import InputError
from .packed_pass import Adapter, Host, PackedPass
from .recurrence import State


@dataclass
class FurtherPasses:
    """Of one sequence, whose context has just been fed."""

    host: Host
    state: State
    context_end: int
    _branches: dict[int, State] = field(default_factory=dict)

    def __call__(self, step: _core.Step, request: dict[str, Any]) -> torch.Tensor | None:
        """Returns the logits of the rows that the press asks for, if it does and the model has a head."""
        layout, positions = self.host.layout, step.positions()
        if request["branches"]:
            counts = [count for _, count in request["branches"]]
            firsts = [int(own[0]) for own in positions.split(counts)]
            states = [self._branch(index, first) for (index, _), first in zip(request["branches"], firsts)]
        else:
            counts, states = [len(positions)], [self.state]
            self.context_end += len(positions)
        running = PackedPass(self.host, step, counts, states, self._adapter(request["adapter"]))

        device = layout.device
        if request["embeddings"] is None:
            inputs = {"input_ids": torch.tensor([request["tokens"]], device=device)}
        else:
            inputs = {"inputs_embeds": request["embeddings"][None].to(device, layout.model.dtype)}
        if not request["logit_rows"] or layout.model.get_output_embeddings() is None:
            running.run(layout.decoder, **inputs)
            return None
        rows = torch.tensor(request["logit_rows"])
        logits = running.run(layout.model, **inputs, logits_to_keep=rows).logits[0]
        return logits.float()

    def _branch(self, index: int, first_position: int) -> State:
        if first_position == self.context_end:
            self._branches[index] = copy.deepcopy(self.state)
        return self._branches[index]

    def _adapter(self, factors: dict[tuple[int, str], tuple[torch.Tensor, torch.Tensor]]) -> Adapter:
        if not factors:
            return {}
        decoder = self.host.layout.decoder
        paths = {module: path for path, module in decoder.named_modules()}
        adapter = {}
        for (layer, name), (down, up) in factors.items():
            block = decoder.get_submodule(paths[self.host.layout.layers[layer].module].rpartition(".")[0])
            found = [module for path, module in block.named_modules() if path.rpartition(".")[2] == name]
            if len(found) != 1 or (found[0].in_features, found[0].out_features) != (down.shape[1], up.shape[0]):
                raise InputError(f"an adapter's {name} in layer {layer} does not fit this model")
            adapter[found[0]] = (down, up)
        return adapter
