"""The contract checker."""

import torch

from ._compiler import Compiler, PressLike
from ._optional import survey
from ._pipeline import Pipeline


def check_contract(press: PressLike, model: Pipeline | torch.nn.Module | None = None) -> list[str]:
    """Runs `press` on synthetic activations, and returns a line for each rule that it breaks.

    The budget must be met, a ratio of 0 must change nothing, short inputs must work, runs must repeat, protected
    tokens must stay, and a scorer must write into nothing that it is shown. A press with assets needs the `model`
    that they fit, and a scorer that reads its module's weights needs a transformers model.
    """
    if model is None or isinstance(model, Pipeline):
        compiler, info = Compiler(), model._native.model() if model else None
    else:
        layout = survey(model)
        compiler, info = Compiler(layout), layout.info
    return compiler.registry.check_contract(compiler.spec_of(press), info)
