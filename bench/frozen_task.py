"""A small head beside a frozen backbone that is never run, so that a step is all overhead."""

import torch
from torch import nn

import gradsum


class FrozenBackbone(gradsum.Task):
    def __init__(self, layers: int, width: int) -> None:
        self._layers, self._width = layers, width

    def model(self) -> nn.Module:
        backbone = nn.Sequential(
            *(nn.Linear(self._width, self._width) for _ in range(self._layers))
        )
        return nn.ModuleDict({"backbone": backbone.requires_grad_(False), "head": nn.Linear(8, 4)})

    def dataset(self, split: str) -> torch.Tensor | None:
        return torch.randn(8192, 8) if split == "train" else None

    def step(self, model: nn.ModuleDict, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model["head"](batch), batch[:, :4].argmax(1))
