"""The check that torch is the one that this package was built against. The `kvpress` command runs this file alone."""

from pathlib import Path

BUILT_AGAINST = Path(__file__).with_name("torch_version.txt").read_text().strip()


def mismatch(installed: str) -> ImportError:
    return ImportError(
        f"this libkvpress was built against torch {BUILT_AGAINST}, but torch {installed} is installed, and its C++ "
        "interface differs; install that torch, or build libkvpress again with `scripts/wheel` or `pip install`"
    )


def check(installed: str) -> None:
    # What follows the plus names the accelerator, which a package's metadata may leave out.
    if installed.partition("+")[0] != BUILT_AGAINST.partition("+")[0]:
        raise mismatch(installed)
