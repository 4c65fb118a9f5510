"""A tiny model whose step is all metrics, or whose evaluation is all predictions."""

from typing import Any

import torch
from torch import nn

import gradsum


class ManyMetrics(gradsum.Task):
    def __init__(self, size: int) -> None:
        self._size = size

    def model(self) -> nn.Module:
        return nn.Linear(4, 1)

    def dataset(self, split: str) -> torch.Tensor | None:
        return torch.randn(512, 4) if split == "train" else None

    def step(self, model: nn.Module, batch: torch.Tensor) -> gradsum.Output:
        squares = model(batch).square()
        total = float(squares.detach().sum())
        metrics = {f"class {i}": gradsum.Mean(total, len(batch)) for i in range(self._size)}
        return gradsum.Output({"loss": squares}, metrics=metrics)


class LargePredictions(ManyMetrics):
    """Has `size` predictions of 1 MB."""

    def dataset(self, split: str) -> torch.Tensor:
        return torch.randn(8 if split == "train" else self._size, 4)

    def step(self, model: nn.Module, batch: torch.Tensor) -> gradsum.Output:
        predictions = None if model.training else torch.zeros(len(batch), 250_000)
        return gradsum.Output({"loss": model(batch).square()}, predictions=predictions)

    def evaluate(self, predictions: list[Any]) -> dict[str, float]:
        return {"count": len(predictions)}
