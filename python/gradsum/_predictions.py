"""Predictions as bytes."""

from collections.abc import Mapping, Sized
from typing import Any

import torch

from gradsum._errors import InputError, type_name
from gradsum._plain_bytes import PLAIN_DATA, encode
from gradsum._tree import NotPlainError


def encode_predictions(predictions: Any, samples: int) -> list[bytes]:
    rule = "the task defines evaluate, so step must return a list of predictions, one per sample"
    if isinstance(predictions, Mapping | str | bytes) or not isinstance(predictions, Sized):
        raise InputError(f"{rule}, but it gave {type_name(predictions)}")
    if getattr(predictions, "ndim", None) == 0:
        raise InputError(f"{rule}, but it gave a scalar")
    if len(predictions) != samples:
        raise InputError(f"{rule}, but it gave {len(predictions)} for {samples} samples")
    rows: Any = predictions.cpu() if isinstance(predictions, torch.Tensor) else predictions
    try:
        return [encode(prediction) for prediction in rows]
    except NotPlainError as error:
        raise InputError(
            f"a prediction holds {error}, which can't be sent to evaluate; use {PLAIN_DATA}"
        ) from None
