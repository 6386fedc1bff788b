"""Run clang-tidy on every C++ source, with LibTorch precompiled and the results cached by content.

usage: tidy.py BUILD_DIR CACHE_DIR [FILE...]
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parents[1]
CLANG = ["clang-22", "--driver-mode=g++"]
HEAVY_HEADERS = "#include <ATen/ATen.h>\n#include <fmt/ranges.h>\n#include <nlohmann/json.hpp>\n"
HEADER_FOLDERS = ("include", "src/kv", "src/runtime", "src/lab", "src", "cuda")
TEST_FOLDERS = ("tests", "tests/kv", "tests/runtime", "tests/lab", "tests/gpu")
LIGHT_FOLDERS = ("src/runtime/text/", "src/kv/ops/cpu/kernels/")


def output_of(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout


def common_flags(build: Path) -> list[str]:
    """One set of flags for all files, so that one precompiled header serves them."""
    folders = [ROOT / name for name in HEADER_FOLDERS + TEST_FOLDERS] + [build / "include", build / "src/cli"]
    flags = ["-std=c++20", "-fopenmp", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-DHWY_COMPILE_ONLY_STATIC"]
    flags += [f'-DKVPRESS_{name}=""' for name in ("SOURCE_DIR", "BINARY_DIR", "CUDA_DIR", "HF_PROGRAM")]
    system: dict[str, None] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        system |= {folder: None for flag, folder in zip(words, words[1:]) if flag == "-isystem"}
    # For the bindings: this Python's headers, and those of the pybind11 that is installed for it.
    system |= {sysconfig.get_path("include"): None, pybind11.get_include(): None}
    return flags + [f"-I{folder}" for folder in folders] + [f"-isystem{folder}" for folder in system]


def content_key(source: str, flags: list[str], salt: str) -> str:
    rule = output_of([*CLANG, *flags, "-x", "c++", "-MM", source])
    inputs = sorted({(ROOT / name).resolve() for name in shlex.split(rule.replace("\\\n", " "))[1:]})
    return hashlib.sha256(b"\0".join([salt.encode(), source.encode(), *map(Path.read_bytes, inputs)])).hexdigest()


def main() -> int:
    build, cache = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    cache.mkdir(parents=True, exist_ok=True)
    sources = sys.argv[3:] or output_of(["git", "ls-files", "-co", "--exclude-standard", "*.cpp", "*.cu"]).splitlines()
    if "stream.cpp.o" not in (build / "compile_commands.json").read_text():  # Built without the CUDA headers.
        sources = [source for source in sources if source != "src/kv/ops/cuda/stream.cpp"]
    flags = common_flags(build)
    settings = [(ROOT / name).read_text() for name in (".clang-tidy", "environment.yml", "tools/tidy.py")]
    salt = output_of(["clang-tidy", "--version"]) + "".join(settings)
    header, precompiled = build / "tidy.hpp", build / "tidy.pch"
    header.write_text("#pragma GCC system_header\n" + HEAVY_HEADERS)
    output_of(
        [*CLANG, *flags, "-w", "-fpch-instantiate-templates", "-x", "c++-header", str(header), "-o", str(precompiled)]
    )

    def passes(source: str) -> bool:
        stamp = cache / content_key(source, flags, salt)
        if stamp.exists():
            return True
        own = [] if source.startswith(LIGHT_FOLDERS) else ["-include-pch", str(precompiled)]
        command = ["clang-tidy", "--quiet", source, "--", "-x", "c++", *flags, *own]
        done = subprocess.run(command, check=False, capture_output=True, text=True, cwd=ROOT)
        if done.returncode == 0:
            stamp.touch()
        else:
            print(done.stdout or done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
