"""Time kvpress beside its peers on random-weight models, and print the ratios as Markdown tables.

A ratio is the median over the rounds, with the lowest and the highest. Start it with bench/compare.
"""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from alternating import Command, Comparison, Figures, compare, run

PEERS = Path(__file__).parent / "peers"
SHORT, LONG, NEW_TOKENS = 64, 4096, 64
AUTO, ADAKV = "auto(shrink=8)", "adakv(snapkv)"
PREFILL = itemgetter("prefill_tok_s")


def run_for_steps(command: Command) -> Figures:
    """With our rates as llama.cpp counts them: the step that gives the first logits belongs to the prefill."""
    figures = run(command)
    if "--batch-size" in command:
        batch, tokens = (int(str(command[command.index(flag) + 1])) for flag in ("--batch-size", "--context-tokens"))
        figures["decode_tok_s"] = batch / figures["decode_step_s"]
        figures["prefill_tok_s"] = tokens / (tokens / figures["prefill_tok_s"] + figures["decode_step_s"])
    return figures


@dataclass
class Shape:
    folder: Path
    programs: Path

    def file(self, file_type: str) -> Path:
        return self.folder / f"model-{file_type}.gguf"

    def ours(self, file_type: str, tokens: int, *flags: object, batch: int = 1) -> Command:
        sizes = ("--context-tokens", tokens, "--new-tokens", NEW_TOKENS, "--batch-size", batch)
        model = ("--model", self.file(file_type), "--device", "cpu")
        return (self.programs / "kvpress", "bench", *model, *sizes, "--repeats", repeats(tokens), "--json", *flags)

    def llama(self, tokens: int, *file_types: str) -> dict[str, Command]:
        script = (sys.executable, PEERS / "llama_speed.py")
        return {
            f"llama.cpp, {kind}, {attention}": (
                *script,
                self.file(kind),
                tokens,
                NEW_TOKENS,
                repeats(tokens),
                attention,
            )
            for kind in file_types
            for attention in ("flash", "plain")
        }

    def python(self, press: str) -> dict[str, Command]:
        script = (sys.executable, PEERS / "python_speed.py", self.folder)
        return {f"Python, {dtype}": (*script, dtype, LONG, 0.75, press) for dtype in ("float32", "bfloat16")}


def repeats(tokens: int) -> int:
    return 3 if tokens == SHORT else 1


def short_context(shape: Shape) -> Iterator[Comparison]:
    for kind, decode_target, prefill_target in (("Q4_K_M", "≥ 1.1", "≥ 1"), ("Q8_0", "≥ 1.1", "")):
        ours, llama = shape.ours(kind, SHORT), shape.llama(SHORT, kind)
        yield Comparison(f"Decode, 64 tokens, {kind}", ours, llama, decode_target)
        yield Comparison(f"Prefill, 64 tokens, {kind}", ours, llama, prefill_target, PREFILL)


def other_weights(shape: Shape) -> Iterator[Comparison]:
    for kinds in (("Q4_0",), ("BF16", "F16")):
        ours, llama = shape.ours(kinds[0], SHORT), shape.llama(SHORT, *kinds)
        yield Comparison(f"Decode, 64 tokens, {kinds[0]}", ours, llama)
        yield Comparison(f"Prefill, 64 tokens, {kinds[0]}", ours, llama, figure=PREFILL)


