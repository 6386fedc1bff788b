"""Time `auto` and the other ways to a small cache on Qwen3-8B's shape, and questions and decoding on what they leave.

It prints a row for each case, and then for each target. A run that fails or is late costs only its own row.
"""

import sys
from dataclasses import dataclass, field

import targets
from gpu_runs import Runs, argument_parser, cell, quotient, weight_bytes

QUESTIONS = (15, 16, 512)
ASKED = ["--question-tokens", *QUESTIONS]
RUN_SECONDS = 120
COLUMNS = [
    "",
    "result",
    "prefill s",
    "press s",
    "in prefills",
    *(f"{n} tokens, ms" for n in QUESTIONS),
    "step ms",
    "of floor",
]


@dataclass(frozen=True)
class Case:
    name: str
    flags: list[object]
    repeats: int = 1
    tokens: int = 32768
    batch: int = 1


@dataclass
class Result:
    """Times are in seconds, and None if the run failed."""

    prefill: float | None = None
    press: float | None = None
    step: float | None = None
    cache_bytes: float = 0
    questions: dict[int, float] = field(default_factory=dict)


def measure(runs: Runs, case: Case) -> Result:
    tokens, batch = runs.tokens(case.tokens), runs.batch(case.batch)
    size = ["--context-tokens", tokens, "--batch-size", batch, "--repeats", case.repeats]
    lines = runs.figures([*runs.bench, *size, *case.flags], RUN_SECONDS)
    if not lines:
        return Result()
    first = lines[0]
    questions = {int(line["question_tokens"]): line["question_s"] for line in lines if "question_s" in line}
    return Result(
        tokens / first["prefill_tok_s"],
        first["compress_s"] / batch,
        first["decode_step_s"],
        first["cache_bytes"],
        questions,
    )


def main() -> int:
    options = argument_parser(__doc__).parse_args()
    runs = Runs(options)
    plugin = options.program.parents[1] / "lib/librepeat_pass.so"
    # In the order of their worth, as the last may run out of time.
    cases = [
        Case("no press", ASKED, repeats=3),
        Case("auto's repeat pass", ["--plugin", plugin, "--press", "repeat_pass"], repeats=3),
        Case("auto(shrink=8)", ["--press", "auto(shrink=8)", *ASKED]),
        Case("int4", ["--cache-dtype", "int4", *ASKED]),
        Case("kvzip at 0.75", ["--press", "kvzip", "--compression-ratio", 0.75]),
        Case("k8v4, 32 x 8,192", ["--cache-dtype", "k8v4"], tokens=8192, batch=32),
        Case("auto(shrink=8) in chunks of 512", ["--press", "auto(shrink=8)", "--prefill-chunk", 512, *ASKED]),
        Case("h2o at 0.75", ["--press", "h2o", "--compression-ratio", 0.75]),
    ]
    bandwidth = runs.bandwidth()
    print(*COLUMNS, sep="\t")
    results: list[Result] = []
    for case in cases:
        results.append(result := measure(runs, case))
        prefill = results[0].prefill if case.tokens == cases[0].tokens else result.prefill
        floor = quotient(weight_bytes(runs.config) + result.cache_bytes, bandwidth)
        short_times = [*map(result.questions.get, QUESTIONS), result.step]
        row = [cell(result.prefill, ".2f"), cell(result.press, ".2f"), cell(quotient(result.press, prefill), ".1f")]
        row += [
            *(cell(quotient(seconds, 1e-3), ".1f") for seconds in short_times),
            cell(quotient(floor, result.step), ".0%"),
        ]
        print(case.name, *(["ok", *row] if result.prefill else ["FAILED"]), sep="\t", flush=True)

    plain, repeated, fitted = results[:3]
    print(targets.REPEAT_PASS.row(quotient(repeated.press, plain.prefill)))
    print(targets.COMPRESSING.row(quotient(fitted.press, plain.prefill)))
    print(targets.FITTED_QUESTION.row(quotient(fitted.questions.get(512), plain.questions.get(512))))
    return int(not (bandwidth and all(result.prefill for result in results)))


if __name__ == "__main__":
    sys.exit(main())
