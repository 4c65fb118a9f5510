"""Walks the tensors of a batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_MOST_SHAPES_LISTED = 12


def to_device(batch: Any, device: torch.device, preserve: bool) -> Any:
    """With `preserve`, the result has its own copy of every container, tensor and array."""
    if device.type == "cpu" and not preserve:
        return batch

    def move(leaf: Any, path: str) -> Any:
        if isinstance(leaf, PackedSequence):
            # Any, since its overloads of `to` lack the one that takes a device alone.
            packed: Any = copy.deepcopy(leaf) if preserve else leaf
            return packed.to(device=device)
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=leaf.is_cpu, copy=preserve)
        return leaf.copy(order="K") if preserve else leaf

    return _map_leaves(batch, move, "batch")


def pinned(batch: Any) -> Any:
    """Its plain tensors can then go to a GPU without making the host wait."""

    def pin(leaf: Any, path: str) -> Any:
        plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested
        return leaf.pin_memory() if plain and leaf.is_cpu and leaf.is_contiguous() else leaf

    return _map_leaves(batch, pin, "batch")


def describe_shapes(batch: Any) -> str:
    shapes = []

    def note(leaf: Any, path: str) -> Any:
        shapes.append(f"{path} is {shape_and_type(leaf)}")
        return leaf

    _map_leaves(batch, note, "batch")
    if len(shapes) > _MOST_SHAPES_LISTED:
        shapes[_MOST_SHAPES_LISTED:] = [f"and {len(shapes) - _MOST_SHAPES_LISTED} more"]
    return ", ".join(shapes) or "the batch has no tensors"


def shape_and_type(array: Any) -> str:
    if isinstance(array, PackedSequence):
        array = array.data
    shape = "nested" if getattr(array, "is_nested", False) else list(array.shape)
    return f"{shape} {str(array.dtype).removeprefix('torch.')}"


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a mapping like `mapping`, with its attributes, that has other values."""
    if not isinstance(mapping, MutableMapping):
        return items
    clone = copy.copy(mapping)
    # A shallow copy of a class that wraps a dict would write into the original's.
    for name, attribute in list(getattr(clone, "__dict__", {}).items()):
        if type(attribute) is dict:
            vars(clone)[name] = attribute.copy()
    for key, value in items.items():
        clone[key] = value
    return clone


def _map_leaves(value: Any, convert: Callable[[Any, str], Any], path: str) -> Any:
    if value is None or isinstance(value, str | bytes | int | float | type):
        return value
    # A PackedSequence is a namedtuple, but one of its tensors must stay on the CPU.
    if isinstance(value, torch.Tensor | np.ndarray | PackedSequence):
        return convert(value, path)
    if isinstance(value, Mapping):
        items = {k: _map_leaves(v, convert, f"{path}[{k!r}]") for k, v in value.items()}
        return with_items(value, items)
    if isinstance(value, list | tuple):
        entries = [_map_leaves(v, convert, f"{path}[{i}]") for i, v in enumerate(value)]
        return type(value)(*entries) if is_namedtuple(value) else type(value)(entries)
    if names := _attributes_to_walk(value):
        clone = copy.copy(value)
        for name in names:
            attribute = _map_leaves(getattr(value, name), convert, f"{path}.{name}")
            object.__setattr__(clone, name, attribute)  # also on a frozen dataclass
        return clone
    return value


def _attributes_to_walk(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, SimpleNamespace):
        return list(attributes)
    # Other objects may refer to anything, even to themselves, so only plain holders are entered.
    return [name for name, attribute in attributes.items() if _holds_tensors(attribute)]


def _holds_tensors(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, torch.Tensor)
