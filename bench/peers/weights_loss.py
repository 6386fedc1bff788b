"""Measure how far quantized weights move a real model's predictions, in kvpress and in llama.cpp.

The loss is the mean KL divergence from transformers in float32, over every token of some windows of a text. Each
engine has its default cache. Start it with `bench/compare loss`.
"""

import argparse
import ctypes
import os
import sqlite3  # noqa: F401  It needs a newer C++ library than the one that llama_cpp would load first.
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import llama_cpp as llama
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from speed_model import convert, write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def llama_logits(file: Path, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = WINDOW
    params.n_threads = params.n_threads_batch = int(os.environ["OMP_NUM_THREADS"])
    context = llama.llama_init_from_model(model, params)
    shape = (WINDOW, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)))
    for window in windows:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        tokens = (llama.llama_token * WINDOW)(*window.tolist())
        batch = llama.llama_batch_get_one(tokens, WINDOW)
        batch.logits = (ctypes.c_int8 * WINDOW)(*[1] * WINDOW)
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        yield torch.tensor(np.ctypeslib.as_array(llama.llama_get_logits(context), shape))
    llama.llama_free(context)
    llama.llama_model_free(model)


def our_logits(programs: Path, model: Path | str, weights: str, windows: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        save_file({"tokens": windows.int()}, f"{folder}/tokens")
        subprocess.run([programs / "write_logits", model, weights, f"{folder}/tokens", f"{folder}/logits"], check=True)
        return load_file(f"{folder}/logits")["logits"]


def report(name: str, exact: list[torch.Tensor], logits: Iterable[torch.Tensor]) -> None:
    """`exact` has each window's log-probabilities."""
    losses, agreements = [], []
    for wanted, own in zip(exact, logits, strict=True):
        losses.append((wanted.exp() * (wanted - own.log_softmax(1))).sum(1).mean().item())
        agreements.append((wanted.argmax(1) == own.argmax(1)).float().mean().item())
    error = np.std(losses, ddof=1) / len(losses) ** 0.5
    print(f"| {name} | {np.mean(losses):.5f} ± {error:.5f} | {np.mean(agreements):.1%} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("model", help="a Llama or Qwen3 without RoPE scaling")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text()))
    if len(tokens) < WINDOW * options.windows:
        sys.exit(f"{options.text} has only {len(tokens)} tokens")
    windows = torch.stack([part[:WINDOW] for part in tokens.tensor_split(options.windows)])
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if model.config.model_type not in ("llama", "qwen3") or model.config.rope_parameters["rope_type"] != "default":
        sys.exit("the GGUF files are written only for a Llama or Qwen3 without RoPE scaling")
    exact = [model(window[None]).logits[0].log_softmax(1) for window in windows]

    print(f"| {options.model} | KL, and its standard error over the windows | Same top token |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, Path(folder) / "model-F16.gguf")
        del model
        for weights, file_type in (("int8", "Q8_0"), ("int4", "Q4_0"), (None, "Q4_K_M")):
            if weights:
                report(f"`--weights {weights}`", exact, our_logits(options.programs, options.model, weights, windows))
            file = convert(Path(folder) / "model-F16.gguf", file_type)
            print(f"{file_type}: {file.stat().st_size / 1e6:.0f} MB", file=sys.stderr)
            report(f"{file_type} in llama.cpp", exact, llama_logits(file, windows))
            report(f"{file_type} in kvpress", exact, our_logits(options.programs, file, "stored", windows))


if __name__ == "__main__":
    main()
