#!/usr/bin/env python3
"""Convert a press's published assets to safetensors, without running any code from them.

  fastkvzip      a .pt file of gates
  lukv           a .npy file of budget curves
  duo_attention  a folder with full_attention_heads.tsv and config.json
  state_dict     any other torch file that maps names to tensors

Needs numpy and safetensors, and torch 2.6 or later for torch files.
"""

import argparse
import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

Arrays = dict[str, np.ndarray]


def load_torch(file: Path) -> Any:
    import torch

    # Before 2.6, weights_only could be made to run code (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise ValueError(f"torch {torch.__version__} cannot load files safely; install 2.6 or later")
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds more than tensors, and loading it could run code") from None


def to_arrays(state: Any, prefix: str = "") -> Arrays:
    if not isinstance(state, dict) or not state or not all(hasattr(value, "detach") for value in state.values()):
        raise ValueError("expected a mapping from names to tensors")
    return {f"{prefix}{name}": tensor.detach().float().numpy() for name, tensor in state.items()}


def state_dict(file: Path) -> Arrays:
    return to_arrays(load_torch(file))


def fastkvzip(file: Path) -> Arrays:
    saved = load_torch(file)
    if not isinstance(saved, dict) or not isinstance(saved.get("module"), list):
        raise ValueError('expected a list of gates under "module"')
    arrays: Arrays = {}
    for layer, gate in enumerate(saved["module"]):
        arrays |= to_arrays(gate, f"layers.{layer}.")
    return arrays


def lukv(file: Path) -> Arrays:
    curves = np.load(file, allow_pickle=False)
    if not isinstance(curves, np.ndarray) or curves.ndim != 3 or len(curves) != 99:
        raise ValueError("expected one array of [99, layers, heads]")
    return {"budget_curves": curves}


def duo_attention(folder: Path) -> Arrays:
    config = json.loads((folder / "config.json").read_bytes())
    scores = np.loadtxt(folder / "full_attention_heads.tsv", ndmin=2, encoding="utf-8-sig")
    return {"head_scores": scores} | {name: np.array([config[name]]) for name in ("sink_size", "recent_size")}


READERS: dict[str, Callable[[Path], Arrays]] = {
    reader.__name__: reader for reader in (fastkvzip, lukv, duo_attention, state_dict)
}


def convert(kind: str, source: Path, out: Path) -> None:
    if out.resolve() == source.resolve():
        raise ValueError("the output would replace it")
    arrays = {name: np.array(array, np.float32, order="C") for name, array in READERS[kind](source).items()}
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(out.name + ".partial")
    draft.write_bytes(save(arrays, {"format": f"kvpress-{kind}", "version": "1"}))
    draft.replace(out)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=READERS)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path, help="the .safetensors file to write")
    options = parser.parse_args()
    try:
        convert(options.kind, options.source, options.out)
    except (OSError, EOFError, ImportError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        print(f"cannot convert {options.source}: {reason or 'it is cut short'}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
