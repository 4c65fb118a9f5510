"""A digest of a class from a script or a notebook, which is the same in the next interpreter.

It covers the code and the settings that the class refers to. Data and weights count only by their
shapes, since a run compares those in other ways.
"""

import argparse
import enum
import functools
import hashlib
import inspect
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

# A longer container is taken for data.
_MOST_ENTRIES = 1000
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, os.PathLike, enum.Enum)
_PARTS_OF_A_MODULE = ("_modules", "_parameters", "_buffers")
# These change when the class is used, or when other lines of its file move.
_BOOKKEEPING = {"_abc_impl", "__slotnames__", "__firstlineno__", "__dict__", "__weakref__"}


def digest_of(kind: type) -> str:
    digest = hashlib.sha256()
    for word in _words(kind, {}):
        digest.update(ascii(word).encode())
    return digest.hexdigest()[:12]


def names_in(code: CodeType) -> set[str]:
    """The global names, attributes and strings that the code and its inner functions mention."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return names


def code_of(member: Any) -> CodeType | None:
    """The code of a class's method or property, beneath any decorators."""
    function = inspect.unwrap(getattr(member, "fget", member))
    return function.__code__ if inspect.isfunction(function) else None


def has_no_file(value: Any) -> bool:
    """Whether another process could not import this class or function."""
    module = getattr(value, "__module__", None)
    is_local = "<" in getattr(value, "__qualname__", "")
    return is_local or module == "__main__" or module not in sys.modules


def _words(value: Any, seen: dict[int, Any]) -> Iterator[object]:
    if isinstance(value, _ATOMS):
        yield value
        return
    yield type(value).__qualname__
    if id(value) in seen:
        return
    # The value is kept, so that no new object takes its id.
    seen[id(value)] = value
    for part in _parts_of(value):
        yield from _words(part, seen)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type | FunctionType) and not has_no_file(value):
        return [value.__module__, value.__qualname__]
    if isinstance(value, type):
        members = [item for item in vars(value).items() if item[0] not in _BOOKKEEPING]
        return [value.__qualname__, *value.__bases__, *members]
    if isinstance(value, FunctionType):
        names = sorted(names_in(value.__code__) & value.__globals__.keys())
        cells = [_contents_of(cell) for cell in value.__closure__ or ()]
        used = [value.__globals__[name] for name in names if not name.startswith("__")]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *used]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
    if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
        return [getattr(value, name, None) for name in ("__func__", "fget", "fset", "func")]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, list | tuple | set | frozenset | Mapping):
        if len(value) > _MOST_ENTRIES:
            return [len(value)]
        if isinstance(value, set | frozenset):
            return sorted(ascii(entry) for entry in value if isinstance(entry, _ATOMS))
        return [*value.items()] if isinstance(value, Mapping) else [*value]
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        is_number = isinstance(value, numbers.Number)
        return [str(value.dtype), str(value) if is_number else tuple(value.shape)]
    attributes = getattr(value, "__dict__", {})
    if has_no_file(type(value)):
        return [type(value), *(item for item in attributes.items() if item[0] != "training")]
    return [item for item in attributes.items() if _is_setting(value, *item)]


def _is_setting(owner: object, name: str, value: object) -> bool:
    """Of a library's object, such as a layer or a transform. Its dicts are mostly caches."""
    if isinstance(owner, argparse.Namespace | SimpleNamespace) or name in _PARTS_OF_A_MODULE:
        return True
    return not (name.startswith("_") or name == "training" or isinstance(value, dict))


def _contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
