"""Predictions as bytes. They cross the network, so reading them must run no code, as pickle would.

The format is a JSON tree, a newline, and the raw bytes of the tree's arrays in order. In the tree,
anything but None, a bool, a number or a string is a list that starts with a tag.
"""

import io
import json
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch

from gradsum._errors import InputError, type_name
from gradsum._tensor_bytes import bytes_of, from_bytes

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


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
    arrays = io.BytesIO()
    return json.dumps(_to_tree(prediction, arrays)).encode() + b"\n" + arrays.getvalue()


def decode(data: bytes) -> Any:
    stream = io.BytesIO(data)
    return _from_tree(json.loads(stream.readline()), stream)


def _to_tree(value: Any, arrays: io.BytesIO) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return [type(value).__name__, *(_to_tree(entry, arrays) for entry in value)]
    if isinstance(value, dict):
        return ["dict", *(_to_tree(part, arrays) for item in value.items() for part in item)]
    if type(value) is bytes:
        return ["bytes", arrays.write(value)]
    if type(value) is torch.Size:
        return ["size", *value]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        # A copy, since memory that NumPy has seen can never be resized.
        dense = value.detach().clone(memory_format=torch.contiguous_format)
        flat = dense.as_strided([value.numel()], [1])
        return ["tensor", arrays.write(bytes_of(flat)), str(value.dtype), list(value.shape)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        tag, array = "array" if isinstance(value, np.ndarray) else "scalar", np.asarray(value)
        return [tag, arrays.write(array.tobytes()), array.dtype.str, list(array.shape)]
    raise InputError(
        f"a prediction holds {type_name(value)}, which can't be sent to evaluate; use None, "
        "numbers, strings, bytes, lists, plain tuples, dicts, dense tensors and NumPy arrays of "
        "numbers or strings"
    )


def _from_tree(tree: Any, arrays: io.BytesIO) -> Any:
    match tree:
        case ["list", *entries]:
            return [_from_tree(entry, arrays) for entry in entries]
        case ["tuple", *entries]:
            return tuple(_from_tree(entry, arrays) for entry in entries)
        case ["dict", *entries]:
            parts = [_from_tree(entry, arrays) for entry in entries]
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case ["bytes", size]:
            return arrays.read(size)
        case ["size", *sizes]:
            return torch.Size(sizes)
        case ["tensor", size, dtype, shape]:
            return from_bytes(bytearray(arrays.read(size)), _DTYPES[dtype]).reshape(shape)
        case ["array" | "scalar" as tag, size, dtype, shape]:
            array = np.frombuffer(bytearray(arrays.read(size)), dtype).reshape(shape)
            return array if tag == "array" else array[()]
        case list() | dict():
            raise ValueError("a prediction arrived damaged")
    return tree
