"""Time libkvpress.Cache beside NVIDIA's kvpress and the stock cache, in one transformers model, and print the ratios.

usage: inside_transformers.py [--model NAME] [--dtype TYPE] [--rounds N]     with a Python that has both packages
"""

import argparse
import contextlib
import importlib
import json
import sys
import time
from operator import itemgetter
from pathlib import Path

from alternating import Command, Comparison, Figures, compare

CONTEXT_TOKENS, DECODE_STEPS, WARM_UP_TOKENS, RATIO = 4096, 32, 256, 0.75
PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))  # Real text, as it decides how ragged the heads get


def measure(package: str, name: str, dtype: str) -> Figures:
    """In a process of its own, as importing NVIDIA's package changes transformers."""
    import torch
    import transformers

    kv = None if package == "stock" else importlib.import_module(package)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    text = "".join(page.read_text() for page in PAGES)
    all_ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    for tokens in (WARM_UP_TOKENS, CONTEXT_TOKENS):
        cache = transformers.DynamicCache()
        pressing = kv.AdaKVPress(kv.SnapKVPress(RATIO))(model) if kv else contextlib.nullcontext()
        with torch.inference_mode():
            start = time.perf_counter()
            with pressing:
                model.model(input_ids=all_ids[:, :tokens], past_key_values=cache)
            prefilled = time.perf_counter()
            for position in range(tokens, tokens + DECODE_STEPS):
                model(all_ids[:, position, None], past_key_values=cache, position_ids=torch.tensor([[position]]))
            decoded = time.perf_counter()
    is_ours = package == "libkvpress"
    held = cache.stats().bytes if is_ours else sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return {
        "prefill_tok_s": CONTEXT_TOKENS / (prefilled - start),
        "decode_tok_s": DECODE_STEPS / (decoded - prefilled),
        "cache_mb": held / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=["libkvpress", "kvpress", "stock"], help="print one package's figures")
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure, options.model, options.dtype)))
        return
    script = (sys.executable, __file__, "--model", options.model, "--dtype", options.dtype, "--measure")
    ours = (*script, "libkvpress")
    nvidia: dict[str, Command] = {"NVIDIA's": (*script, "kvpress")}
    stock: dict[str, Command] = {"no press": (*script, "stock")}
    comparisons = [
        Comparison("Cache after decoding", ours, nvidia, "≤ 0.29", itemgetter("cache_mb"), unit="MB"),
        Comparison("Decode", ours, nvidia, "≥ 2"),
        Comparison("Decode", ours, stock),
        Comparison("Prefill with the press", ours, nvidia, figure=itemgetter("prefill_tok_s")),
    ]
    rows = compare(comparisons, options.rounds)
    print(
        f"| adakv(snapkv) at {RATIO} | libkvpress | Against | Ratio | Target |\n|---|---|---|---|---|", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
