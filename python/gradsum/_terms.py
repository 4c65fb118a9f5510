"""Expands what step returned into totals and counts, without waiting for the device."""

import enum
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsum._errors import InputError, type_name
from gradsum._output import Mean, Output, Sum


class Form(enum.IntEnum):
    MEAN = 0
    SUM = 1
    SCALAR = 2


class Term(NamedTuple):
    """As in worker/task/step_result.h. The C++ binding reads the fields by position."""

    form: Form
    total: torch.Tensor | float
    count: torch.Tensor | float  # type: ignore[assignment]  # hides tuple.count
    weight: float = 1.0
    floor: float = 0.0
    eps: float = 0.0
    min_count: float = 0.0


def as_output(result: object, method: str = "step", name: str = "loss") -> Output:
    """A bare loss gets the `name`."""
    if isinstance(result, Output):
        return result
    if isinstance(result, torch.Tensor | Mean | Sum | int | float):
        return Output(losses={name: result})
    raise InputError(
        f"the task's {method} returned {type_name(result)}; "
        'return a tensor, or gradsum.Output(losses={"name": ...})'
    )


def expand_terms(terms: object, kind: str, samples: int) -> dict[str, Term]:
    """`kind` is "losses" or "metrics"."""
    given = named(terms, f"the Output's {kind}")
    return {name: _expand(term, f'{kind}["{name}"]', samples) for name, term in given.items()}


def named_numbers(result: object, method: str) -> dict[str, float]:
    """Check and convert the result of the task's `counts` or `evaluate`."""
    numbers = {}
    for name, value in named(result, f"the result of the task's {method}").items():
        number = _number(value, f'"{name}" from the task\'s {method}')
        numbers[name] = float(number.detach() if isinstance(number, torch.Tensor) else number)
    return numbers


def named(values: object, what: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise InputError(f"{what} must be a dict with names as keys, not {type_name(values)}")
    for name in values:
        if not isinstance(name, str) or not name:
            raise InputError(f"{what} must have names as keys, not {name!r}")
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"{what} has the name {name!a}, which is not valid Unicode")
    return values


def _expand(term: Any, what: str, samples: int) -> Term:
    if isinstance(term, Sum):
        total = _number(term.total, f"the total of {what}")
        return Term(Form.SUM, total, 0.0, _setting(term, "weight", what))
    if isinstance(term, Mean):
        count = _number(term.count, f"the count of {what}")
        return Term(
            Form.MEAN,
            _number(term.total, f"the total of {what}"),
            count.detach() if isinstance(count, torch.Tensor) else count,
            weight=_setting(term, "weight", what),
            floor=_setting(term, "floor", what),
            eps=_setting(term, "eps", what),
            min_count=_setting(term, "min_count", what),
        )
    if isinstance(term, np.ndarray):
        term = torch.from_numpy(term.astype(np.float64))
    if isinstance(term, torch.Tensor) and term.dim() > 0:
        return Term(Form.MEAN, term.sum(dtype=_wide_dtype(term, what)), float(term.numel()))
    return Term(Form.SCALAR, _number(term, what), float(samples))


def _number(value: Any, what: str) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.dim() == 0:
        return value
    if isinstance(value, Real | np.bool_):
        return float(value)
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise InputError(f"{what} must be a number or a tensor, not {type_name(value)}")
    if any(size != 1 for size in value.shape):
        raise InputError(
            f"{what} has the shape {list(value.shape)}, but must be one number; sum it"
        )
    if isinstance(value, np.ndarray):
        return float(value.item())
    return value.to(_wide_dtype(value, what))


def _wide_dtype(tensor: torch.Tensor, what: str) -> torch.dtype:
    """The dtype in which sums of `tensor` neither overflow nor lose their small parts."""
    if tensor.is_complex():
        raise InputError(f"{what} is complex, but must be real")
    is_integer = not tensor.is_floating_point() and tensor.dtype != torch.bool
    return torch.float64 if is_integer or tensor.dtype == torch.float64 else torch.float32


def _setting(term: Mean | Sum, name: str, what: str) -> float:
    value = getattr(term, name)
    if not isinstance(value, Real):
        advice = "; multiply the total by a tensor instead" if name == "weight" else ""
        raise InputError(f"the {name} of {what} must be a number, not {type_name(value)}{advice}")
    return float(value)
