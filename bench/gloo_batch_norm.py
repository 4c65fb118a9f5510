"""BatchNorm on the whole batch's statistics for DDP on CPUs, where torch's SyncBatchNorm won't run.

Like that one, it makes one collective in forward and one in backward.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        layer: "GlooBatchNorm",
    ) -> torch.Tensor:
        mean, variance = torch.batch_norm_update_stats(inputs, None, None, 0)
        moments = torch.stack([mean, variance.addcmul(mean, mean)])
        dist.all_reduce(moments, group=layer.group)
        # The ranks have shares of one size.
        mean, square = moments / layer.group.size()
        variance = square.addcmul(mean, mean, value=-1)
        count = inputs.numel() // len(mean) * layer.group.size()
        layer.track(mean, variance * (count / (count - 1)))
        context.save_for_backward(inputs, weight, mean, variance)
        context.layer, context.count = layer, count
        return torch.native_batch_norm(inputs, weight, bias, mean, variance, False, 0, layer.eps)[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, mean, variance = context.saved_tensors
        eps = context.layer.eps
        direct, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradients[0], inputs, weight, mean, variance, None, None, False, eps, [True] * 3
        )
        sums = torch.stack([of_weight, of_bias])
        dist.all_reduce(sums, group=context.layer.group)
        scale, shift = sums * (weight * (variance + eps).rsqrt() / -context.count)
        indirect = torch.native_batch_norm(inputs, scale, shift, mean, variance, False, 0, eps)[0]
        return direct.add_(indirect), of_weight, of_bias, None


class GlooBatchNorm(nn.BatchNorm2d):
    def __init__(self, channels: int, group: dist.ProcessGroup) -> None:
        super().__init__(channels)
        self.group = group

    def track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        self.get_buffer("running_mean").lerp_(mean, self.momentum or 0)
        self.get_buffer("running_var").lerp_(variance, self.momentum or 0)
        self.get_buffer("num_batches_tracked").add_(1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = _Normalize.apply(inputs, self.weight, self.bias, self)  # type: ignore[no-untyped-call]
        return result


def synchronize_batch_norm(model: nn.Module) -> None:
    """Replaces the BatchNorm layers of a new model."""
    # With a group of their own, the sums don't wait behind DDP's buckets.
    group = dist.new_group()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, GlooBatchNorm(child.num_features, group))
