"""Finds how each layer of a model turns its keys, by comparing those of one token at two positions."""

from dataclasses import dataclass

import torch

PROBED_POSITION = 13
TOLERANCE = 0.05  # Of the keys' norm. It allows for 8 bits of precision, and a wrong rotation is far beyond it.


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: torch.Tensor  # [pairs]
    attention_factor: float = 1.0
    is_interleaved: bool = False  # Channel 2i turns with 2i + 1. The library has channel i turn with i + pairs.

    def in_library_order(self, heads: torch.Tensor) -> torch.Tensor:
        """Queries and keys get the same order, so their products stay as they are."""
        if not self.is_interleaved:
            return heads
        end = 2 * len(self.frequencies)
        return torch.cat([heads[..., 0:end:2], heads[..., 1:end:2], heads[..., end:]], -1)

    def error(self, at_zero: torch.Tensor, at_position: torch.Tensor) -> float:
        pairs = len(self.frequencies)
        first, second, rest = self.in_library_order(at_zero).tensor_split([pairs, 2 * pairs], -1)
        turned = torch.complex(first, second) * torch.exp(1j * PROBED_POSITION * self.frequencies)
        expected = torch.cat([turned.real, turned.imag, rest], -1)
        return float((expected - self.in_library_order(at_position)).norm() / at_zero.norm().clamp_min(1e-30))


NO_ROPE = Rope(torch.zeros(1))


def candidates(decoder: torch.nn.Module) -> list[Rope]:
    found = []
    for module in decoder.modules():
        for name, frequencies in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name and frequencies.dim() == 1:
                factor = float(getattr(module, name.removesuffix("inv_freq") + "attention_scaling", 1))
                found += [Rope(frequencies.float().cpu(), factor, interleaved) for interleaved in (False, True)]
    return found


def identify(keys: torch.Tensor, values: torch.Tensor, ropes: list[Rope]) -> Rope | None:
    """Both are [2, heads, 1, dim], at 0 and at PROBED_POSITION. None if none of `ropes` explains them."""
    if not ropes and NO_ROPE.error(*values.float().cpu()) > TOLERANCE:
        return NO_ROPE  # Positions are added to the embeddings.
    at_zero, at_position = keys.float().cpu()
    fitting = [rope for rope in [NO_ROPE, *ropes] if 2 * len(rope.frequencies) <= keys.shape[-1]]
    best = min(fitting, key=lambda rope: rope.error(at_zero, at_position))
    return best if best.error(at_zero, at_position) <= TOLERANCE else None
