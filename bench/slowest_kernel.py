"""Find which of our kernels takes the most time under `auto` and `kvzip`, and profile it with Nsight Compute.

It prints a row for each kernel. The profile of the slowest one's longest launch goes to the log. A rehearsal runs the
workload alone, as the profiler needs a GPU.
"""

import csv
import sys
from collections import defaultdict

from gpu_runs import Runs, argument_parser, output_of

RUN_SECONDS = 90
NCU: list[object] = [
    "ncu",
    "--kernel-name-base",
    "mangled",
    "--kernel-name",
    "regex:kvpress",
    "--clock-control",
    "none",
]
TIMES = ["--metrics", "gpu__time_duration.sum", "--cache-control", "none", "--csv", "--print-units", "base"]


def launches_by_kernel(report: list[str]) -> dict[str, list[tuple[float, int]]]:
    """From ncu's CSV, which lies among the program's output: each launch's nanoseconds and its index."""
    launches = defaultdict(list)
    for row in csv.DictReader(line for line in report if line.startswith('"')):
        launches[row["Kernel Name"]].append((float(row["Metric Value"].replace(",", "")), int(row["ID"])))
    return launches


def main() -> int:
    runs = Runs(argument_parser(__doc__).parse_args(), num_hidden_layers=2)
    workload = [*runs.bench, "--press", "auto(shrink=8)", "kvzip(compression_ratio=0.75)", "--repeats", 1]
    workload += ["--context-tokens", runs.tokens(8192), "--question-tokens", 15, 512, "--new-tokens", 32]
    if runs.is_rehearsal:
        return int(len(runs.figures(workload, RUN_SECONDS)) != 4)

    report = output_of([*NCU, *TIMES, *workload], runs.at_most(RUN_SECONDS))
    launches = launches_by_kernel(report)
    if not launches:
        sys.stderr.writelines(report)
        return 1
    totals = {kernel: sum(time for time, _ in own) for kernel, own in launches.items()}
    ranked = sorted(totals, key=totals.__getitem__, reverse=True)
    print("kernel\tlaunches\tms in all\tlongest, ms")
    for kernel in ranked:
        print(
            f"{kernel[:80]}\t{len(launches[kernel])}\t{totals[kernel] / 1e6:.2f}\t{max(launches[kernel])[0] / 1e6:.3f}"
        )
    longest = ["--launch-skip", max(launches[ranked[0]])[1], "--launch-count", 1, "--kill", "yes"]
    profile = output_of([*NCU, "--set", "full", *longest, *workload], runs.at_most(RUN_SECONDS))
    sys.stderr.writelines(profile)
    return int(not any("Section:" in line for line in profile))


if __name__ == "__main__":
    sys.exit(main())
