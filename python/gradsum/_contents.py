"""Watches a mutable value for changes in place, and undoes them."""

import operator
import random
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsum import _core


class Limits(NamedTuple):
    """A longer container is compared only by its length, and a larger array not at all."""

    entries: int
    array_bytes: int


IN_EVERY_STEP = Limits(1 << 10, 1 << 16)
# For calls that only try the task out, and for attributes that were seen to change.
THOROUGH = Limits(1 << 17, 1 << 23)

CONTAINERS = (list, dict, set, deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def entries_of(value: Any, most: int = IN_EVERY_STEP.entries) -> Iterable[Any]:
    """The entries of a short container. Any other value has none."""
    if not isinstance(value, (*CONTAINERS, tuple)) or len(value) > most:
        return ()
    return value.values() if isinstance(value, dict) else value


def generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return (
            b""
            if isinstance(generator, random.SystemRandom)
            else repr(generator.getstate()).encode()
        )
    with np.printoptions(threshold=1 << 20):
        return repr(generator._bit_generator.state).encode()


def memory_of(tensor: torch.Tensor) -> int | None:
    """Identifies the tensor's storage. None unless the tensor is dense and has its own elements."""
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or wraps_others:
        return None
    return None if tensor.is_meta else tensor.untyped_storage()._cdata


class Contents:
    """Covers the tensors, arrays, generators and containers in a value, two levels deep."""

    def __init__(self, value: object, watched_elsewhere: set[int | None], limits: Limits) -> None:
        self._limits = limits
        # Whether the value holds something that exceeds the IN_EVERY_STEP limits.
        self.is_large = False
        self._tensors: list[_core.WatchedTensor] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        self._generators: list[tuple[Any, bytes]] = []
        self.has_parameter = False
        self._add(value, watched_elsewhere, depth=0)

    def __bool__(self) -> bool:
        return bool(
            self._tensors or self._containers or self._arrays or self._generators or self.is_large
        )

    def was_written(self) -> bool:
        return any(t.was_written() for t in self._tensors) or self._others_changed()

    def changed(self) -> bool:
        return any(t.changed() for t in self._tensors) or self._others_changed()

    def drew(self) -> bool:
        return any(generator_state(generator) != state for generator, state in self._generators)

    def suspect(self) -> None:
        for tensor in self._tensors:
            tensor.suspect()

    def undo(self) -> None:
        """Generators are left as they are."""
        for tensor in self._tensors:
            tensor.undo()
        for container, before in self._containers:
            if _differs(container, before, self._limits.entries):
                refill(container, before)
        for array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

    def _others_changed(self) -> bool:
        return (
            any(
                _differs(container, before, self._limits.entries)
                for container, before in self._containers
            )
            or any(array.tobytes() != data for array, data in self._arrays)
            or self.drew()
        )

    def _add(self, value: object, watched_elsewhere: set[int | None], depth: int) -> None:
        if isinstance(value, torch.Tensor):
            if memory_of(value) not in watched_elsewhere:
                self._tensors.append(_core.WatchedTensor(value))
                self.has_parameter |= isinstance(value, torch.nn.Parameter)
        elif isinstance(value, GENERATORS):
            self._generators.append((value, generator_state(value)))
        elif isinstance(value, np.ndarray):
            self.is_large |= value.nbytes > IN_EVERY_STEP.array_bytes
            if value.nbytes <= self._limits.array_bytes and not value.dtype.hasobject:
                self._arrays.append((value, value.tobytes()))
        elif depth < 2:
            if isinstance(value, CONTAINERS):
                self.is_large |= len(value) > IN_EVERY_STEP.entries
                self._containers.append(
                    (value, dict(value) if isinstance(value, dict) else list(value))
                )
            for entry in entries_of(value):
                self._add(entry, watched_elsewhere, depth + 1)


def refill(container: Any, entries: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(entries)


def _differs(container: Any, before: Any, most: int) -> bool:
    if len(container) != len(before):
        return True
    if isinstance(container, deque) and container and container[-1] is not before[-1]:
        return True  # a full queue keeps its length
    if isinstance(container, set):
        return len(before) <= most and not container.issuperset(before)
    return not all(map(operator.is_, entries_of(container, most), entries_of(before, most)))
