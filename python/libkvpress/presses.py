"""A class for each built-in press, with the name and the parameters that NVIDIA's kvpress gives it."""

from ._press_classes import CLASSES as _CLASSES

globals().update({press.__name__: press for press in _CLASSES.values()})
__all__ = [press.__name__ for press in _CLASSES.values()]
