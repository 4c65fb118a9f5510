"""Tells three spirals apart. It evaluates averaged weights, and lowers the rate on a plateau."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import gradsum


class Averaged(nn.Module):
    """The average is part of the model, so it is in checkpoints and in the final weights."""

    def __init__(self, live: nn.Module) -> None:
        super().__init__()
        self.live = live
        self.average = copy.deepcopy(live).requires_grad_(False)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = (self.live if self.training else self.average)(points)
        return logits


class Classifier(gradsum.Task):
    checkpointed = ("plateau",)

    def __init__(self, lr: float, decay: float) -> None:
        self.lr, self.decay = lr, decay

    def model(self) -> nn.Module:
        hidden = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
        return Averaged(nn.Sequential(*hidden, nn.Linear(64, 3)))

    def dataset(self, split: str) -> TensorDataset:
        size, seed = (3000, 0) if split == "train" else (600, 1)
        generator = torch.Generator().manual_seed(seed)
        labels, radius = torch.arange(size) % 3, 3 * torch.rand(size, generator=generator)
        angle = 2 * radius + 2 * math.pi / 3 * labels + 0.4 * torch.randn(size, generator=generator)
        return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)

    def step(self, model: Averaged, batch: list[torch.Tensor]) -> gradsum.Output:
        points, labels = batch
        logits = model(points)
        return gradsum.Output(
            losses={"class": F.cross_entropy(logits, labels)},
            metrics={"accuracy": (logits.argmax(1) == labels).float()},
        )

    def configure_optimizers(self, model: Averaged) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(model.live.parameters(), lr=self.lr)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1)
        return optimizer

    def after_update(self, model: Averaged) -> None:
        for average, live in zip(model.average.parameters(), model.live.parameters(), strict=True):
            average.lerp_(live, 1 - self.decay)

    def after_evaluation(self, model: Averaged, results: dict[str, Any]) -> None:
        self.plateau.step(results["loss"])

    def save(self, model: Averaged, folder: Path) -> None:
        torch.save(model.average.state_dict(), folder / "average.pt")
