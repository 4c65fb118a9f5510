"""A tiny model on an endless stream of numbers, so that reading is most of the work."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import IterableDataset

import gradsum


class Numbers(IterableDataset[torch.Tensor]):
    given = 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            self.given += 1
            yield torch.arange(self.given, self.given + 8).sin()


class ResumableNumbers(Numbers):
    def state_dict(self) -> dict[str, int]:
        return {"given": self.given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.given = state["given"]


class Streaming(gradsum.Task):
    def __init__(self, has_state: bool) -> None:
        self._has_state = has_state

    def model(self) -> nn.Module:
        return nn.Linear(7, 1)

    def dataset(self, split: str) -> Numbers | None:
        if split == "eval":
            return None
        return ResumableNumbers() if self._has_state else Numbers()

    def step(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(batch[:, :7]), batch[:, 7:])
