"""Predictions as bytes. They cross the network, so reading them must run no code, as pickle would.

The format is a JSON tree, a newline, and the tree's blocks of bytes in order.
"""

import io
import json
from collections.abc import Mapping, Sized
from typing import Any

import torch

from gradsum._errors import InputError, type_name
from gradsum._tree import NotPlainError, TreeReader, TreeWriter


def encode_predictions(predictions: Any, samples: int) -> list[bytes]:
    rule = "the task defines evaluate, so step must return a list of predictions, one per sample"
    if isinstance(predictions, Mapping | str | bytes) or not isinstance(predictions, Sized):
        raise InputError(f"{rule}, but it gave {type_name(predictions)}")
    if getattr(predictions, "ndim", None) == 0:
        raise InputError(f"{rule}, but it gave a scalar")
    if len(predictions) != samples:
        raise InputError(f"{rule}, but it gave {len(predictions)} for {samples} samples")
    rows: Any = predictions.cpu() if isinstance(predictions, torch.Tensor) else predictions
    return [encode(prediction) for prediction in rows]


def encode(prediction: object) -> bytes:
    writer = _Writer()
    try:
        return json.dumps(writer.write(prediction)).encode() + b"\n" + writer.blocks.getvalue()
    except NotPlainError as error:
        raise InputError(
            f"a prediction holds {error}, which can't be sent to evaluate; use None, numbers, "
            "strings, bytes, lists, plain tuples, dicts, dense tensors and NumPy arrays of numbers "
            "or strings"
        ) from None


def decode(data: bytes) -> Any:
    stream = io.BytesIO(data)
    return _Reader(stream).read(json.loads(stream.readline()))


class _Writer(TreeWriter):
    def __init__(self) -> None:
        self.blocks = io.BytesIO()

    def put(self, data: bytes | memoryview) -> int:
        return self.blocks.write(data)


class _Reader(TreeReader):
    def __init__(self, blocks: io.BytesIO) -> None:
        self._blocks = blocks

    def take(self, block: int) -> bytearray:
        return bytearray(self._blocks.read(block))
