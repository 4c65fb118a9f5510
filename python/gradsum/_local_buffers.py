"""Buffers outside the state_dict. The servers don't know them, so each device keeps its own."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from gradsum._tensor_bytes import bytes_of

# Writes through `.data` show only in the values. Those of large masks and tables are compared in
# the first passes alone, unless they have changed.
_FIRST_PASSES = 32
_SMALL_BYTES = 1 << 14
_ABSENT = object()

# An owner's attributes, and values for some of them.
_Attributes = list[tuple[dict[str, Any], dict[str, Any]]]


class _Value(NamedTuple):
    tensor: torch.Tensor | None
    # On the CPU. None for a buffer that is None or not dense.
    copy: torch.Tensor | None

    @staticmethod
    def of(tensor: torch.Tensor | None) -> "_Value":
        if tensor is None or tensor.layout != torch.strided or tensor.is_quantized:
            return _Value(tensor, None)
        return _Value(tensor, tensor.detach().to("cpu", copy=True))


class _Buffer:
    def __init__(self, path: str, owner: nn.Module, name: str) -> None:
        self.path, self.owner, self._name = path, owner, name
        self._has_changed = False
        self.keep(self.read())

    def read(self) -> _Value:
        return _Value.of(getattr(self.owner, self._name, None))

    def keep(self, value: _Value) -> None:
        self.kept, self._mark = value, _mark(value.tensor)

    def put(self, value: _Value) -> None:
        assert value.tensor is not None and value.copy is not None
        if not _same_bits(value.tensor, value.copy):
            value.tensor.data.copy_(value.copy)
        # The graph that it came from is gone by the next pass.
        tensor = value.tensor.detach() if value.tensor.grad_fn else value.tensor
        setattr(self.owner, self._name, tensor)
        self.keep(_Value(tensor, value.copy))

    def changed(self, thorough: bool) -> bool:
        tensor, (kept, copy) = getattr(self.owner, self._name, None), self.kept
        if tensor is None or copy is None:
            return tensor is not kept
        untouched = tensor is kept and _mark(tensor) == self._mark
        if untouched and not (thorough or self._has_changed or copy.nbytes <= _SMALL_BYTES):
            return False
        if _same_form(tensor, copy) and _same_bits(tensor, copy):
            self.keep(_Value(tensor, copy))
            return False
        self._has_changed = True
        return True


class LocalBuffers:
    """Undoes what a pass does to them, and does it again if the pass's step commits.

    A module's plain attributes go back and forth with its buffers, since they may say what a cache
    holds. A module that gives a buffer another shape has rebuilt a cache, and is left as it is.
    """

    def __init__(self, model: nn.Module, state: Iterable[torch.Tensor]) -> None:
        # A view of the state changes with it.
        memory = {_memory(tensor) for tensor in state}
        self._buffers = [
            _Buffer(f"{prefix}.{name}".lstrip("."), owner, name)
            for prefix, owner in model.named_modules()
            for name, tensor in owner._buffers.items()
            if (name in owner._non_persistent_buffers_set if tensor is None else True)
            and _memory(tensor) not in memory
        ]
        self._owners = {buffer.owner for buffer in self._buffers}
        self._before: dict[nn.Module, dict[str, Any]] = {}
        self._passes = 0
        self._changed: list[str] = []
        self._undone: tuple[list[tuple[_Buffer, _Value]], _Attributes] = ([], [])
        self._staged = self._undone
        self._staged_attempt: int | None = None

    def before_pass(self) -> None:
        self._before = self._before or {owner: dict(vars(owner)) for owner in self._owners}

    def undo(self) -> None:
        self._passes += 1
        before, self._before = self._before, {}
        new = {b: b.read() for b in self._buffers if b.changed(self._passes <= _FIRST_PASSES)}
        caches = {b.owner for b, value in new.items() if not _same_form(value.copy, b.kept.copy)}
        for buffer, value in new.items():
            if buffer.owner in caches:
                buffer.keep(value)
            else:
                buffer.put(buffer.kept)
        undone = [(buffer, value) for buffer, value in new.items() if buffer.owner not in caches]
        owners = {buffer.owner for buffer, _ in undone} & before.keys()
        self._undone = undone, [(vars(o), _revert(vars(o), before[o])) for o in owners]
        self._changed = [buffer.path for buffer in new]

    def stage(self, attempt: int) -> list[str]:
        """Set the last pass's values aside, if it is the attempt's first. Name what it changed."""
        if attempt != self._staged_attempt:
            self._staged, self._staged_attempt = self._undone, attempt
        return self._changed

    def commit(self, attempt: int) -> None:
        if attempt != self._staged_attempt:
            return
        (values, attributes), self._staged_attempt = self._staged, None
        for buffer, value in values:
            if _same_form(value.copy, buffer.kept.copy):
                buffer.put(value)
        for current, changes in attributes:
            _assign(current, changes)


def _revert(attributes: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Return the changes that were undone."""
    now = {name: attributes.get(name, _ABSENT) for name in attributes.keys() | before.keys()}
    changes = {name: value for name, value in now.items() if value is not before.get(name, _ABSENT)}
    _assign(attributes, {name: before.get(name, _ABSENT) for name in changes})
    return changes


def _assign(attributes: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = value


def _memory(tensor: torch.Tensor | None) -> object:
    dense = tensor is not None and tensor.layout == torch.strided and tensor.numel() > 0
    return tensor.untyped_storage().data_ptr() if tensor is not None and dense else id(tensor)


def _mark(tensor: torch.Tensor | None) -> tuple[object, int]:
    return _memory(tensor), 0 if tensor is None or tensor.is_inference() else tensor._version


def _same_form(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is not None and b is not None and (a.shape, a.dtype) == (b.shape, b.dtype)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = (bytes_of(t.contiguous().as_strided([t.numel()], [1])) for t in (a, b))
    return first.tobytes() == second.tobytes()
