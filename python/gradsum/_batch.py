"""Walks the tensors of a batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sized
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

from gradsum._errors import type_name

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
        if isinstance(leaf, np.ndarray):
            return leaf.copy(order="K") if preserve else leaf
        # The object's own `to` knows where its tensors are, and may move them in place.
        clone = copy.deepcopy(leaf) if preserve else leaf
        moved = clone if device.type == "cpu" else clone.to(device)
        return clone if moved is None else moved

    return _map_leaves(batch, move, "batch")


def pinned(batch: Any) -> Any:
    """Pin the batch's plain tensors, so that copying them to a GPU doesn't make the host wait."""

    def pin(leaf: Any, path: str) -> Any:
        plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested
        return leaf.pin_memory() if plain and leaf.is_cpu and leaf.is_contiguous() else leaf

    return _map_leaves(batch, pin, "batch")


def describe_shapes(batch: Any) -> str:
    shapes = []

    def note(leaf: Any, path: str) -> Any:
        shapes.append(
            f"{path} is {type_name(leaf) if _moves_itself(leaf) else shape_and_type(leaf)}"
        )
        return leaf

    _map_leaves(batch, note, "batch")
    if len(shapes) > _MOST_SHAPES_LISTED:
        shapes[_MOST_SHAPES_LISTED:] = [f"and {len(shapes) - _MOST_SHAPES_LISTED} more"]
    return ", ".join(shapes) or "the batch has no tensors"


def extents(batch: Any) -> list[tuple[int, ...]]:
    """The sizes in a batch that grow with its samples. Entries that are None don't count."""
    found: list[tuple[int, ...]] = []

    def note(leaf: Any, path: str) -> Any:
        array = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if getattr(array, "is_nested", False):
            found.append((array.size(0),))
        elif hasattr(array, "shape"):
            found.append(tuple(array.shape))
        else:
            found.append((len(array),) if isinstance(array, Sized) else ())
        return leaf

    _map_leaves(batch, note, "batch")
    if found or not isinstance(batch, list | tuple | Mapping):
        return found
    # Only strings or numbers, as columns or as one list of samples.
    entries = [
        e for e in (batch.values() if isinstance(batch, Mapping) else batch) if e is not None
    ]
    return [(len(entry),) if isinstance(entry, Sized) else () for entry in entries]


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


def _moves_itself(value: object) -> bool:
    """Whether `value` is an object such as a PyTorch Geometric batch, which hides its tensors."""
    known = (torch.Tensor, PackedSequence, torch.nn.Module, Mapping, list, tuple)
    return (
        not isinstance(value, known)
        and callable(getattr(type(value), "to", None))
        and not dataclasses.is_dataclass(value)
    )


def _map_leaves(
    value: Any, convert: Callable[[Any, str], Any], path: str, parents: tuple[int, ...] = ()
) -> Any:
    if value is None or isinstance(value, str | bytes | int | float | type) or id(value) in parents:
        return value
    # A PackedSequence is a namedtuple, but one of its tensors must stay on the CPU.
    if isinstance(value, torch.Tensor | np.ndarray | PackedSequence) or _moves_itself(value):
        return convert(value, path)
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        items = {k: _map_leaves(v, convert, f"{path}[{k!r}]", parents) for k, v in value.items()}
        return with_items(value, items)
    if isinstance(value, list | tuple):
        entries = [_map_leaves(v, convert, f"{path}[{i}]", parents) for i, v in enumerate(value)]
        return type(value)(*entries) if is_namedtuple(value) else type(value)(entries)
    if names := _attributes_to_walk(value):
        clone = copy.copy(value)
        for name in names:
            attribute = _map_leaves(getattr(value, name), convert, f"{path}.{name}", parents)
            object.__setattr__(clone, name, attribute)  # also on a frozen dataclass
        return clone
    return value


def _attributes_to_walk(value: Any) -> list[str]:
    attributes = _attributes_of(value)
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return list(attributes)
    # Other objects may refer to anything, so only attributes that hold tensors are entered.
    return [name for name, attribute in attributes.items() if _holds_tensors(attribute, objects=1)]


def _attributes_of(value: object) -> dict[str, Any]:
    if isinstance(value, torch.nn.Module | Dataset | ModuleType | type):
        return {}
    slots = (
        name
        for kind in type(value).__mro__
        for name in vars(kind)
        if isinstance(vars(kind)[name], MemberDescriptorType)
    )
    found = {
        name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
    }
    return found | getattr(value, "__dict__", {})


def _holds_tensors(value: object, objects: int) -> bool:
    """`objects` says through how many objects in a row to look."""
    if isinstance(value, torch.Tensor) or _moves_itself(value):
        return True
    if isinstance(value, dict | list | tuple):
        entries = value.values() if isinstance(value, dict) else value
        return any(_holds_tensors(entry, objects) for entry in entries)
    if objects == 0 or isinstance(value, str | bytes | int | float):
        return False
    return any(_holds_tensors(entry, objects - 1) for entry in _attributes_of(value).values())
