"""Plain data as bytes. They cross the network, so reading them must run no code, as pickle would.

The format is a JSON tree, a newline, and the tree's blocks of bytes in order.
"""

import io
import json
from typing import Any

from gradsum._tree import TreeReader, TreeWriter

PLAIN_DATA = (
    "None, numbers, strings, bytes, lists, plain tuples, dicts, dense tensors and NumPy arrays of "
    "numbers or strings"
)


class Writer(TreeWriter):
    """For one value."""

    def __init__(self) -> None:
        self._blocks = io.BytesIO()

    def put(self, data: bytes | memoryview) -> int:
        return self._blocks.write(data)

    def encode(self, value: object) -> bytes:
        return json.dumps(self.write(value)).encode() + b"\n" + self._blocks.getvalue()


class Reader(TreeReader):
    def __init__(self, data: bytes) -> None:
        self._stream = io.BytesIO(data)

    def take(self, block: int) -> bytearray:
        return bytearray(self._stream.read(block))

    def decode(self) -> Any:
        return self.read(json.loads(self._stream.readline()))


def encode(value: object) -> bytes:
    """Raises NotPlainError."""
    return Writer().encode(value)


def decode(data: bytes) -> Any:
    return Reader(data).decode()
