"""The benchmarks' models as a gradsum task, written as a user would."""

import torch
from torch import nn

import gradsum
from models import Samples, make_model, make_samples


class Classifier(gradsum.Task):
    def __init__(self, model: str, hidden: list[int]) -> None:
        self._name, self._hidden = model, hidden

    def model(self) -> nn.Module:
        return make_model(self._name, self._hidden)

    def dataset(self, split: str) -> Samples | None:
        return make_samples(self._name) if split == "train" else None

    def step(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, labels = batch
        return nn.functional.cross_entropy(model(inputs), labels)
