#!python
"""The `kvpress` command: runs the package's program on the LibTorch of this Python's torch, without importing either."""

import importlib.metadata
import importlib.util
import os
import runpy
import signal
import sys
import sysconfig
from pathlib import Path


def folder_of(package: str) -> Path:
    found = importlib.util.find_spec(package)
    if found is None or found.origin is None:
        raise ImportError(f"{package} is not installed for {sys.executable}")
    return Path(found.origin).parent


def main() -> None:
    try:
        package, torch = folder_of("libkvpress"), folder_of("torch")
        runpy.run_path(str(package / "_torch_version.py"))["check"](importlib.metadata.version("torch"))
    except ImportError as error:
        sys.exit(f"kvpress: error: {error}")
    libraries = [str((torch / "lib/libtorch.so").resolve().parent), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])  # For `hf`
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execv(package / "bin/kvpress", ["kvpress", *sys.argv[1:]])


if __name__ == "__main__":
    main()
