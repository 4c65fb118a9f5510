"""Pickled messages between a device's process and its own loaders.

Tensors travel in the message and not in shared memory, which containers have little of.
"""

import io
import pickle
import socket
from typing import Any

import torch

from gradsum._tensor_bytes import bytes_of, from_bytes

_LENGTH_BYTES = 8


def encode(message: object) -> memoryview:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(message)
    return stream.getbuffer()


def send(pipe: socket.socket, encoded: memoryview) -> None:
    pipe.sendall(len(encoded).to_bytes(_LENGTH_BYTES), socket.MSG_NOSIGNAL)
    pipe.sendall(encoded, socket.MSG_NOSIGNAL)


def receive(pipe: socket.socket) -> Any:
    """Raises ConnectionError if the other end has closed."""
    return pickle.loads(_read(pipe, int.from_bytes(_read(pipe, _LENGTH_BYTES))))


def _read(pipe: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        # In one call, so that the reader doesn't compete for the GIL after each piece.
        received = pipe.recv_into(rest, len(rest), socket.MSG_WAITALL)
        if received == 0:
            raise ConnectionResetError
        rest = rest[received:]
    return data


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends only a tensor's own elements, where torch would send all that it is a view of."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            return NotImplemented
        dense = value.detach().as_subclass(torch.Tensor)
        if not dense.is_contiguous():
            dense = dense.clone()  # keeps the order of the strides, such as channels-last
        data = pickle.PickleBuffer(bytes_of(dense.as_strided([dense.numel()], [1])))
        layout = (dense.dtype, tuple(dense.shape), dense.stride())
        return _rebuild, (data, *layout, value.requires_grad, type(value), vars(value))


def _rebuild(
    data: bytearray,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    subclass: type[torch.Tensor],
    attributes: dict[str, Any],
) -> torch.Tensor:
    tensor = from_bytes(data, dtype).as_strided(shape, strides)
    if subclass is not torch.Tensor:
        tensor = tensor.as_subclass(subclass)
    if requires_grad:
        tensor.requires_grad = True
    vars(tensor).update(attributes)
    return tensor
