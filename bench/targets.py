"""The targets for an H100 and Qwen3-8B's shape, as rows of scripts/gpu-check's table."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    name: str
    wanted: float
    form: str
    is_ceiling: bool = False

    def row(self, measured: float | None) -> str:
        bound = "at most" if self.is_ceiling else "at least"
        label = f"target: {self.name}, {bound} {self.wanted:{self.form}}"
        if measured is None:
            return f"{label}\tnot measured"
        is_met = measured <= self.wanted if self.is_ceiling else measured >= self.wanted
        return f"{label}\t{measured:{self.form}}, {'met' if is_met else 'MISSED'}"


DECODE_ALONE = Target("decode alone, of floor", 0.75, ".0%")
DECODE_PRESSED = Target("decode in a batch, x no press", 1.8, ".2f")
REPEAT_PASS = Target("auto's repeat pass, in prefills", 3, ".1f", is_ceiling=True)
COMPRESSING = Target("auto(shrink=8), in prefills", 4, ".1f", is_ceiling=True)
FITTED_QUESTION = Target("512 tokens on auto's cache, x no press's time", 1, ".2f", is_ceiling=True)
# By their names in kernel_bench. Its vs_copy is the copy's time over the kernel's.
KERNELS = {
    "attention_alone": Target("attention alone, of copy bandwidth", 0.8, ".0%"),
    "attention_in_batch": Target("attention in a batch, of copy bandwidth", 0.8, ".0%"),
    "select": Target("select and compact, x a copy", 1.3, ".2f", is_ceiling=True),
    "select_shared": Target("the same under adakv, x a copy", 1.3, ".2f", is_ceiling=True),
}


def kernel_rows(report: Path) -> list[str]:
    """From kernel_bench's JSON, which a run that failed or was stopped leaves missing or cut short."""
    try:
        cases = json.loads(report.read_text())["benchmarks"]
    except (OSError, json.JSONDecodeError):
        cases = []
    # Such as "cuda:0/target/select/131072/iterations:20/manual_time"
    vs_copy = {case["name"].split("/")[2]: case["vs_copy"] for case in cases if "/target/" in case["name"]}
    rows = []
    for name, target in KERNELS.items():
        speed = vs_copy.get(name)
        rows.append(target.row(1 / speed if speed and target.is_ceiling else speed))
    return rows
