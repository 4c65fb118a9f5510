"""Tells three spirals apart. Put in your own model, data and loss, written as for one device."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import gradsum

ARMS = 3


class Spirals(gradsum.Task):
    def __init__(self, width: int) -> None:  # the job's `args`
        self.width = width

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(2, self.width),
            nn.ReLU(),
            nn.Linear(self.width, self.width),
            nn.ReLU(),
            nn.Linear(self.width, ARMS),
        )

    def dataset(self, split: str) -> TensorDataset:
        # Every worker must see the same samples, so these are drawn from a fixed seed.
        size, seed = (6000, 0) if split == "train" else (1000, 1)
        generator = torch.Generator().manual_seed(seed)
        labels = torch.randint(ARMS, (size,), generator=generator)
        radius = 0.1 + torch.rand(size, generator=generator)
        noise = 0.4 * torch.randn(size, generator=generator)
        angle = 2 * math.pi * (radius + labels / ARMS) + noise
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        return TensorDataset(points, labels)

    def step(self, model: nn.Module, batch: list[Tensor]) -> gradsum.Output:
        points, labels = batch
        logits = model(points)
        # A torch loss stays as it is. For a mean of your own, give a total and a count, which
        # gradsum adds up over all devices.
        right = (logits.argmax(dim=1) == labels).sum()
        return gradsum.Output(
            losses={"cross_entropy": functional.cross_entropy(logits, labels)},
            metrics={"accuracy": gradsum.Mean(right, len(labels))},
        )
