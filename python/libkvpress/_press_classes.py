"""Makes a dataclass of each press in the library's registry, and objects of these from specs."""

import dataclasses
import functools
from typing import Any

from . import _core
from ._press import BasePress, BuiltinPress, BuiltinScorer
from .utils import window_attention

Tree = dict[str, Any]  # A press's name and its options, as the library describes them

# Where NVIDIA's classes take their first arguments in another order than that of `positional_order`.
NVIDIA_ORDER = {
    "cam": ["base_press", "compression_interval", "target_size"],
    "decoding": ["base_press", "compression_interval", "target_size"],
    "kvcompose": ["structured", "compression_ratio"],
    "lukv": ["press", "compression_ratio"],
}


def holds_presses(option: Tree) -> bool:
    return option["type"] in ("PressLike", "list[BasePress]")


def value_of(option: Tree) -> Any:
    if option["type"] == "list[BasePress]":
        return [press_of(tree) for tree in option["value"]]
    if option["type"] == "list[float]":
        return list(option["value"])
    return press_of(option["value"]) if option["type"] == "PressLike" else option["value"]


def press_of(tree: Tree | None) -> BasePress | None:
    if tree is None:
        return None
    return CLASSES[tree["name"]](**{option["name"]: value_of(option) for option in tree["options"]})


def positional_order(press: str, options: list[Tree]) -> list[str]:
    """A wrapper has its press first, and takes a ratio only by name."""
    by_name_only = ["budget", "compression_ratio"] if any(map(holds_presses, options)) else ["budget"]
    names = NVIDIA_ORDER.get(press, []) + [option["name"] for option in options if option["name"] not in by_name_only]
    return list(dict.fromkeys(names))


def make_class(class_name: str, summary: str, is_scorer: bool, defaults: Tree) -> type[BuiltinPress]:
    options = {option["name"]: option for option in defaults["options"]}
    positional = positional_order(defaults["name"], defaults["options"])
    fields = []
    for name in dict.fromkeys([*positional, *options]):
        option = options[name]
        is_mutable = isinstance(option["value"], dict | list)
        default = (
            {"default_factory": functools.partial(value_of, option)} if is_mutable else {"default": option["value"]}
        )
        fields.append((name, option["type"], dataclasses.field(**default, kw_only=name not in positional)))
    parameters = "\n".join(f"{name}: {options[name]['help']}" for name, _, _ in fields)
    members = {
        "__doc__": f"The press `{defaults['name']}`: {summary}.\n\n{parameters}",
        "_name": defaults["name"],
        "_defaults": {name: option["value"] for name, option in options.items()},
        "_inner": tuple(name for name, option in options.items() if holds_presses(option)),
    }
    if defaults["name"] in ("snapkv", "pyramidkv"):
        members["compute_window_attention"] = staticmethod(window_attention)
    base = BuiltinScorer if is_scorer else BuiltinPress
    press: type[BuiltinPress] = dataclasses.make_dataclass(class_name, fields, bases=(base,), namespace=members)
    press.__module__ = "libkvpress.presses"
    return press


CLASSES = {press["defaults"]["name"]: make_class(**press) for press in _core.describe_builtin_presses()}


def make_press(spec: str, compression_ratio: float | None = None, budget: int | None = None) -> BasePress | None:
    """The press that a spec such as "adakv(snapkv(window_size=32))" names, or None for "none".

    A ratio, or a budget of entries per head, takes the place of any in the spec.
    """
    return press_of(_core.Registry().make(spec, compression_ratio, budget).tree())
