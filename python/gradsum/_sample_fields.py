"""A sample's values as tensors, by which two copies of a data set are compared."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gradsum._errors import printable

_MOST_VALUES = 1024
_DEEPEST = 6


def sample_fields(sample: Any) -> list[tuple[str, torch.Tensor]]:
    fields = itertools.islice(_fields(sample, "sample", _DEEPEST), _MOST_VALUES)
    return [(printable(name)[:200], tensor) for name, tensor in fields]


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if (tensor := _as_tensor(value)) is not None:
        yield name, tensor
    elif depth > 0:
        for suffix, part in _parts(value):
            yield from _fields(part, name + suffix, depth - 1)


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, str | os.PathLike):
        # Each host may keep the data in another place.
        text = os.fsdecode(value)
        value = printable(text.rpartition("/")[2] if text.startswith("/") else text).encode()
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    is_numbers = isinstance(value, list) and all(type(entry) in (int, float) for entry in value)
    # An image of Pillow's has the array interface.
    if is_numbers or isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        array = np.array(value)
        if array.dtype.kind not in "biufc":
            return None
        value = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    plain = value.detach().as_subclass(torch.Tensor)
    return torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if callable(getattr(type(value), "to_dict", None)):  # such as a graph of PyTorch Geometric
        value = value.to_dict()
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, tuple | list):
        yield from ((f"[{min(i, 8)}]", part) for i, part in enumerate(value))
    elif dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        yield from ((f".{name}", getattr(value, name, None)) for name in names)
    else:
        attributes = getattr(value, "__dict__", {}).items()
        # An object's other attributes may refer to anything, such as a process's own id.
        arrays = (torch.Tensor, np.ndarray)
        yield from ((f".{name}", part) for name, part in attributes if isinstance(part, arrays))
