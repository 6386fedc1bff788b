"""A digest of all that a Python scorer can read, so that a sweep never reuses the results of another."""

import builtins
import copyreg
import ctypes
import dis
import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch

# Their code counts by its name and version. All other code is followed to what it uses.
LIBRARIES = {"torch", "numpy", "libkvpress", *sys.stdlib_module_names}
# Through these, code reads what is none of its objects: files, the environment, the clock, or names that it computes.
OUTSIDE_MODULES = {
    *("os", "posix", "sys", "io", "_io", "time", "datetime", "subprocess", "socket", "urllib", "http", "importlib"),
    *("inspect", "ctypes", "glob", "mmap", "sqlite3", "shelve", "dbm", "gzip", "zipfile", "tarfile", "configparser"),
}
OUTSIDE_NAMES = {
    *("open", "input", "eval", "exec", "globals", "__import__", "read_text", "read_bytes", "exists", "ops", "hub"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap"),
}
CONSTRUCTORS = ("__init__", "__post_init__")
ATOMS = (type(None), type(...), bool, int, float, complex, str, torch.dtype, torch.device)


class Undigestible(Exception):
    """Says what the scorer can read that has no digest."""


def package_of(module: str | None) -> str:
    return (module or "builtins").partition(".")[0]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def outer_values(function: FunctionType) -> Iterator[object]:
    """The globals that it names and the modules that it imports."""
    for code in nested_code(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            if (is_global or step.opname in ("LOAD_ATTR", "LOAD_METHOD")) and step.argval in OUTSIDE_NAMES:
                is_harmless = step.argval in function.__globals__ if is_global else step.argval in ("eval", "input")
                if not is_harmless:
                    raise Undigestible(f"{function.__qualname__} uses {step.argval}")
            if is_global:
                yield function.__globals__.get(step.argval, getattr(builtins, step.argval, None))
            elif step.opname == "IMPORT_NAME":
                level, names = (earlier.argval for earlier in steps[place - 2 : place])
                yield __import__(step.argval, function.__globals__, None, names, level)


class Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        # By id, with the order in which they were met. They are held so that no id is used twice.
        self._seen: dict[tuple[int, bool], tuple[int, object]] = {}

    def add(self, value: Any) -> None:
        if type(value) in ATOMS:
            self._note(repr(value))
        elif type(value) is bytes:
            self._note(f"{len(value)} bytes")
            self.hash.update(value)
        elif type(value) is tuple:
            self._add_all("tuple", *value)
        elif type(value) in (set, frozenset):
            self._add_all("set", *sorted(map(digest_of, value)))
        elif self._is_new(value):
            self._add_object(value)

    def _note(self, text: str) -> None:
        self.hash.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _add_all(self, kind: str, *parts: object) -> None:
        self._note(f"{kind} of {len(parts)}")
        for part in parts:
            self.add(part)

    def _is_new(self, value: object, only_methods: bool = False) -> bool:
        key = id(value), only_methods
        if key in self._seen:
            self._note(f"again {self._seen[key][0]}")
            return False
        self._seen[key] = len(self._seen), value
        return True

    def _add_object(self, value: Any) -> None:
        if type(value) is list:
            self._add_all("list", *value)
        elif type(value) in (dict, MappingProxyType):
            self._add_all("dict", *value.items())
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            self._add_module(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, CodeType):
            self._add_all("code", value.co_code, value.co_names, value.co_consts, value.co_exceptiontable)
        elif isinstance(value, MethodType):
            self._add_all("method", value.__func__, value.__self__)
        elif isinstance(value, BuiltinFunctionType):
            self._add_library_name(value.__module__, value.__qualname__)
            self.add(None if isinstance(value.__self__, ModuleType) else value.__self__)
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, os.PathLike):
            self._add_all("path", os.fspath(value))
        elif not isinstance(value, logging.Logger):
            self._add_instance(value)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            raise Undigestible("it holds a tensor that is sparse, quantized or without data")
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        self._add_all("tensor", dense.dtype, tuple(dense.shape), vars(tensor))
        self.hash.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))

    def _add_library_name(self, module: str | None, name: str) -> None:
        package = package_of(module)
        if package in OUTSIDE_MODULES or package not in LIBRARIES or name in OUTSIDE_NAMES:
            raise Undigestible(f"it uses {name}")
        self._add_all("library", module, name, str(getattr(sys.modules.get(package), "__version__", "")))

    def _add_module(self, module: ModuleType) -> None:
        if package_of(module.__name__) in LIBRARIES:
            self._add_library_name(module.__name__, module.__name__)
        else:
            self._add_all("module", *(item for item in vars(module).items() if not item[0].startswith("__")))

    def _add_function(self, function: FunctionType) -> None:
        # Not its __module__, which a library's decorator copies from the function that it wraps
        module = function.__globals__.get("__name__", "__main__")
        if package_of(module) in LIBRARIES:
            self._add_library_name(module, function.__code__.co_qualname)
        else:
            self._add_all("function", function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
            self._add_all("globals", *outer_values(function))
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        self._add_all("closure", *(cell.cell_contents for name, cell in cells if name != "__class__"))

    def _add_class(self, kind: type, only_methods: bool = False) -> None:
        """An instance's constructors have done their work, so for its class `only_methods` leaves them out."""
        for owner in kind.__mro__:
            # A class that exec() made without a module claims to be one of the builtins.
            is_library = package_of(owner.__module__) in LIBRARIES
            if is_library and (owner.__module__ != "builtins" or "__module__" not in vars(owner)):
                self._add_library_name(owner.__module__, owner.__qualname__)
                continue
            for name, member in vars(owner).items():
                if name.startswith("__") and name.endswith("__") and not isinstance(member, FunctionType):
                    continue
                is_slot = name in getattr(owner, "__slots__", ())
                if not (is_slot or name in ("__repr__", "_abc_impl", *(CONSTRUCTORS if only_methods else ()))):
                    self._add_all("member", name, member)

    def _add_instance(self, value: Any) -> None:
        """By what pickle would store, and by its attributes, of which pickle may be told to leave some out."""
        kind = type(value)
        if self._is_new(kind, only_methods=True):
            self._add_class(kind, only_methods=True)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # noqa: BLE001
            raise Undigestible(f"it holds a {kind.__name__}") from None
        if isinstance(recipe, str):
            self._note(recipe)
        else:
            _, arguments, *rest = recipe
            state = (list(part) if isinstance(part, Iterator) else part for part in rest)
            self._add_all("state", *(part for part in arguments if part is not kind), *state)
        self.add(getattr(value, "__dict__", None))


def digest_of(value: object) -> str:
    """Of its attributes and its class's, and in turn of what their code names. It is the same in every process."""
    digest = Digest()
    try:
        digest.add(value)
    except (RecursionError, ImportError, ValueError) as error:  # ValueError: a closure's variable has no value yet
        raise Undigestible(str(error)) from None
    return digest.hash.hexdigest()[:16]
