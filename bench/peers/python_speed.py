"""Time the Python kvpress package: prefill, the press alone, decoding, and the bytes its cache holds.

usage: python_speed.py MODEL_DIR DTYPE CONTEXT_TOKENS RATIO PRESS...   (one JSON line per press)
"""

import contextlib
import json
import sys
import time

import kvpress as kv
import torch
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel

DECODE_STEPS = 24
WARM_UP_TOKENS = 256
PRESSES = {
    "none": lambda ratio: None,
    "knorm": kv.KnormPress,
    "snapkv": kv.SnapKVPress,
    "adakv(snapkv)": lambda ratio: kv.AdaKVPress(kv.SnapKVPress(ratio)),
}


@torch.inference_mode()
def measure(model: PreTrainedModel, length: int, press: kv.BasePress | None) -> dict[str, float]:
    in_press = 0.0
    if press is not None:
        compress = press.compress

        def timed(*args: object) -> object:
            nonlocal in_press
            start = time.perf_counter()
            result = compress(*args)
            in_press += time.perf_counter() - start
            return result

        press.compress = timed
    ids = torch.randint(model.config.vocab_size, (1, length))
    cache = DynamicCache()
    start = time.perf_counter()
    with press(model) if press else contextlib.nullcontext():
        model.model(input_ids=ids, past_key_values=cache)
    prefill = time.perf_counter() - start - in_press
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    steps = []
    for step in range(DECODE_STEPS):
        start = time.perf_counter()
        model(input_ids=ids[:, :1], past_key_values=cache, position_ids=torch.tensor([[length + step]]))
        steps.append(time.perf_counter() - start)
    return {
        "prefill_tok_s": round(length / prefill, 1),
        "compress_s": round(in_press, 3),
        "decode_tok_s": round(len(steps) / sum(steps), 2),
        "cache_bytes": held,
    }


if __name__ == "__main__":
    folder, dtype, length, ratio, *names = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).eval()
    for name in names:
        measure(model, WARM_UP_TOKENS, PRESSES[name](float(ratio)))
        print(json.dumps({"press": name} | measure(model, int(length), PRESSES[name](float(ratio)))), flush=True)
