"""Takes the values for a whole-batch loss apart, and puts the whole batch's together again.

Tensors stay outside the bytes, so that they keep their device and their gradient.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from gradsum._errors import InputError, type_name
from gradsum._plain_bytes import PLAIN_DATA, Reader, Writer
from gradsum._terms import named
from gradsum._tree import NotPlainError

_NEXT_TENSOR = ["next tensor"]


class Value(NamedTuple):
    """As GatheredValue in worker/task/step_result.h."""

    tensors: list[torch.Tensor]
    is_list: bool
    entries: list[bytes]


def take_apart(gather: object) -> dict[str, Value]:
    values = named(gather, "the Output's gather")
    return {name: _take_apart(value, f'gather["{name}"]') for name, value in values.items()}


def put_together(values: Mapping[str, Value]) -> dict[str, Any]:
    return {name: _put_together(*value) for name, value in values.items()}


def _take_apart(value: object, what: str) -> Value:
    if isinstance(value, torch.Tensor):
        return Value([value], False, [])
    if not isinstance(value, list | tuple):
        raise InputError(
            f"{what} is {type_name(value)}, but must be a tensor with one row for each sample, "
            "or a list with one entry for each"
        )
    tensors: list[torch.Tensor] = []
    try:
        return Value(tensors, True, [_EntryWriter(tensors).encode(entry) for entry in value])
    except NotPlainError as error:
        raise InputError(
            f"{what} holds {error}, which can't be sent to other devices; use {PLAIN_DATA}"
        ) from None


def _put_together(tensors: list[torch.Tensor], is_list: bool, entries: list[bytes]) -> Any:
    in_order = iter(tensors)
    return [_EntryReader(entry, in_order).decode() for entry in entries] if is_list else tensors[0]


class _EntryWriter(Writer):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def write(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super().write(value)
        self._tensors.append(value)
        return _NEXT_TENSOR


class _EntryReader(Reader):
    def __init__(self, entry: bytes, tensors: Iterator[torch.Tensor]) -> None:
        super().__init__(entry)
        self._tensors = tensors

    def read(self, tree: Any) -> Any:
        return next(self._tensors) if tree == _NEXT_TENSOR else super().read(tree)
