"""What the benchmarks of scripts/gpu-check share: their arguments, Qwen3-8B's shape, and runs that keep to a time.

They print tables with tabs between the cells. On the CPU, everything is small enough for a rehearsal.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
BANDWIDTH_SECONDS = 60
BFLOAT16_BYTES = 2
SMALL_SHAPE = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 16}
REHEARSAL_DIVISOR = 32
Figures = dict[str, float]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("program", type=Path)
    parser.add_argument("device")
    parser.add_argument("--seconds", type=float, default=400, help="for all runs together")
    return parser


def output_of(command: list[object], seconds: float) -> list[str]:
    """The whole lines that the command printed before it ended, failed or was stopped."""
    with tempfile.TemporaryFile("w+") as out:
        try:
            subprocess.run(list(map(str, command)), stdout=out, stderr=out, timeout=seconds, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
        out.seek(0)
        return [line for line in out if line.endswith("\n")]


def json_lines(command: list[object], seconds: float) -> list[Figures]:
    """None of a run that warned of a slower way, as its figures would mislead. All its lines go to the log."""
    lines = output_of(command, seconds)
    sys.stderr.writelines(lines)
    if any("more slowly" in line for line in lines):
        return []
    return [json.loads(line) for line in lines if line.startswith("{")]


def weight_bytes(config: dict[str, int]) -> int:
    """What a decoding step must read besides the cache: every matrix but the embedding."""
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    layer = 2 * heads * config["head_dim"] + 3 * config["intermediate_size"]
    return BFLOAT16_BYTES * config["hidden_size"] * (config["num_hidden_layers"] * layer + config["vocab_size"])


def quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def cell(figure: float | None, form: str) -> str:
    return "-" if figure is None else f"{figure:{form}}"


class Runs:
    """Runs on random weights of the shape, with `changes` to its config. Together they keep to options.seconds."""

    def __init__(self, options: argparse.Namespace, **changes: int) -> None:
        self.device: str = options.device
        self.is_rehearsal = self.device == "cpu"
        self.config: dict[str, Any] = json.loads((HERE / "shapes/qwen3-8b/config.json").read_text())
        self.config |= (SMALL_SHAPE if self.is_rehearsal else {}) | changes
        self._deadline: float = time.monotonic() + options.seconds
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        self.bench: list[object] = [options.program, "bench", "--model", self.folder, "--random-weights"]
        self.bench += ["--device", self.device, "--json"]

    def tokens(self, on_gpu: int) -> int:
        return on_gpu // REHEARSAL_DIVISOR if self.is_rehearsal else on_gpu

    def batch(self, on_gpu: int) -> int:
        return min(on_gpu, 4) if self.is_rehearsal else on_gpu

    def at_most(self, seconds: float) -> float:
        return max(0, min(seconds, self._deadline - time.monotonic()))

    def figures(self, command: list[object], seconds: float) -> list[Figures]:
        return json_lines(command, self.at_most(seconds))

    def bandwidth(self) -> float | None:
        """Of a copy, in bytes a second."""
        copies = self.figures([sys.executable, HERE / "peers/copy_speed.py", self.device], BANDWIDTH_SECONDS)
        return copies[0]["bytes_s"] if copies else None
