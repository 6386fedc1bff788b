"""The library's exceptions, and its warning."""

import sys
import warnings
from types import FrameType


class Error(RuntimeError):
    """The base of every error that the library raises."""

    __module__ = "libkvpress"


class InputError(Error, ValueError):
    """The caller's arguments or files are at fault."""

    __module__ = "libkvpress"


class OverCacheLimit(InputError):
    """A cache would have passed its limit in bytes."""

    __module__ = "libkvpress"


class PressWarning(UserWarning):
    """A result may be other than you expect, as when a press has evicted nothing."""

    __module__ = "libkvpress"


def warn(message: str) -> None:
    """Points at the user's own line, however deep in a model this is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("libkvpress", "torch", "transformers"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PressWarning, stacklevel=level)
