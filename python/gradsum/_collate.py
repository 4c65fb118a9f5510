"""PyTorch's default collate, with ragged fields and errors that say what doesn't match."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from gradsum._batch import is_namedtuple, shape_and_type, with_items
from gradsum._errors import InputError, printable, type_name

FieldPath = tuple[Any, ...]

# Only a list's first entries are outlined, since a list may hold thousands of tokens.
_MOST_OUTLINED = 32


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
    readable = [sample for sample in samples if sample is not None]
    return _collate(readable, _as_collection(ragged), ()) if readable else None


def outline_fields(
    sample: Any, ragged: Collection[str | int], path: FieldPath = ()
) -> dict[str, str]:
    """What other samples must have in common with `sample` to be collated with it."""
    ragged = _as_collection(ragged)
    if _is_ragged(path, ragged):
        return {}
    layout = _layout(sample)
    if layout is None:
        shape = getattr(sample, "shape", None) if not getattr(sample, "is_nested", False) else None
        return {} if shape is None else {_field(path): f"of shape {list(shape)}"}
    if isinstance(layout, set):
        fields, entries = (
            {_field(path): f"a dict with the keys {sorted(layout, key=str)!a}"},
            sample.items(),
        )
    else:
        fields = {_field(path): f"a sequence of {layout}"}
        entries = zip(
            _entry_names(sample, ragged, path),
            sample[:_MOST_OUTLINED] if isinstance(sample, list) else sample,
            strict=False,
        )
    for name, entry in entries:
        fields |= outline_fields(entry, ragged, (*path, name))
    return fields


def _as_collection(ragged: Collection[str | int]) -> Collection[str | int]:
    return (ragged,) if isinstance(ragged, str | int) else ragged


def _is_ragged(path: FieldPath, ragged: Collection[str | int]) -> bool:
    return bool(path) and path[-1] in ragged and (len(path) == 1 or isinstance(path[-1], str))


def _entry_names(sequence: Any, ragged: Collection[str | int], path: FieldPath) -> Sequence[Any]:
    if not is_namedtuple(sequence):
        return range(len(sequence))
    return [i if not path and i in ragged else name for i, name in enumerate(sequence._fields)]


def _collate(column: list[Any], ragged: Collection[str | int], path: FieldPath) -> Any:
    if _is_ragged(path, ragged):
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
    entries = [field(i, name) for i, name in enumerate(_entry_names(first, ragged, path))]
    return type(first)(*entries) if is_namedtuple(first) else entries


def _layout(value: object) -> set[Any] | int | None:
    """What containers must have in common to be collated. None for a leaf."""
    # Most samples have one of these types, and the abstract classes are slow to test for.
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
    return printable(f"field {head}" + "".join(f"[{key!r}]" for key in path[1:]))


def _advice(path: FieldPath) -> str:
    if not path:
        return "define the task's collate"
    name = next((key for key in reversed(path) if isinstance(key, str)), path[0])
    return f"add {name!r} to the task's ragged, or define its collate"
