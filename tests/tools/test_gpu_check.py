"""gpu-check and its benchmarks, around a bundle of stand-ins for the programs."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "bench"))
import end_to_end  # noqa: E402
import gpu_runs  # noqa: E402
import targets  # noqa: E402

FAILS_UNDER_A_PRESS_IN_BATCHES = """#!/bin/sh
case "$*" in
  doctor* | serve* | *"--batch-size 4"*adakv*) exit 1 ;;
esac
echo '{"prefill_tok_s": 1234.0, "compress_s": 0.5, "decode_step_s": 0.01}'
"""
# A rehearsal's 1,024 tokens take 2 s.
FAILS_UNDER_KVZIP = """#!/bin/sh
case "$*" in
  *kvzip*) exit 1 ;;
  *repeat_pass*) press=5 question=0 ;;
  *auto*) press=9 question=0.03 ;;
  *) press=0 question=0.02 ;;
esac
echo '{"prefill_tok_s": 512, "compress_s": '$press', "decode_step_s": 0.01, "cache_bytes": 9, "question_tokens": 512, "question_s": '$question'}'
"""
SANITIZER = """#!/bin/sh
[ "$2" = memcheck ] || echo 'device  kernel  against its twin'
[ "$2" != racecheck ]
"""
PROFILER = """#!/bin/sh
case "$*" in
  *--csv*) cat <<END ;;
==PROF== Connected to process 1
{"prefill_tok_s": 1.0}
"ID","Process ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","1","rare(int, float)","gpu__time_duration.sum","ns","3,000,000"
"1","1","frequent(int, float)","gpu__time_duration.sum","ns","1,500,000"
"2","1","frequent(int, float)","gpu__time_duration.sum","ns","2,000,000"
END
  *"--launch-skip 2 "*) echo '    Section: GPU Speed Of Light Throughput' ;;
esac
"""
PASSES = "#!/bin/sh\n"


class Machine:
    """A checkout without a build, whose bundle holds `programs`: shell scripts by their path."""

    def __init__(self, folder, programs):
        self.root, self.logs, self.packed = folder / "checkout", folder / "logs", folder / "packed"
        for name in ("scripts", "bench", "tools", "examples/data"):
            shutil.copytree(ROOT / name, self.root / name)
        for name in (".deps", "cmake", "cuda", "include", "presses", "src", "tests"):
            (self.root / name).mkdir()
        (self.root / "CMakeLists.txt").touch()
        for name, script in {"origin": "unknown", "lib/libnone.so": "", **programs}.items():
            (self.packed / name).parent.mkdir(parents=True, exist_ok=True)
            (self.packed / name).write_text(script)
            (self.packed / name).chmod(0o755)
        self.pack()
        self.run("cuda", "sanitize")
        (self.packed / "origin").write_text(re.search("but here are (.*);", self.log("sanitize"))[1])
        self.pack()

    def pack(self):
        for name in ("programs", "dependencies", "cut-model"):
            with tarfile.open(self.root / f".deps/{name}.tar.xz", "w:xz") as archive:
                archive.add(self.packed, ".")

    def log(self, step):
        return (self.logs / f"{step}.log").read_text()

    def run(self, device, step):
        """On a machine that has been wiped. Returns the exit status, and the tables' cells by row."""
        shutil.rmtree(self.root / "build-gpu", ignore_errors=True)
        settings = {"KVPRESS_TEST_DEVICE": device, "PYTHON": sys.executable, "KVPRESS_BUILD_DIR": ""}
        settings["PATH"] = f"{self.packed}/tools:{os.environ['PATH']}"
        command = [self.root / "scripts/gpu-check", "--logs", self.logs, step]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        tables = done.stdout.removeprefix(self.log(step))
        rows = [[cell.strip() for cell in line.split("  ") if cell] for line in tables.splitlines()]
        return done.returncode, {row[0].split(" (")[0]: row[1:] for row in rows if row}


def test_the_steps_fit_ten_minutes_each_and_half_an_hour_together():
    limits = dict(re.findall(r"\[([a-z-]+)\]=(\d+)", (ROOT / "scripts/gpu-check").read_text()))
    assert all(int(seconds) <= 580 for step, seconds in limits.items() if step != "prepare")
    assert sum(int(limits[step]) for step in ("test", "bench-auto", "bench", "sanitize")) <= 25 * 60


def test_a_sanitizer_passes_only_if_it_finds_nothing_and_the_program_ends(tmp_path):
    machine = Machine(tmp_path, {"tools/compute-sanitizer": SANITIZER, "tools/ncu": PROFILER})
    status, table = machine.run("cuda", "sanitize")
    assert (status, table["memcheck"], table["racecheck"], table["synccheck"]) == (1, ["FAILED"], ["FAILED"], ["ok"])
    assert table["frequent(int, float)"] == ["2", "3.50", "2.000"]
    assert table["profile of the slowest kernel"] == ["ok"] and "Speed Of Light" in machine.log("sanitize")


