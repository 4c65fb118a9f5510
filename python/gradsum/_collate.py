"""PyTorch's default collate, with ragged fields and errors that say what doesn't match."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from gradsum._batch import is_namedtuple, shape_and_type, with_items
from gradsum._errors import InputError, type_name

FieldPath = tuple[Any, ...]


class SampleMismatchError(InputError):
    """One of `size` samples, at `position`, differs from the first in the field at `path`."""

    def __init__(self, path: FieldPath, column: list[Any], position: int) -> None:
        self.path, self.position, self.size = path, position, len(column)
        self.first, self.other = _outline(column[0]), _outline(column[position])
        super().__init__(self.explain(f"the sample at position {position}", "the first"))

    def explain(self, other: str, first: str) -> str:
        return (
            f"can't collate: {_field(self.path)} is {self.other} in {other} "
            f"but {self.first} in {first}; {_advice(self.path)}"
        )


def collate(samples: list[Any], ragged: Collection[str | int]) -> Any:
    return _collate(samples, (ragged,) if isinstance(ragged, str | int) else ragged, ())


def _collate(column: list[Any], ragged: Collection[str | int], path: FieldPath) -> Any:
    if path and path[-1] in ragged and (len(path) == 1 or isinstance(path[-1], str)):
        return column
    first = column[0]
    layout = _layout(first)
    if layout is None:
        return _stack(column, path)
    for position, value in enumerate(column):
        if _layout(value) != layout:
            raise SampleMismatchError(path, column, position)

    def field(key: Any, name: Any) -> Any:
        return _collate([value[key] for value in column], ragged, (*path, name))

    if isinstance(first, Mapping):
        return with_items(first, {key: field(key, key) for key in first})
    if is_namedtuple(first):
        names = [i if not path and i in ragged else name for i, name in enumerate(first._fields)]
        return type(first)(*(field(i, name) for i, name in enumerate(names)))
    return [field(i, i) for i in range(len(first))]


def _layout(value: object) -> set[Any] | int | None:
    """What containers must have in common to be collated. None for a leaf."""
    # Most samples are one of these, and the abstract classes are slow to test for.
    if type(value) is tuple:
        return len(value)
    if type(value) is dict:
        return set(value)
    if isinstance(value, torch.Tensor | str | bytes | int | float):
        return None
    if isinstance(value, Mapping):
        return set(value)
    return len(value) if isinstance(value, Sequence) else None


def _stack(column: list[Any], path: FieldPath) -> Any:
    try:
        return default_collate(column)
    except (RuntimeError, TypeError, ValueError) as error:
        first = _outline(column[0])
        for position, value in enumerate(column):
            if _outline(value) != first:
                raise SampleMismatchError(path, column, position) from error
        raise InputError(
            f"can't collate: {_field(path)} is {first}, which can't be stacked; {_advice(path)}"
        ) from error


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return shape_and_type(value)
    if isinstance(value, np.ndarray):
        return f"a NumPy {shape_and_type(value)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if _layout(value) is not None:
        return f"a {type(value).__name__} of {len(value)}"
    return type_name(value)


def _field(path: FieldPath) -> str:
    if not path:
        return "the sample"
    head = f'"{path[0]}"' if isinstance(path[0], str) else path[0]
    return f"field {head}" + "".join(f"[{key!r}]" for key in path[1:])


def _advice(path: FieldPath) -> str:
    if not path:
        return "define the task's collate"
    name = next((key for key in reversed(path) if isinstance(key, str)), path[0])
    return f"add {name!r} to the task's ragged, or define its collate"
