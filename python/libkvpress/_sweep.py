"""What `kvpress eval` does, for presses that may be written in Python."""

import json
from collections.abc import Sequence
from typing import Any, Unpack

import torch

from . import _core
from ._compiler import Compiler, PressLike
from ._errors import InputError
from ._options import Path, SweepOptions, dtype_name, filled
from ._pipeline import Pipeline

LEAST = {"samples": 1, "context_tokens": 1, "max_new_tokens": 1, "batch_size": 1, "distractors": 0, "prefill_chunk": 0}


def sweep(
    pipeline: Pipeline,
    presses: Sequence[PressLike],
    *,
    out: Path,
    compression_ratios: Sequence[float] = (),
    budgets: Sequence[int] = (),
    cache_dtypes: Sequence[str | torch.dtype | None] = (None,),
    **options: Unpack[SweepOptions],
) -> list[dict[str, Any]]:
    """Measures each press at each ratio and budget and in each cache type, against the uncompressed model.

    The samples come from `data` or `tasks`. It returns the rows of results.jsonl, which is written to the folder
    `out` with a report. A sweep that was stopped resumes there.
    """
    lists = {
        "presses": presses,
        "compression_ratios": compression_ratios,
        "budgets": budgets,
        "cache_dtypes": cache_dtypes,
    }
    for name, given in lists.items():
        if isinstance(given, str) or not hasattr(given, "__len__"):
            raise InputError(f"{name} must be a list, but got {given!r:.60}")
    settings = filled(_core.SweepOptions(), SweepOptions, options)
    settings.names_control_tokens = pipeline._names_control_tokens
    for name, least in LEAST.items():
        if (count := getattr(settings, name)) is not None and count < least:
            raise InputError(f"{name} must be at least {least}, but got {count}")
    compiler = Compiler(digests_inputs=True)
    specs = [compiler.spec_of(press) for press in presses]
    grid = _core.Grid(specs, list(compression_ratios), list(budgets), list(map(dtype_name, cache_dtypes)) or ["auto"])
    lines = _core.run_sweep(
        pipeline._native, pipeline._dtype, pipeline._weights, compiler.registry, grid, settings, out
    )
    return [json.loads(line) for line in lines.split("\n") if line]
