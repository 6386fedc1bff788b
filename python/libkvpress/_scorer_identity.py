"""What tells one Python scorer from another, in stored scores, saved caches and the results of sweeps."""

import hashlib
import inspect
import numbers
import os
import re
from collections.abc import Collection, Sequence
from types import CodeType
from typing import Any


def own_classes(press: object) -> list[type]:
    return [base for base in type(press).__mro__ if base is not object and not base.__module__.startswith("libkvpress")]


def declares(press: object, member: str) -> bool:
    return any(member in vars(owner) or member in inspect.get_annotations(owner) for owner in own_classes(press))


def overrides(press: object, method: str) -> bool:
    return method in vars(press) or declares(press, method)


def name_of(scorer: object) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(scorer).__name__.removesuffix("Press"))
    return re.sub(r"\W", "_", words.lower(), flags=re.ASCII).strip("_") or "scorer"


def is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, numbers.Real | str | os.PathLike)


def attributes(scorer: object) -> dict[str, Any]:
    names = (name for owner in [scorer, *own_classes(scorer)] for name in vars(owner))
    return {name: inspect.getattr_static(scorer, name) for name in sorted(names) if not name.startswith("__")}


def substance(member: Any) -> object:
    """Of a method or a plain value, what is the same in every run."""
    if isinstance(member, property):
        return substance(member.fget)
    member = inspect.unwrap(member)
    if inspect.isfunction(member):
        return [substance(part) for part in (member.__code__, member.__defaults__, member.__kwdefaults__)]
    if isinstance(member, CodeType):
        return [member.co_code, member.co_names, *map(substance, member.co_consts)]
    if isinstance(member, frozenset):
        return sorted(map(repr, member))
    return member if is_plain(member) else None


def identity(family: Sequence[object], leave_out: Collection[str]) -> dict[str, str]:
    """`parameters` lists the public numbers and strings. `code` is a digest of all other plain values and the methods."""
    listed, digested = [], []
    for scorer in family:
        for name, value in attributes(scorer).items():
            if name in leave_out:
                continue
            if is_plain(value) and not name.startswith("_") and len(str(value)) <= 100:
                listed.append(f"{name}={value}")
            elif (own := substance(value)) is not None:
                digested.append((name, own))
        for owner in own_classes(scorer):  # Also the methods that only super() reaches
            digested += [(name, substance(member)) for name, member in vars(owner).items() if is_method(name, member)]
    return {"parameters": " ".join(listed), "code": hashlib.sha256(repr(digested).encode()).hexdigest()[:8]}


def is_method(name: str, member: object) -> bool:
    return not name.startswith("__") and (callable(member) or isinstance(member, property | classmethod))
