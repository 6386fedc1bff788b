"""Time transformers on random weights that are made on the device, with its default cache and attention.

usage: transformers_speed.py CONFIG_DIR DEVICE TOKENS,BATCH...   (one JSON line for each that fits in memory)
"""

import json
import statistics
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, PreTrainedModel

PREFILLS = 3
DECODE_STEPS = 32


def seconds_to_next_token(model: PreTrainedModel, ids: torch.Tensor, cache: DynamicCache) -> float:
    """Reading the tokens waits for the device, as a generation loop does."""
    start = time.perf_counter()
    model(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1).cpu()
    return time.perf_counter() - start


@torch.inference_mode()
def measure(model: PreTrainedModel, tokens: int, batch: int) -> dict[str, float]:
    """Like `kvpress bench`, it prefills one sequence at a time. Copies of one then decode together."""
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    torch.backends.cuda.enable_cudnn_sdp(True)
    prefills = []
    for _ in range(PREFILLS):
        cache = DynamicCache()
        prefills.append(seconds_to_next_token(model, ids, cache))
    cache.batch_repeat_interleave(batch)
    # cuDNN would build a plan for each new length, which would say nothing about transformers.
    torch.backends.cuda.enable_cudnn_sdp(False)
    steps = [seconds_to_next_token(model, ids[:, :1].expand(batch, 1), cache) for _ in range(DECODE_STEPS)]
    return {"prefill_tok_s": tokens / statistics.median(prefills), "decode_step_s": statistics.median(steps)}


def main() -> None:
    folder, device, *workloads = sys.argv[1:]
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    for workload in workloads:
        tokens, batch = map(int, workload.split(","))
        try:
            print(json.dumps({"tokens": tokens, "batch": batch} | measure(model, tokens, batch)), flush=True)
        except torch.OutOfMemoryError:
            print(f"transformers ran out of memory at {batch} x {tokens} tokens", file=sys.stderr)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
