"""Plain data as a JSON tree and blocks of bytes. Reading one runs no code, as a pickle would.

In the tree, anything but None, a bool, a number or a string is a list that starts with a tag.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from gradsum._errors import type_name
from gradsum._tensor_bytes import bytes_of, from_bytes

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class NotPlainError(Exception):
    """A value that a tree can't hold. The text names its type."""

    def __init__(self, value: object) -> None:
        super().__init__(type_name(value))


class TreeWriter(ABC):
    @abstractmethod
    def put(self, data: bytes | memoryview) -> Any:
        """Keep a block, and return what stands for it in the tree."""

    def write(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(self.write, value)]
        if isinstance(value, dict):
            return ["dict", *(self.write(part) for item in value.items() for part in item)]
        if type(value) is bytes:
            return ["bytes", self.put(value)]
        if type(value) is torch.Size:
            return ["size", *value]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            # A copy, since memory that NumPy has seen can never be resized.
            dense = value.detach().clone(memory_format=torch.contiguous_format)
            flat = dense.as_strided([value.numel()], [1])
            return ["tensor", self.put(bytes_of(flat)), str(value.dtype), list(value.shape)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
            tag, array = "array" if isinstance(value, np.ndarray) else "scalar", np.asarray(value)
            return [tag, self.put(array.tobytes()), array.dtype.str, list(array.shape)]
        raise NotPlainError(value)


class TreeReader(ABC):
    @abstractmethod
    def take(self, block: Any) -> bytearray:
        """The bytes that TreeWriter.put was given."""

    def read(self, tree: Any) -> Any:
        match tree:
            case ["list", *entries]:
                return list(map(self.read, entries))
            case ["tuple", *entries]:
                return tuple(map(self.read, entries))
            case ["dict", *entries]:
                parts = list(map(self.read, entries))
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case ["bytes", block]:
                return bytes(self.take(block))
            case ["size", *sizes]:
                return torch.Size(sizes)
            case ["tensor", block, dtype, shape]:
                return from_bytes(self.take(block), DTYPES[dtype]).reshape(shape)
            case ["array" | "scalar" as tag, block, dtype, shape]:
                array = np.frombuffer(self.take(block), dtype).reshape(shape)
                return array if tag == "array" else array[()]
            case list() | dict():
                raise ValueError("a stored value is damaged")
        return tree
