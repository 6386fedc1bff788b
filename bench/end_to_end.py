"""Time prefill, a press and decoding on Qwen3-8B's shape, beside the bandwidth floor and transformers.

It prints a row of scripts/gpu-check's table for each workload and press, and then for each target, with tabs between
the cells. A run that fails or is late costs only its own cells. On the CPU, everything is small enough for a rehearsal.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import targets

HERE = Path(__file__).parent
PRESSED_RATIO = 0.75
RATIOS = {"none": 0.0, "adakv(snapkv)": PRESSED_RATIO}
NEW_TOKENS = 64
BANDWIDTH_SECONDS, PEER_SECONDS, RUN_SECONDS = 60, 150, 90
BFLOAT16_BYTES = 2
SMALL_SHAPE = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 16}
Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    tokens: int
    batch: int


WORKLOADS = [Workload(4096, 1), Workload(32768, 1), Workload(4096, 32), Workload(8192, 32)]
SMALL_WORKLOADS = [Workload(work.tokens // 32, min(work.batch, 4)) for work in WORKLOADS]


def json_lines(command: list[object], seconds: float) -> list[Figures]:
    """What the command printed before it ended, failed or was stopped. The lines go to the log too."""
    with tempfile.TemporaryFile("w+") as out:
        try:
            subprocess.run(list(map(str, command)), stdout=out, timeout=seconds, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
        out.seek(0)
        lines = [line for line in out if line.startswith("{") and line.endswith("}\n")]
    sys.stderr.writelines(lines)
    return [json.loads(line) for line in lines]


def step_bytes(config: dict[str, int], work: Workload, ratio: float) -> float:
    """What a decoding step must read on average: every matrix but the embedding, and the surviving keys and values."""
    query_width = config["num_attention_heads"] * config["head_dim"]
    cache_width = 2 * config["num_key_value_heads"] * config["head_dim"]
    layer = config["hidden_size"] * (2 * query_width + cache_width + 3 * config["intermediate_size"])
    cache = work.batch * cache_width * ((1 - ratio) * work.tokens + NEW_TOKENS / 2)
    head = config["vocab_size"] * config["hidden_size"]
    return BFLOAT16_BYTES * (config["num_hidden_layers"] * (layer + cache) + head)


def quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def cells(work: Workload, ours: Figures | None, peer: Figures | None, floor_seconds: float | None) -> list[str]:
    if ours is None:
        return ["FAILED"]
    return [
        "ok",
        f"{ours['prefill_tok_s']:,.0f}",
        f"{ours['prefill_tok_s'] / peer['prefill_tok_s']:.2f}" if peer else "-",
        f"{ours['compress_s'] / work.batch:.3f}",
        f"{work.batch / ours['decode_step_s']:,.0f}",
        f"{floor_seconds / ours['decode_step_s']:.0%}" if floor_seconds else "-",
        f"{peer['decode_step_s'] / ours['decode_step_s']:.2f}" if peer else "-",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("device")
    parser.add_argument("--seconds", type=float, default=490, help="for all runs together")
    parser.add_argument("--kernels", type=Path, help="the JSON that kernel_bench wrote")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    rehearsal = options.device == "cpu"
    config = json.loads((HERE / "shapes/qwen3-8b/config.json").read_text()) | (SMALL_SHAPE if rehearsal else {})
    workloads = SMALL_WORKLOADS if rehearsal else WORKLOADS

    def run(command: list[object], seconds: float) -> list[Figures]:
        return json_lines(command, max(0, min(seconds, deadline - time.monotonic())))

    copies = run([sys.executable, HERE / "peers/copy_speed.py", options.device], BANDWIDTH_SECONDS)
    bandwidth = copies[0]["bytes_s"] if copies else None
    print("copy bandwidth\t" + (f"{bandwidth / 1e9:,.0f} GB/s" if bandwidth else "FAILED"), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        peer = [sys.executable, HERE / "peers/transformers_speed.py", folder, options.device]
        peer_lines = run([*peer, *(f"{work.tokens},{work.batch}" for work in workloads)], PEER_SECONDS)
        peers = {Workload(int(line["tokens"]), int(line["batch"])): line for line in peer_lines}
        complete = bandwidth is not None and len(peers) == len(workloads)

        steps: dict[tuple[Workload, float], float] = {}
        bench = [options.program, "bench", "--model", folder, "--random-weights", "--device", options.device, "--json"]
        for work, (press, ratio) in itertools.product(workloads, RATIOS.items()):
            size = ["--context-tokens", work.tokens, "--batch-size", work.batch, "--new-tokens", NEW_TOKENS]
            ours = run([*bench, *size, "--press", press, "--compression-ratio", ratio], RUN_SECONDS)
            floor_seconds = step_bytes(config, work, ratio) / bandwidth if bandwidth else None
            row = cells(work, ours[0] if ours else None, peers.get(work), floor_seconds)
            print("\t".join([f"{work.batch} x {work.tokens:,}, {press}", *row]), flush=True)
            complete = complete and bool(ours)
            if ours:
                steps[work, ratio] = ours[0]["decode_step_s"]

    alone, largest = workloads[0], workloads[-1]
    floor_alone = step_bytes(config, alone, 0) / bandwidth if bandwidth else None
    print(targets.DECODE_ALONE.row(quotient(floor_alone, steps.get((alone, 0)))))
    print(targets.DECODE_PRESSED.row(quotient(steps.get((largest, 0)), steps.get((largest, PRESSED_RATIO)))))
    if options.kernels:
        print(*targets.kernel_rows(options.kernels), sep="\n")
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
