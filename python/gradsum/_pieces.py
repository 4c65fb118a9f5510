"""Puts together what the calls of a step have collected, as one call on the whole batch has it.

A call turns each value into a piece, which is plain data. In training, single numbers leave as
metrics instead, since only the whole batch's divisors make a mean loss exact.
"""

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsum._core import COLLECTED_PREFIX
from gradsum._errors import InputError
from gradsum._output import Mean, Sum
from gradsum._tree import DTYPES

# A kind, and what that kind needs.
Piece = tuple[Any, ...]


class ShapeMismatchError(InputError):
    """Tensors that can't be concatenated, as when each device pads to its own length."""


class PieceMaker:
    """For one call of the step."""

    def __init__(self, is_whole: bool, find_result: Callable[[object], Piece | None]) -> None:
        """`find_result` recognises what a metric object has returned in this call."""
        self._is_whole, self._find_result = is_whole, find_result
        self.numbers: dict[str, Any] = {}
        # The lengths of the tensors and lists, for the check that they add up.
        self.lengths: dict[str, Sum] = {}

    def make(self, value: Any, name: str, checks_length: bool = True) -> Piece:
        if result := self._find_result(value):
            return result
        if isinstance(value, Mapping):
            made = {k: self.make(v, f'{name}["{k}"]', checks_length) for k, v in value.items()}
            return "dict", made
        if isinstance(value, tuple):
            made = {i: self.make(v, f"{name}[{i}]", checks_length) for i, v in enumerate(value)}
            return "tuple", made, getattr(value, "_fields", None)
        if self._is_whole and isinstance(value, Mean | Sum):
            value = _value_of(value)
        on_device = any(isinstance(v, torch.Tensor) and not v.is_cpu for v in tree_leaves(value))
        if self._is_whole or value is None or isinstance(value, bool | str | bytes):
            return "same", value, on_device
        if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
            if checks_length:
                self.lengths[f"{COLLECTED_PREFIX}len({name})"] = Sum(len(value))
            return "rows", list(value) if isinstance(value, list) else value, on_device
        return self._number(value, COLLECTED_PREFIX + name, on_device)

    def make_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: str) -> Piece:
        """Their lengths need not add up, since a metric may ignore padding."""
        by_place = {
            i: self.make(v, f"argument {i + 1} of {call}", False) for i, v in enumerate(args)
        }
        by_name = {key: self.make(v, f"{key} of {call}", False) for key, v in kwargs.items()}
        return "tuple", {0: ("tuple", by_place, None), 1: ("dict", by_name)}, None

    def _number(self, value: Any, name: str, on_device: bool) -> Piece:
        if isinstance(value, torch.Tensor):
            is_sum = not value.is_floating_point() and value.dtype != torch.bool
            kind = str(value.dtype)
        else:
            is_sum = isinstance(value, int | np.integer)
            kind = "int" if is_sum else "float"
        self.numbers[name] = Sum(value) if is_sum else value
        return "number", (name, kind), on_device


class Joiner:
    """For one batch."""

    def __init__(self, numbers: Mapping[str, float], device: torch.device) -> None:
        self._numbers, self._device = numbers, device
        # What the metric objects return on the whole batch, by call.
        self.results: dict[str, Any] = {}

    def join(self, pieces: Sequence[Piece], name: str) -> Any:
        kind, first, *_ = pieces[0]
        if any(piece[0] != kind for piece in pieces):
            raise _differs(name)
        parts = [piece[1] for piece in pieces]
        if kind in ("dict", "tuple"):
            joined = {
                key: self.join([part[key] for part in parts if key in part], f"{name}[{key!r}]")
                for key in dict.fromkeys(key for part in parts for key in part)
            }
            if kind == "dict":
                return joined
            fields = pieces[0][2]
            return _named_tuple(fields)(*joined.values()) if fields else tuple(joined.values())
        if kind == "rows":
            value = _concatenated(parts, name)
        elif any(part != first for part in parts[1:]):
            raise _differs(name)
        elif kind == "result":
            call, key = first
            return self.results[call] if key is None else self.results[call][key]
        else:
            value = self._number(*first) if kind == "number" else first
        on_device = any(piece[2] for piece in pieces)
        return moved(value, self._device) if on_device else value

    def _number(self, name: str, kind: str) -> Any:
        number = self._numbers[name]
        if kind in DTYPES:
            return torch.tensor(number, dtype=torch.float64).to(DTYPES[kind])
        return round(number) if kind == "int" else number


def moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Collected", fields)


def _value_of(term: Mean | Sum) -> float:
    if isinstance(term, Sum):
        return float(term.total)
    divisor = max(float(term.count), term.floor) + term.eps
    return float(term.total) / divisor if divisor and term.count >= term.min_count else 0.0


def _concatenated(parts: list[Any], name: str) -> Any:
    if isinstance(parts[0], list):
        return [entry for part in parts for entry in part]
    if len({part.shape[1:] for part in parts}) > 1:
        shapes = " and ".join(dict.fromkeys(str(list(part.shape)) for part in parts))
        raise ShapeMismatchError(
            f"the step collects {name} with the shapes {shapes} on parts of one batch, which can't "
            "be concatenated.\nFix: make it a list with one entry for each sample"
        )
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)


def _differs(name: str) -> InputError:
    return InputError(
        f"the step collects {name} as one thing on a part of a batch, and as another on the next "
        "part.\nFix: make it a list with one entry for each sample"
    )
