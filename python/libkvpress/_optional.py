"""What the rest of the package takes from `_transformers`, which can be imported only if transformers is installed."""

import importlib.util
from typing import TYPE_CHECKING, NoReturn

HAS_TRANSFORMERS = False
if importlib.util.find_spec("transformers"):
    import transformers

    HAS_TRANSFORMERS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 2)


def lacks_transformers(*arguments: object) -> NoReturn:
    raise ImportError("libkvpress.Cache needs transformers 5.2 or later, as does any use of a transformers model")


if TYPE_CHECKING or HAS_TRANSFORMERS:
    from ._transformers.cache import pressing
    from ._transformers.survey import survey
else:
    pressing = survey = lacks_transformers
