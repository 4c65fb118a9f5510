"""The tensors in a task's saved state.

Each storage is saved once and whole, without a copy. So tensors keep their strides, which decide
how later results are rounded, and views stay views. The model's tensors are only referred to.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gradsum._contents import memory_of
from gradsum._errors import InputError
from gradsum._tree import DTYPES, NotPlainError

# The types of common/tensor/dtype.cc. Others are saved as bytes.
_NATIVE = {
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class TensorWriter:
    def __init__(self, model: Mapping[str, torch.Tensor]) -> None:
        self.storages: list[torch.Tensor] = []
        self._indices: dict[int | None, int] = {}
        self._names = {id(tensor): name for name, tensor in model.items()}
        self._model_by_memory: dict[int | None, list[tuple[str, torch.Tensor]]] = {}
        for name, tensor in model.items():
            self._model_by_memory.setdefault(memory_of(tensor), []).append((name, tensor))

    def add(self, flat: torch.Tensor) -> int:
        self.storages.append(flat if flat.dtype in _NATIVE else flat.view(torch.uint8))
        return len(self.storages) - 1

    def drop_from(self, count: int) -> None:
        del self.storages[count:]
        self._indices = {memory: i for memory, i in self._indices.items() if i < count}

    def write(self, tensor: torch.Tensor) -> list[Any]:
        if id(tensor) in self._names:
            return ["model", self._names[id(tensor)]]
        if tensor.layout == torch.sparse_coo:
            parts = self.write(tensor._indices()), self.write(tensor._values())
            return ["sparse", *parts, list(tensor.shape), tensor.is_coalesced()]
        if memory_of(tensor) is None:
            raise NotPlainError(tensor)
        dense = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        memory, form = memory_of(dense), [str(dense.dtype), list(dense.shape), list(dense.stride())]
        for name, whole in self._model_by_memory.get(memory, ()):
            offset = dense.storage_offset() - whole.storage_offset()
            if whole.dtype == dense.dtype and 0 <= offset < whole.numel():
                return ["view", name, *form, offset]
        if memory not in self._indices:
            self._indices[memory] = self.add(_storage_of(dense))
        flags = (
            dense.is_cpu,
            isinstance(tensor, nn.Parameter),
            tensor.is_leaf & tensor.requires_grad,
        )
        return ["dense", self._indices[memory], *form, dense.storage_offset(), *flags]


class TensorReader:
    def __init__(
        self,
        storages: list[torch.Tensor],
        model: Mapping[str, torch.Tensor],
        device: torch.device,
        *,
        saved_on_cpu: bool,
        may_keep: bool,
    ) -> None:
        """With `may_keep`, the results may share memory with `storages`."""
        self.saved = storages
        self.device = device
        self.saved_on_cpu = saved_on_cpu
        self._model = model
        self._may_keep = may_keep
        self._loaded: dict[int, torch.Tensor] = {}
        self._in_use = set(map(memory_of, model.values()))

    def read(self, tree: Any, own: torch.Tensor | None = None) -> torch.Tensor:
        """`own` is this device's counterpart, which is filled and returned if possible."""
        match tree:
            case ["model", name]:
                return self._of_model(name)
            case ["view", name, _, shape, strides, offset]:
                whole = self._of_model(name).detach()
                return whole.as_strided(shape, strides, whole.storage_offset() + offset)
            case ["sparse", indices, values, shape, is_coalesced]:
                parts = self.read(indices), self.read(values)
                return torch.sparse_coo_tensor(
                    *parts, shape, is_coalesced=is_coalesced, check_invariants=True
                )
            case ["dense", index, dtype, shape, strides, offset, on_cpu, is_parameter, needs_grad]:
                if index not in self._loaded:
                    self._loaded[index] = self._load(self.saved[index], own, on_cpu)
                flat = _viewed_as(self._loaded[index], DTYPES[dtype])
                tensor = flat.as_strided(shape, strides, offset).detach()
                if own is None:
                    own = nn.Parameter(tensor, needs_grad) if is_parameter else tensor
                elif _view_of(own) != _view_of(tensor):
                    own.data = tensor
                return own if own.requires_grad == needs_grad else own.requires_grad_(needs_grad)
        raise ValueError("a stored tensor is damaged")

    def _of_model(self, name: str) -> torch.Tensor:
        if name not in self._model:
            raise InputError(
                f'the saved state of the task refers to "{name}", which the model lacks'
            )
        return self._model[name]

    def _load(self, saved: torch.Tensor, own: torch.Tensor | None, on_cpu: bool) -> torch.Tensor:
        # A run on the CPU doesn't show which tensors would have stayed there.
        device = torch.device("cpu") if on_cpu and not self.saved_on_cpu else self.device
        if own is not None and self.saved_on_cpu:
            device = own.device
        if (
            own is not None
            and own.device.type == device.type
            and memory_of(own) not in self._in_use
        ):
            flat = _storage_of(own.detach())
            if flat.nbytes == saved.nbytes:
                self._in_use.add(memory_of(own))
                with torch.inference_mode(own.is_inference()):
                    return flat.copy_(_viewed_as(saved, flat.dtype))
        is_whole = saved.untyped_storage().nbytes() == saved.nbytes
        return saved.to(device, copy=not (self._may_keep and is_whole))


def _storage_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def _viewed_as(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if flat.dtype == dtype:
        return flat
    if flat.nbytes < dtype.itemsize:
        return flat.new_empty(0, dtype=dtype)
    return flat.view(torch.uint8)[: flat.nbytes - flat.nbytes % dtype.itemsize].view(dtype)


def _view_of(tensor: torch.Tensor) -> object:
    return memory_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
