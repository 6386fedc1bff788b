"""KV cache compression that frees memory.

`Pipeline` answers with kvpress's own decoder, and `Cache` works inside a transformers model. Both take any press:
a class such as `SnapKVPress`, a spec such as "adakv(snapkv)", or a subclass of `ScorerPress`.
"""

from typing import TYPE_CHECKING

import torch

from . import _torch_version

_torch_version.check(torch.__version__)
try:
    from ._core import VERSION, Extent, LayerView, Needs, Pins
except ImportError as error:  # Such as a build for CUDA on a torch without it
    raise _torch_version.mismatch(torch.__version__) from error

from . import _optional, presses
from ._compressed import CacheStats, Choice
from ._contract import check_contract
from ._conversation import Conversation
from ._errors import Error, InputError, OverCacheLimit, PressWarning
from ._options import AnswerOptions, CompressOptions, SweepOptions
from ._pipeline import Answer, Context, Pipeline
from ._press import BasePress, ScorerPress
from ._press_classes import make_press
from ._sweep import sweep
from ._texts import Document
from .presses import *  # noqa: F403

__version__ = VERSION
__all__ = [
    "Answer",
    "AnswerOptions",
    "BasePress",
    "CacheStats",
    "Choice",
    "CompressOptions",
    "Context",
    "Conversation",
    "Document",
    "Error",
    "Extent",
    "InputError",
    "LayerView",
    "Needs",
    "OverCacheLimit",
    "Pins",
    "Pipeline",
    "PressWarning",
    "ScorerPress",
    "SweepOptions",
    "check_contract",
    "make_press",
    "sweep",
]
__all__ += presses.__all__

# At once, because scripts count on the import to register "kv-press-text-generation".
if TYPE_CHECKING or _optional.HAS_TRANSFORMERS:
    from ._transformers.cache import Cache
    from ._transformers.pipeline import KVPressTextGenerationPipeline

    __all__ += ["Cache", "KVPressTextGenerationPipeline"]
else:

    def __getattr__(name: str) -> object:
        if name in ("Cache", "KVPressTextGenerationPipeline"):
            raise ImportError(f"libkvpress.{name} needs transformers 5.2 or later")
        raise AttributeError(f"module 'libkvpress' has no attribute {name!r}")
