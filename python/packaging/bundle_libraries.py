"""Copy the libraries that the package needs into its lib/, with their licences.

usage: bundle_libraries.py PACKAGE_FOLDER ENVIRONMENT

Each gets a name of its own, as the loader would otherwise hand us whatever version the process has loaded already.
auditwheel does the same to a finished wheel, but `pip install` from source never runs it.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

# A process must have only one of each.
SHARED_WITH_TORCH = ("libstdc++.", "libgcc_s.", "libgomp.", "libc.", "libm.", "libdl.", "libpthread.", "librt.", "ld-")


def patchelf(*arguments: str | Path) -> list[str]:
    return subprocess.run(["patchelf", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def bundle_for(binary: Path, source: Path, target: Path) -> set[Path]:
    """Returns the files of `source` that were copied."""
    copied = set()
    for name in patchelf("--print-needed", binary):
        if name.startswith(SHARED_WITH_TORCH) or not (source / name).exists():
            continue
        own = target / f"kvpress-{name}"
        if not own.exists():
            shutil.copyfile(source / name, own)
            patchelf("--set-soname", own.name, own)
            patchelf("--set-rpath", "$ORIGIN", own)
            copied |= {(source / name).resolve()} | bundle_for(own, source, target)
        patchelf("--replace-needed", name, own.name, binary)
    return copied


def copy_licences(libraries: set[Path], environment: Path, target: Path) -> None:
    for record in environment.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        licences = Path(package.get("extracted_package_dir", ""), "info/licenses")
        if licences.is_dir() and any(environment / file in libraries for file in package["files"]):
            shutil.copytree(licences, target / package["name"])


def main(package: Path, environment: Path) -> None:
    os.environ["PATH"] = f"{environment / 'bin'}:{os.environ['PATH']}"
    copied = set()
    for binary in [*package.glob("_core.*.so"), *package.glob("lib/libkvpress*.so"), package / "bin/kvpress"]:
        copied |= bundle_for(binary, environment / "lib", package / "lib")
    copy_licences(copied, environment, package / "lib/licences")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
