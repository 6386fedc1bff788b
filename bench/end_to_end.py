"""Time prefill, a press and decoding on Qwen3-8B's shape, beside the bandwidth floor and transformers.

It prints a row for each workload and press, and then for each target. A run that fails or is late costs only its own
cells, and transformers runs last.
"""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import targets
from gpu_runs import BFLOAT16_BYTES, HERE, Figures, Runs, argument_parser, cell, quotient, weight_bytes

PRESSED_RATIO = 0.75
RATIOS = {"none": 0.0, "adakv(snapkv)": PRESSED_RATIO}
NEW_TOKENS = 64
PEER_SECONDS, RUN_SECONDS = 150, 90
COLUMNS = ["", "result", "prefill tok/s", "x transformers", "press s", "decode tok/s", "of floor", "x transformers"]


@dataclass(frozen=True)
class Workload:
    tokens: int
    batch: int


WORKLOADS = [Workload(4096, 1), Workload(32768, 1), Workload(4096, 32), Workload(8192, 32)]


def step_bytes(config: dict[str, int], work: Workload, ratio: float) -> float:
    """What a decoding step must read on average: the weights, and the surviving keys and values."""
    cache_width = 2 * config["num_key_value_heads"] * config["head_dim"] * config["num_hidden_layers"]
    cache = work.batch * cache_width * ((1 - ratio) * work.tokens + NEW_TOKENS / 2)
    return weight_bytes(config) + BFLOAT16_BYTES * cache


def cells(work: Workload, ours: Figures, peer: Figures, floor_seconds: float | None) -> list[str]:
    if not ours:
        return ["FAILED"]
    return [
        "ok",
        f"{ours['prefill_tok_s']:,.0f}",
        cell(quotient(ours["prefill_tok_s"], peer.get("prefill_tok_s")), ".2f"),
        f"{ours['compress_s'] / work.batch:.3f}",
        f"{work.batch / ours['decode_step_s']:,.0f}",
        cell(quotient(floor_seconds, ours["decode_step_s"]), ".0%"),
        cell(quotient(peer.get("decode_step_s"), ours["decode_step_s"]), ".2f"),
    ]


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--kernels", type=Path, help="the JSON that kernel_bench wrote")
    options = parser.parse_args()
    runs = Runs(options)
    workloads = [Workload(runs.tokens(work.tokens), runs.batch(work.batch)) for work in WORKLOADS]

    bandwidth = runs.bandwidth()
    ours: dict[tuple[Workload, str], Figures] = {}
    for work, (press, ratio) in itertools.product(workloads, RATIOS.items()):
        flags = ["--context-tokens", work.tokens, "--batch-size", work.batch, "--new-tokens", NEW_TOKENS]
        flags += ["--press", press, "--compression-ratio", ratio]
        ours[work, press] = next(iter(runs.figures([*runs.bench, *flags], RUN_SECONDS)), {})
    peer = [sys.executable, HERE / "peers/transformers_speed.py", runs.folder, runs.device]
    peer_lines = runs.figures([*peer, *(f"{work.tokens},{work.batch}" for work in workloads)], PEER_SECONDS)
    peers = {Workload(int(line["tokens"]), int(line["batch"])): line for line in peer_lines}

    def floor_seconds(work: Workload, press: str) -> float | None:
        return quotient(step_bytes(runs.config, work, RATIOS[press]), bandwidth)

    print(*COLUMNS, sep="\t")
    print("copy bandwidth\t" + (f"{bandwidth / 1e9:,.0f} GB/s" if bandwidth else "FAILED"))
    for (work, press), figures in ours.items():
        row = cells(work, figures, peers.get(work, {}), floor_seconds(work, press))
        print(f"{work.batch} x {work.tokens:,}, {press}", *row, sep="\t")
    steps = {case: figures.get("decode_step_s") for case, figures in ours.items()}
    alone, largest = workloads[0], workloads[-1]
    print(targets.DECODE_ALONE.row(quotient(floor_seconds(alone, "none"), steps[alone, "none"])))
    print(targets.DECODE_PRESSED.row(quotient(*(steps[largest, press] for press in RATIOS))))
    if options.kernels:
        print(*targets.kernel_rows(options.kernels), sep="\n")
    return int(not (bandwidth and all(ours.values()) and len(peers) == len(workloads)))


if __name__ == "__main__":
    sys.exit(main())
