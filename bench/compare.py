"""Time kvpress beside its peers on random-weight models, and print the ratios as a Markdown table.

Each figure is the best of some rounds, for every engine alike. Start it with bench/compare.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(__file__).parent / "peers"
SMALL, LONG, ADAKV, RATIO = "smollm2-135m", 4096, "adakv(snapkv)", 0.75
Figures = dict[str, float]
Row = tuple[str, str, str, str, str]


def run(command: list[object]) -> list[Figures]:
    """The JSON lines that a command prints, each with its peak resident memory."""
    print(" ".join(Path(str(word)).name for word in command), file=sys.stderr, flush=True)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([str(word) for word in command], stdout=out, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        out.seek(0)
        log.seek(0)
        if status != 0:
            sys.exit(log.read()[-2000:])
        return [json.loads(line) | {"resident_bytes": 1024 * usage.ru_maxrss} for line in out]


def best(runs: list[Figures]) -> Figures:
    numbers = [key for key, value in runs[0].items() if isinstance(value, int | float)]
    return {key: (min if key == "compress_s" else max)(figures[key] for figures in runs) for key in numbers}


@dataclass
class Shape:
    name: str
    folder: Path
    programs: Path
    rounds: int

    def ours(self, tokens: int, *flags: object) -> Figures:
        command = [self.programs / "kvpress", "bench", "--model", self.folder, "--context-tokens", tokens, *flags]
        return best(
            [
                run([*command, "--new-tokens", 64, "--repeats", 1, "--device", "cpu", "--json"])[0]
                for _ in range(self.rounds)
            ]
        )

    def llama(self, tokens: int) -> Figures:
        command = [sys.executable, PEERS / "llama_speed.py", self.folder / "model-f16.gguf", tokens]
        return best([run(command)[0] for _ in range(self.rounds if tokens < LONG else 1)])

    def python(self, *presses: str) -> list[Figures]:
        """The better of two types for each figure."""
        types = [
            run([sys.executable, PEERS / "python_speed.py", self.folder, dtype, LONG, RATIO, *presses])
            for dtype in ("float32", "bfloat16")
        ]
        return [best(list(runs)) for runs in zip(*types)]

    def weight_bytes(self) -> int:
        return (self.folder / "model.safetensors").stat().st_size

    def prefill_flops(self) -> float:
        """For each token, on average."""
        config = json.loads((self.folder / "config.json").read_text())
        attention = config["num_hidden_layers"] * config["num_attention_heads"] * config["head_dim"] * 2 * LONG
        return float(self.weight_bytes() - 2 * config["vocab_size"] * config["hidden_size"] + attention)


def ratio(measure: str, ours: float, peer_name: str, peer: float, target: str, unit: str = "tok/s") -> Row:
    digits = 3 if unit == "s" else 1
    return measure, f"{ours:.{digits}f} {unit}", f"{peer_name}: {peer:.{digits}f}", f"{ours / peer:.2f}", target


def against_peers(shape: Shape, ceilings: Figures) -> Iterator[Row]:
    small, decode, prefill = shape.name == SMALL, "decode_tok_s", "prefill_tok_s"

    def target(text: str) -> str:
        return text if small else ""

    yield ratio("Decode, 64 tokens", shape.ours(64)[decode], "llama.cpp", shape.llama(64)[decode], "≥ 1")
    whole, llama = shape.ours(LONG), shape.llama(LONG)
    pressed = shape.ours(LONG, "--press", ADAKV, "--compression-ratio", RATIO)
    python = shape.python(ADAKV, *(["snapkv"] if small else []))
    floor = ceilings["read_gb_s"] * 1e9 / (shape.weight_bytes() + pressed["cache_bytes"])
    with_press = f"Decode, 4,096, `{ADAKV}` {RATIO}"
    yield ratio("Decode, 4,096, no press", whole[decode], "llama.cpp", llama[decode], target("≥ 1.5"))
    yield ratio(with_press, pressed[decode], "llama.cpp, full cache", llama[decode], target("≥ 2.2"))
    yield ratio(with_press, pressed[decode], "Python, same press", python[0][decode], target("≥ 8"))
    yield ratio(with_press, pressed[decode], "bandwidth floor", floor, "≥ 0.75")
    for name, peer in (("llama.cpp", llama[prefill]), ("Python", best(python)[prefill])):
        yield ratio("Prefill, 4,096", whole[prefill], name, peer, "≥ 1.15" if small else "≥ 1")
    yield ratio(
        "Prefill, 4,096", whole[prefill], "float32 FMA ceiling", ceilings["gflop_s"] * 1e9 / shape.prefill_flops(), ""
    )
    yield ratio(f"Time in `{ADAKV}`", pressed["compress_s"], "Python", python[0]["compress_s"], target("≤ 0.25"), "s")
    allowed = 1.25 * (shape.weight_bytes() + whole["cache_bytes"]) / 1e6 + 400
    yield ratio(
        "Peak resident memory", whole["resident_bytes"] / 1e6, "weights + cache + 25% + 400", allowed, "≤ 1", "MB"
    )
    if small:
        snapkv = shape.ours(LONG, "--press", "snapkv", "--compression-ratio", RATIO)
        yield ratio("Time in `snapkv`", snapkv["compress_s"], "Python", python[1]["compress_s"], "≤ 0.25", "s")
        yield ratio(
            "Decode, 4,096, int8 cache",
            shape.ours(LONG, "--cache-dtype", "int8")[decode],
            "16-bit",
            whole[decode],
            "≥ 1",
        )


def against_ourselves(shape: Shape) -> Iterator[Row]:
    decode = "decode_tok_s"
    yield ratio(
        "Decode, batch of 8, 512 each",
        shape.ours(512, "--batch-size", 8)[decode],
        "batch of 1",
        shape.ours(512)[decode],
        "≥ 3",
    )
    for name, spec in (
        ("dms", "dms(knorm, threshold=-3.8, decoding=true)"),
        ("decoding", "decoding(snapkv, target_size=1024, compression_interval=32)"),
        ("filtering", "filtering(knorm)"),
    ):
        pressed = shape.ours(1024, "--press", spec)
        plain = shape.ours(1024)
        size = round(1024 * pressed["final_cache_bytes"] / plain["final_cache_bytes"])
        yield ratio(
            f"Decode under `{name}`", pressed[decode], "no press, same size", shape.ours(size)[decode], "≥ 0.85"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--shapes", nargs="+", default=[SMALL, "qwen3-0.6b"])
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    ceilings = run([options.programs / "ceilings"])[0]
    print(f"{len(os.sched_getaffinity(0))} threads, {ceilings['read_gb_s']} GB/s, {ceilings['gflop_s']} GFLOP/s")
    for name in options.shapes:
        shape = Shape(name, options.models / name, options.programs, options.rounds)
        if not (shape.folder / "model-f16.gguf").exists():
            run([sys.executable, PEERS / "speed_model.py", name, shape.folder])
        rows = [*against_peers(shape, ceilings), *(against_ourselves(shape) if name == SMALL else [])]
        print(f"\n| {name} | kvpress | Against | Ratio | Target |\n|---|---|---|---|---|")
        print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)


if __name__ == "__main__":
    main()
