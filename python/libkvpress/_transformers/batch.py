"""Takes a padded batch apart into its real tokens, and puts a pass's results back into the batch's shape."""

from dataclasses import dataclass
from typing import Any

import torch

from .._errors import InputError

PASSED_ON = ("output_hidden_states", "output_router_logits")
# These say nothing that the ids and the mask do not, or are meant for the model's head.
DROPPED = ("cache_position", "use_cache", "return_dict", "labels", "logits_to_keep", "num_items_in_batch")
CONTINUATION = "generate() takes all ids so far, of which some must be new, and a forward pass takes only the new ones"


class NoGradient(torch.autograd.Function):
    """Lets a forward pass outside no_grad() work, but not a backward pass that would miss attention."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor) -> torch.Tensor:
        return rows.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise InputError("libkvpress.Cache computes no gradients")


@dataclass(frozen=True)
class Batch:
    rows: torch.Tensor  # Ids of [batch, tokens], or embeddings of [batch, tokens, hidden]
    is_real: torch.Tensor  # [batch, tokens], bool, on the CPU
    earlier_mask: torch.Tensor | None  # [batch, earlier tokens], likewise
    position_ids: torch.Tensor | None
    passed_on: dict[str, Any]

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Batch":
        """From the arguments of a decoder's forward(), without its cache."""
        given = {name: value for name, value in arguments.items() if value is not None and name not in DROPPED}
        inputs = [given.pop(name) for name in ("input_ids", "inputs_embeds") if name in given]
        if len(inputs) != 1 or inputs[0].dim() != (3 if inputs[0].is_floating_point() else 2):
            raise InputError("a pass needs either input_ids of [batch, tokens] or inputs_embeds")
        if inputs[0].numel() == 0:
            raise InputError(f"a pass needs at least one token; {CONTINUATION}")
        batch, tokens = inputs[0].shape[:2]
        mask = given.pop("attention_mask", None)
        if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2 and len(mask) == batch):
            raise InputError("libkvpress.Cache takes an attention_mask only as [batch, tokens], to mark padding")
        if mask is not None and mask.shape[1] < tokens:
            raise InputError(f"the attention_mask has {mask.shape[1]} columns for {tokens} tokens")
        is_real = torch.ones(batch, tokens, dtype=torch.bool) if mask is None else mask.cpu().bool()
        position_ids = given.pop("position_ids", None)
        passed_on = {name: given.pop(name) for name in PASSED_ON if name in given}
        for name, value in given.items():
            # Token types of 0 say that all is text.
            is_unused = not value.any() if name.endswith("token_type_ids") else value is False or value == {}
            if not is_unused:
                raise InputError(f"libkvpress.Cache cannot serve a pass with `{name}`")
        earlier_mask = None if mask is None else is_real[:, :-tokens]
        return cls(inputs[0], is_real[:, -tokens:], earlier_mask, position_ids, passed_on)

    @property
    def counts(self) -> list[int]:
        return list(self.is_real.sum(1).tolist())

    def check_follows(self, columns: int, fed: list[int]) -> None:
        """The cache has been given `columns` of each row so far, of which `fed` were real."""
        if self.earlier_mask is not None:
            if self.earlier_mask.shape[1] != columns:
                raise InputError(
                    f"the cache has seen {columns} tokens, but the attention_mask has {self.earlier_mask.shape[1]} "
                    f"before the new ones; {CONTINUATION}"
                )
            if self.earlier_mask.sum(1).tolist() != fed:
                raise InputError("the attention_mask must mark the same earlier tokens as padding as it did before")
        if self.position_ids is None:
            return
        given = self.position_ids.cpu()
        by_token = torch.tensor(fed)[:, None] + self.is_real.cumsum(1) - 1
        by_column = columns + torch.arange(self.is_real.shape[1])
        if given.shape[-1] == len(by_column):
            if any(((given == expected) | ~self.is_real).all() for expected in (by_token, by_column)):
                return
        raise InputError(
            f"the cache has seen {columns} tokens, and position_ids must count on from there; {CONTINUATION}"
        )

    def packed(self) -> dict[str, Any]:
        """The arguments for the real tokens, as one row."""
        real = self.rows.flatten(0, 1) if self.is_real.all() else self.rows[self.is_real]
        return {"inputs_embeds" if self.rows.is_floating_point() else "input_ids": real[None], **self.passed_on}

    def token_ids(self, row: int) -> torch.Tensor | None:
        """On the CPU, without padding. None for embeddings."""
        return None if self.rows.is_floating_point() else self.rows[row].cpu()[self.is_real[row]].long()

    def unpacked(self, packed: torch.Tensor) -> torch.Tensor:
        """From [1, real tokens, hidden] to [batch, tokens, hidden], with zeros for padding."""
        if self.is_real.all():
            whole = packed.reshape(*self.is_real.shape, -1)
        else:
            whole = packed.new_zeros(*self.is_real.shape, packed.shape[-1])
            whole[self.is_real] = packed[0]
        return NoGradient.apply(whole.detach().requires_grad_()) if torch.is_grad_enabled() else whole
