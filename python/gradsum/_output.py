"""What a task's step returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Mean:
    """A ratio over the whole batch. `total` and `count` are sums over this call's samples.

    With S and C their sums over the whole batch, the value is S / (max(C, floor) + eps). It is 0,
    with zero gradients, where that divisor is 0 or C is under `min_count`. The count carries no
    gradient. All calls must agree on the keyword settings.
    """

    total: Tensor | float
    count: Tensor | float
    _: KW_ONLY
    weight: float = 1.0
    floor: float = 0.0
    eps: float = 0.0
    min_count: float = 0.0


@dataclass(frozen=True, eq=False)
class Sum:
    """The sum of `total` over the whole batch."""

    total: Tensor | float
    _: KW_ONLY
    weight: float = 1.0


@dataclass(eq=False)
class Output:
    """The loss is the sum of weight * value over `losses`. A name left out adds nothing.

    In place of a Mean, a tensor with dimensions is the mean of all its elements, and a scalar
    tensor or a number is a mean over this call's samples.

    `predictions` has one entry for each sample and reaches Task.evaluate. An entry is made of None,
    numbers, strings, bytes, lists, tuples, dicts, tensors and NumPy arrays.
    """

    losses: Mapping[str, Mean | Sum | Tensor | float] = field(default_factory=dict)
    metrics: Mapping[str, Mean | Sum | Tensor | float] = field(default_factory=dict)
    predictions: Sequence[Any] | Tensor | None = None
