"""Time prefill, a press and decoding on Qwen3-8B's shape, beside the bandwidth floor and transformers.

It prints a row of scripts/gpu-check's table for each workload and press, with tabs between the cells. A run that fails
or is late costs only its own cells. On the CPU, everything is small enough for a rehearsal.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

HERE = Path(__file__).parent
PRESS, RATIO, NEW_TOKENS = "adakv(snapkv)", 0.75, 64
BFLOAT16_BYTES = 2
SMALL_SHAPE = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 16}
Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    tokens: int
    batch: int


WORKLOADS = [Workload(4096, 1), Workload(32768, 1), Workload(4096, 32), Workload(8192, 32)]
SMALL_WORKLOADS = [Workload(work.tokens // 32, min(work.batch, 4)) for work in WORKLOADS]


def json_lines(command: list[object], deadline: float) -> list[Figures]:
    """What the command printed before it ended, failed or was stopped. The lines go to the log too."""
    with tempfile.TemporaryFile("w+") as out:
        try:
            subprocess.run(list(map(str, command)), stdout=out, timeout=max(0, deadline - time.time()), check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
        out.seek(0)
        lines = [line for line in out if line.startswith("{") and line.endswith("}\n")]
    sys.stderr.writelines(lines)
    return [json.loads(line) for line in lines]


def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second, by the best of some copies that are far larger than any cache."""
    source = torch.ones(2**26 if device == "cpu" else 2**30, device=device)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        target.copy_(source)[0].item()
        seconds.append(time.perf_counter() - start)
    moved = 2 * source.nbytes
    del source, target
    torch.cuda.empty_cache()
    return float(moved / min(seconds))


def step_bytes(config: dict[str, int], work: Workload, ratio: float) -> float:
    """What a decoding step must read on average: every matrix but the embedding, and the surviving keys and values."""
    query_width = config["num_attention_heads"] * config["head_dim"]
    cache_width = 2 * config["num_key_value_heads"] * config["head_dim"]
    layer = config["hidden_size"] * (2 * query_width + cache_width + 3 * config["intermediate_size"])
    cache = work.batch * cache_width * ((1 - ratio) * work.tokens + NEW_TOKENS / 2)
    head = config["vocab_size"] * config["hidden_size"]
    return BFLOAT16_BYTES * (config["num_hidden_layers"] * (layer + cache) + head)


def cells(work: Workload, ours: Figures | None, peer: Figures | None, floor_seconds: float) -> list[str]:
    if ours is None:
        return ["FAILED"]
    return [
        "ok" if peer else "no peer",
        f"{ours['prefill_tok_s']:,.0f}",
        f"{ours['prefill_tok_s'] / peer['prefill_tok_s']:.2f}" if peer else "-",
        f"{ours['compress_s'] / work.batch:.3f}",
        f"{work.batch / ours['decode_step_s']:,.0f}",
        f"{floor_seconds / ours['decode_step_s']:.0%}",
        f"{peer['decode_step_s'] / ours['decode_step_s']:.2f}" if peer else "-",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("device")
    parser.add_argument("--seconds", type=float, default=480, help="for all runs together")
    options = parser.parse_args()
    deadline = time.time() + options.seconds
    rehearsal = options.device == "cpu"
    config = json.loads((HERE / "shapes/qwen3-8b/config.json").read_text()) | (SMALL_SHAPE if rehearsal else {})
    workloads = SMALL_WORKLOADS if rehearsal else WORKLOADS
    ratios = {"none": 0.0, PRESS: RATIO}

    bandwidth = copy_bandwidth(options.device)
    print(f"copy bandwidth\t{bandwidth / 1e9:,.0f} GB/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        bench = [options.program, "bench", "--model", folder, "--random-weights", "--device", options.device, "--json"]
        bench += ["--new-tokens", NEW_TOKENS, "--press", *ratios, "--compression-ratio", RATIO]
        ours = {
            work: json_lines([*bench, "--context-tokens", work.tokens, "--batch-size", work.batch], deadline)
            for work in workloads
        }
        peer = [sys.executable, HERE / "peers/transformers_speed.py", folder, options.device]
        peer_lines = json_lines([*peer, *(f"{work.tokens},{work.batch}" for work in workloads)], deadline)
    peers = {Workload(int(line["tokens"]), int(line["batch"])): line for line in peer_lines}

    for work in workloads:
        by_press = dict(zip(ratios, ours[work]))
        for press, ratio in ratios.items():
            row = cells(work, by_press.get(press), peers.get(work), step_bytes(config, work, ratio) / bandwidth)
            print("\t".join([f"{work.batch} x {work.tokens:,}, {press}", *row]))
    return int(len(peers) < len(workloads) or any(len(lines) < len(ratios) for lines in ours.values()))


if __name__ == "__main__":
    sys.exit(main())
