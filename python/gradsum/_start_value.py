"""Tells whether an attribute has changed since the start, without a copy of its tensors."""

import operator
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from gradsum._contents import (
    CONTAINERS,
    GENERATORS,
    THOROUGH,
    entries_of,
    generator_state,
    memory_of,
    refill,
)

ABSENT = object()
_DEEPEST = 6
# A larger tensor or array is compared at this many evenly spaced elements.
_MOST_ELEMENTS = 1 << 18


class StartValue:
    """Covers the containers, tensors, arrays and generators in a value, but no object's insides."""

    def __init__(self, value: object, model_memory: Container[int | None]) -> None:
        self.value = value
        # Set once a saved value has been loaded over it.
        self.was_overwritten = False
        self._containers: list[tuple[Any, Any]] = []
        self._stamps: list[tuple[Any, object]] = []
        self._add(value, model_memory, set(), depth=0)

    def differs_from(self, now: object) -> bool:
        return (
            self.was_overwritten
            or not _is_same(now, self.value)
            or any(_differs(container, before) for container, before in self._containers)
            or any(_stamp(value) != stamp for value, stamp in self._stamps)
        )

    def restore_containers(self) -> None:
        for container, before in self._containers:
            if not isinstance(before, int):
                refill(container, before)

    def _add(self, value: Any, model: Container[int | None], seen: set[int], depth: int) -> None:
        if id(value) in seen or depth > _DEEPEST:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and memory_of(value) in model:
            return
        if isinstance(value, (torch.Tensor, np.ndarray, *GENERATORS)):
            self._stamps.append((value, _stamp(value)))
        elif isinstance(value, CONTAINERS) and len(value) > THOROUGH.entries:
            self._containers.append((value, len(value)))
        elif isinstance(value, CONTAINERS):
            self._containers.append((value, dict(value) if isinstance(value, dict) else [*value]))
        for entry in entries_of(value):
            self._add(entry, model, seen, depth + 1)


def _is_same(one: object, other: object) -> bool:
    is_plain = type(one) is type(other) and type(one) in (int, float, str)
    return one is other or (is_plain and one == other)


def _differs(container: Any, before: Any) -> bool:
    if isinstance(before, int):
        return len(container) != before
    if len(container) != len(before) or not all(map(operator.is_, container, before)):
        return True
    return isinstance(before, dict) and not all(map(_is_same, container.values(), before.values()))


def _stamp(value: Any) -> object:
    if isinstance(value, GENERATORS):
        return generator_state(value)
    if isinstance(value, np.ndarray):
        return hash(value.flat[:: 1 + value.size // _MOST_ELEMENTS].tobytes())
    version = 0 if value.is_inference() else value._version
    if memory_of(value) is None or value.numel() == 0:
        return version
    # The version misses a write through `.data`.
    sample = value.detach().reshape(-1)[:: 1 + value.numel() // _MOST_ELEMENTS]
    dense = sample.clone(memory_format=torch.contiguous_format).cpu()
    data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().tobytes()
    return version, value.requires_grad, hash(data)
