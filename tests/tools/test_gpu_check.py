"""gpu-check and its benchmark, around a stand-in for the program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "bench"))
import end_to_end  # noqa: E402
import targets  # noqa: E402

FAILS_UNDER_A_PRESS_IN_BATCHES = """#!/bin/sh
case "$*" in
  doctor* | *"--batch-size 4"*adakv*) exit 1 ;;
esac
echo '{"prefill_tok_s": 1234.0, "compress_s": 0.5, "decode_step_s": 0.01}'
"""
SANITIZER = """#!/bin/sh
[ "$2" = memcheck ] || echo 'device  kernel  against its twin'
[ "$2" != racecheck ]
"""


def gpu_check(build, programs, device, *steps):
    """The exit status, and the table's cells by row. `programs` are shell scripts by name."""
    (build / "bin").mkdir()
    for name, script in programs.items():
        (build / "bin" / name).write_text(script)
        (build / "bin" / name).chmod(0o755)
    settings = {"KVPRESS_BUILD_DIR": str(build), "KVPRESS_TEST_DEVICE": device, "PYTHON": sys.executable}
    settings["PATH"] = f"{build}/bin:{os.environ['PATH']}"
    done = subprocess.run(
        [ROOT / "scripts/gpu-check", *steps], env=os.environ | settings, capture_output=True, text=True
    )
    rows = [[cell.strip() for cell in line.split("  ") if cell] for line in done.stdout.split("\n\n")[-1].splitlines()]
    return done.returncode, {row[0].split(" (")[0]: row[1:] for row in rows if row}


def test_a_sanitizer_passes_only_if_it_finds_nothing_and_the_program_ends(tmp_path):
    status, table = gpu_check(tmp_path, {"compute-sanitizer": SANITIZER}, "cuda", "sanitize")
    assert (status, table["memcheck"], table["racecheck"], table["synccheck"]) == (1, ["FAILED"], ["FAILED"], ["ok"])


def test_a_failure_costs_only_its_own_row(tmp_path):
    status, table = gpu_check(tmp_path, {"kvpress": FAILS_UNDER_A_PRESS_IN_BATCHES}, "cpu", "test", "bench")
    assert status == 1
    assert table["kernels against twins"] == ["FAILED"]
    assert table["4 x 128, adakv(snapkv)"] == ["FAILED"]
    assert table["copy bandwidth"][0].endswith("GB/s")
    result, prefill, _, press, decode, *_ = table["4 x 256, none"]
    assert (result, prefill, press, decode) == ("ok", "1,234", "0.125", "400")
    assert table["target: decode in a batch, x no press, at least 1.80"] == ["not measured"]
    assert table["target: decode alone, of floor, at least 75%"][0].endswith("MISSED")


def test_kernel_targets_are_judged_in_their_own_direction(tmp_path):
    speeds = {"attention_alone": 0.85, "attention_in_batch": 0.5, "select": 0.8, "select_shared": 0.5}
    cases = [{"name": f"cuda:0/target/{name}/8/manual_time", "vs_copy": speed} for name, speed in speeds.items()]
    report = tmp_path / "kernels.json"
    report.write_text(end_to_end.json.dumps({"benchmarks": [*cases, {"name": "cuda:0/received_attention/8"}]}))
    verdicts = [row.split("\t")[1] for row in targets.kernel_rows(report)]
    assert verdicts == ["85%, met", "50%, MISSED", "1.25, met", "2.00, MISSED"]
    report.write_text(report.read_text()[:40])
    assert all(row.endswith("not measured") for row in targets.kernel_rows(report))


def test_a_late_run_keeps_what_it_printed():
    assert end_to_end.json_lines(["sh", "-c", """echo '{"a": 1}'; printf '{"b"'; exec sleep 60"""], 2) == [{"a": 1}]


def test_the_floor_counts_the_published_parameters():
    config = end_to_end.json.loads((ROOT / "bench/shapes/qwen3-8b/config.json").read_text())

    def step_bytes(batch, ratio):
        return end_to_end.step_bytes(config, end_to_end.Workload(4096, batch), ratio)

    # Qwen3-8B has 6.95 billion parameters besides its embedding and its head, and caches 144 KiB a token.
    assert step_bytes(0, 0) == pytest.approx(2 * (6.95e9 + 151936 * 4096), rel=1e-3)
    assert step_bytes(2, 0) - step_bytes(2, 0.75) == 2 * 3072 * 144 * 1024
