"""The benchmarks' recommender as a gradsum task."""

import torch
from torch import nn

import gradsum
from clicks import TABLE_STD, WIDTH, ClickLog, Dlrm, click_loss, local_table, starting_rows


class Recommender(gradsum.Task):
    def __init__(self, kind: str, rows: int) -> None:
        self._kind, self._rows = kind, rows
        self._log = ClickLog(rows)

    def model(self) -> nn.Module:
        if self._kind == "sharded":
            return Dlrm(gradsum.Embedding(self._rows, WIDTH, std=TABLE_STD))
        return Dlrm(local_table(starting_rows(self._rows), sparse=self._kind == "sparse"))

    def dataset(self, split: str) -> range | None:
        """A sample is just its index, so that `collate` can gather a batch at once."""
        return range(len(self._log)) if split == "train" else None

    def collate(self, samples: list[int]) -> list[torch.Tensor]:
        return self._log.batch(samples)

    def step(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return click_loss(model, batch)
