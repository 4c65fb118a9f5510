"""Watches a mutable value for changes in place, and undoes them."""

import operator
import random
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gradsum import _core

# A longer container, such as a vocabulary, is compared only by its length.
MOST_ENTRIES = 1024
_MOST_ARRAY_BYTES = 1 << 16
_CONTAINERS = (list, dict, set, deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def entries_of(value: Any) -> Iterable[Any]:
    """Those of a short container. Anything else has none."""
    if not isinstance(value, (*_CONTAINERS, tuple)) or len(value) > MOST_ENTRIES:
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
    """None unless it is a dense tensor with elements of its own."""
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or wraps_others:
        return None
    return None if tensor.is_meta else tensor.untyped_storage()._cdata


class Contents:
    """Covers the tensors, arrays, generators and containers in a value, two levels deep."""

    def __init__(self, value: object, watched_elsewhere: set[int | None]) -> None:
        self._tensors: list[_core.WatchedTensor] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        self._generators: list[tuple[Any, bytes]] = []
        self.has_parameter = False
        self._add(value, watched_elsewhere, depth=0)

    def __bool__(self) -> bool:
        return bool(self._tensors or self._containers or self._arrays or self._generators)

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
            if _differs(container, before):
                refill(container, before)
        for array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

    def _others_changed(self) -> bool:
        return (
            any(_differs(container, before) for container, before in self._containers)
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
            if value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
                self._arrays.append((value, value.tobytes()))
        elif depth < 2:
            if isinstance(value, _CONTAINERS):
                self._containers.append(
                    (value, dict(value) if isinstance(value, dict) else list(value))
                )
            for entry in entries_of(value):
                self._add(entry, watched_elsewhere, depth + 1)


def refill(container: Any, entries: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(entries)


def _differs(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return True
    if isinstance(container, deque) and container and container[-1] is not before[-1]:
        return True  # a full queue keeps its length
    if isinstance(container, set):
        return len(before) <= MOST_ENTRIES and not container.issuperset(before)
    return not all(map(operator.is_, entries_of(container), entries_of(before)))