def test_programs_of_other_sources_are_reported(tmp_path):
    machine = Machine(tmp_path, {"tools/compute-sanitizer": "#!/bin/sh\necho against its twin", "tools/ncu": PROFILER})
    assert machine.run("cuda", "sanitize")[0] == 0
    (machine.root / "cuda/new.cu").touch()
    status, table = machine.run("cuda", "sanitize")
    assert (status, table["current programs"], table["memcheck"]) == (1, ["FAILED"], ["ok"])


def test_a_failure_costs_only_its_own_row(tmp_path):
    machine = Machine(
        tmp_path, {"bin/kvpress": FAILS_UNDER_A_PRESS_IN_BATCHES, "tests/gpu_tests": PASSES, "tests/ops_tests": PASSES}
    )
    status, table = machine.run("cpu", "test")
    assert (status, table["kernels against twins"], table["the server"]) == (1, ["FAILED"], ["FAILED"])
    assert (table["bfloat16 graphs"], table["tests of ops"], table["tests of press"]) == (["ok"], ["ok"], ["FAILED"])

    status, table = machine.run("cpu", "bench")
    assert (status, table["4 x 128, adakv(snapkv)"]) == (1, ["FAILED"])
    assert table["copy bandwidth"][0].endswith("GB/s")
    result, prefill, _, press, decode, *_ = table["4 x 256, none"]
    assert (result, prefill, press, decode) == ("ok", "1,234", "0.125", "400")
    assert table["target: decode in a batch, x no press, at least 1.80"] == ["not measured"]
    assert table["target: decode alone, of floor, at least 75%"][0].endswith("MISSED")
    log = machine.log("bench")  # The peer gives its figures here, or says that it is not installed.
    assert re.search('"batch"|No module named .transformers', log).start() > log.rindex('"compress_s"')


def test_auto_is_judged_against_the_run_without_a_press(tmp_path):
    status, table = Machine(tmp_path, {"bin/kvpress": FAILS_UNDER_KVZIP}).run("cpu", "bench-auto")
    assert (status, table["kvzip at 0.75"]) == (1, ["FAILED"])
    assert table["auto(shrink=8)"][:8] == ["ok", "2.00", "9.00", "4.5", "-", "-", "30.0", "10.0"]
    assert table["target: auto's repeat pass, in prefills, at most 3.0"] == ["2.5, met"]
    assert table["target: auto(shrink=8), in prefills, at most 4.0"] == ["4.5, MISSED"]
    assert table["target: 512 tokens on auto's cache, x no press's time, at most 1.00"] == ["1.50, MISSED"]


def test_kernel_targets_are_judged_in_their_own_direction(tmp_path):
    speeds = {"attention_alone": 0.85, "attention_in_batch": 0.5, "select": 0.8, "select_shared": 0.5}
    cases = [{"name": f"cuda:0/target/{name}/8/manual_time", "vs_copy": speed} for name, speed in speeds.items()]
    report = tmp_path / "kernels.json"
    report.write_text(json.dumps({"benchmarks": [*cases, {"name": "cuda:0/received_attention/8"}]}))
    verdicts = [row.split("\t")[1] for row in targets.kernel_rows(report)]
    assert verdicts == ["85%, met", "50%, MISSED", "1.25, met", "2.00, MISSED"]
    report.write_text(report.read_text()[:40])
    assert all(row.endswith("not measured") for row in targets.kernel_rows(report))


def test_a_late_run_keeps_what_it_printed():
    assert gpu_runs.json_lines(["sh", "-c", """echo '{"a": 1}'; printf '{"b"'; exec sleep 60"""], 2) == [{"a": 1}]


def test_a_run_without_graphs_gives_no_figures():
    warning = re.search('"(a CUDA graph of .*)"', (ROOT / "src/runtime/model/replay.cpp").read_text())[1]
    assert gpu_runs.json_lines(["sh", "-c", f"""echo '{warning}' >&2; echo '{{"a": 1}}'"""], 20) == []


def test_the_floor_counts_the_published_parameters():
    config = json.loads((ROOT / "bench/shapes/qwen3-8b/config.json").read_text())

    def step_bytes(batch, ratio):
        return end_to_end.step_bytes(config, end_to_end.Workload(4096, batch), ratio)

    # Qwen3-8B has 6.95 billion parameters besides its embedding and its head, and caches 144 KiB a token.
    assert step_bytes(0, 0) == pytest.approx(2 * (6.95e9 + 151936 * 4096), rel=1e-3)
    assert step_bytes(2, 0) - step_bytes(2, 0.75) == 2 * 3072 * 144 * 1024