def long_context(shape: Shape) -> Iterator[Comparison]:
    kind = "Q4_K_M"
    whole, pressed, llama = shape.ours(kind, LONG), shape.ours(kind, LONG, "--press", AUTO), shape.llama(LONG, kind)
    int4 = shape.ours(kind, LONG, "--cache-dtype", "int4")
    yield Comparison(f"Prefill, 4,096, {kind}", whole, llama, "≥ 1.5", PREFILL)
    yield Comparison(f"Decode, 4,096, {kind}", whole, llama)
    yield Comparison(f"The same under `{AUTO}`", pressed, llama, "≥ 2.5")
    yield Comparison(f"The same under `{AUTO}`", pressed, {"no press": whole})
    yield Comparison("The same with an int4 cache", int4, {"16-bit cache": whole}, "≥ 1.2")
    yield Comparison(
        f"Time in `{AUTO}`",
        pressed,
        {"its prefill": pressed},
        figure=itemgetter("compress_s"),
        peer_figure=lambda figures: LONG / figures["prefill_tok_s"],
        unit="s",
    )
    weight_bytes = shape.file(kind).stat().st_size
    for name, command in (("no press", whole), (f"`{AUTO}`", pressed)):
        yield Comparison(
            f"Peak resident memory, {name}",
            command,
            {"weights + peak cache + 25% + 400": command},
            "≤ 1",
            figure=lambda figures: figures["resident_bytes"] / 1e6,
            peer_figure=lambda figures: 1.25 * (weight_bytes + figures["peak_cache_bytes"]) / 1e6 + 400,
            unit="MB",
        )


def batches(shape: Shape) -> Iterator[Comparison]:
    def against(batch: int, smaller: int, tokens: int, target: str) -> Comparison:
        peer = {f"batch of {smaller}": shape.ours("BF16", tokens, batch=smaller)}
        return Comparison(
            f"Decode, batch of {batch}, {tokens} each", shape.ours("BF16", tokens, batch=batch), peer, target
        )

    yield against(8, 1, 512, "≥ 3")
    yield against(32, 8, 256, "≥ 1.3")
    for smaller, batch in itertools.pairwise((1, 2, 4, 8, 16, 32, 64)):
        yield against(batch, smaller, 256, "≥ 1")


def python_package(shape: Shape) -> Iterator[Comparison]:
    ours, python = shape.ours("BF16", LONG, "--press", ADAKV, "--compression-ratio", 0.75), shape.python(ADAKV)
    yield Comparison("Prefill, 4,096", ours, python, figure=PREFILL)
    yield Comparison(f"Time in `{ADAKV}` at 0.75", ours, python, "≤ 0.25", itemgetter("compress_s"), unit="s")
    yield Comparison("Decode after it", ours, python)


def decoding_presses(shape: Shape) -> Iterator[Comparison]:
    whole_bytes = run(shape.ours("BF16", 1024))["final_cache_bytes"]
    for spec in (
        "dms(knorm, threshold=-3.8, decoding=true)",
        "decoding(snapkv, target_size=1024, compression_interval=32)",
        "filtering(knorm)",
    ):
        pressed = shape.ours("BF16", 1024, "--press", spec)
        as_large = shape.ours("BF16", round(1024 * run(pressed)["final_cache_bytes"] / whole_bytes))
        yield Comparison(f"Decode under `{spec.split('(')[0]}`", pressed, {"no press, same size": as_large}, "≥ 0.85")


GROUPS = {
    "short": ("qwen3-0.6b", short_context),
    "weights": ("qwen3-0.6b", other_weights),
    "long": ("qwen3-0.6b", long_context),
    "batches": ("smollm2-135m", batches),
    "python": ("smollm2-135m", python_package),
    "decoding": ("smollm2-135m", decoding_presses),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ceilings = run((options.programs / "ceilings",))
    print(f"{os.environ['OMP_NUM_THREADS']} threads, {ceilings['read_gb_s']} GB/s, {ceilings['gflop_s']} GFLOP/s")
    for group in options.only:
        name, comparisons_on = GROUPS[group]
        shape = Shape(options.models / name, options.programs)
        if not (shape.folder / ".complete").exists():
            run((sys.executable, PEERS / "speed_model.py", name, shape.folder))
        rows = compare(list(comparisons_on(shape)), options.rounds, run_for_steps)
        print(f"\n| {name} | kvpress | Against | Ratio | Target |\n|---|---|---|---|---|", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
