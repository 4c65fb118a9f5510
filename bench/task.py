"""The benchmarks' models as a gradsum task, written as a user would."""

from typing import Any

import torch
from torch import nn

import gradsum
from models import Samples, compute_loss, make_model, make_samples, matching_loss


class Classifier(gradsum.Task):
    def __init__(self, model: str, hidden: list[int], compiled: bool = False) -> None:
        self._name, self._hidden, self._compiled = model, hidden, compiled

    def model(self) -> nn.Module:
        model = make_model(self._name, self._hidden)
        if self._compiled:
            model.compile()
        return model

    def dataset(self, split: str) -> Samples | None:
        return make_samples(self._name) if split == "train" else None

    def step(self, model: nn.Module, batch: list[torch.Tensor]) -> gradsum.Output | torch.Tensor:
        return compute_loss(model, batch)


class Matcher(Classifier):
    def step(self, model: nn.Module, batch: list[torch.Tensor]) -> gradsum.Output:
        return gradsum.Output(gather={"embeddings": model(batch[0])})

    def batch_loss(self, model: nn.Module, gathered: dict[str, Any]) -> torch.Tensor:
        return matching_loss(gathered["embeddings"])
