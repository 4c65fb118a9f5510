"""What a task's step returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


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

    @classmethod
    def of(
        cls,
        mean: Tensor | float,
        count: Tensor | float,
        *,
        weight: float = 1.0,
        floor: float = 0.0,
        eps: float = 0.0,
        min_count: float = 0.0,
    ) -> Mean:
        """For a `mean` that the step has already divided by max(count, floor) + eps.

        Where that divisor is 0, the mean may be NaN. Reading the count waits for a GPU.
        """
        number = float(count.detach() if hasattr(count, "detach") else count)
        divisor = max(number, floor) + eps
        # A total in half precision could overflow.
        given: Any = mean
        wide = (
            given.float() if hasattr(given, "element_size") and given.element_size() < 4 else mean
        )
        total = wide * divisor if divisor else 0.0
        return cls(total, number, weight=weight, floor=floor, eps=eps, min_count=min_count)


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
    tensor or a number is a weighted sum of torch's mean losses and of means over the samples.

    `predictions` has one entry for each sample and reaches Task.evaluate. An entry is made of None,
    numbers, strings, bytes, lists, tuples, dicts, tensors and NumPy arrays.

    `gather` is for Task.batch_loss. Each value is a tensor with one row for each sample, or a list
    with one entry for each, which is made as a prediction is.

    `collect` is for gradsum.collected(). Tensors and lists are concatenated over the batch, an
    integer is added up, a float is taken as a metric is, and dicts and tuples may hold all these.

    A metric may also be a torchmetrics object, or the tensor that a call of one has returned.
    """

    losses: Mapping[str, Mean | Sum | Tensor | float] = field(default_factory=dict)
    metrics: Mapping[str, Mean | Sum | Tensor | float | nn.Module] = field(default_factory=dict)
    predictions: Sequence[Any] | Tensor | None = None
    gather: Mapping[str, Tensor | Sequence[Any]] = field(default_factory=dict)
    collect: Mapping[str, Any] = field(default_factory=dict)
