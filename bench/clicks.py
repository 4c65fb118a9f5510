"""The recommender that gradsum and its baselines both train: a small DLRM on Criteo-like data.

A sample has 13 numbers and 26 ids. Each id's field has an equal part of one table.
"""

import math
from collections.abc import Sequence

import torch
from torch import nn

NUMBERS, FIELDS, WIDTH = 13, 26, 64
TABLE_STD = 0.05
_SAMPLES = 262_144
# A prime, which scatters the popular ids over their field as hashing them would.
_SCATTER = 2_654_435_761


class ClickLog:
    """Ids follow Zipf's law. The labels are random, since only time and memory are measured."""

    def __init__(self, rows: int) -> None:
        generator = torch.Generator().manual_seed(0)
        field_rows = rows // FIELDS
        draws = torch.rand(_SAMPLES, FIELDS, generator=generator)
        ranks = draws.mul_(math.log(field_rows + 1)).exp_().long()
        self._ids = ranks.mul_(_SCATTER).remainder_(field_rows)
        self._ids += torch.arange(FIELDS) * field_rows
        self._numbers = torch.randn(_SAMPLES, NUMBERS, generator=generator)
        self._clicked = (torch.rand(_SAMPLES, generator=generator) < 0.25).float()

    def __len__(self) -> int:
        return _SAMPLES

    def batch(self, indices: Sequence[int]) -> list[torch.Tensor]:
        chosen = torch.tensor(indices)
        return [
            field.index_select(0, chosen) for field in (self._numbers, self._ids, self._clicked)
        ]

    def distinct_ids(self, batch_size: int) -> float:
        """How many rows a batch touches, on average."""
        batches = self._ids[: 8 * batch_size].view(8, -1)
        return sum(len(set(ids.tolist())) for ids in batches) / len(batches)


class Dlrm(nn.Module):
    """An MLP on the dot products of all pairs of features."""

    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table = table
        self.bottom = nn.Sequential(
            nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, WIDTH), nn.ReLU()
        )
        first, second = torch.triu_indices(FIELDS + 1, FIELDS + 1, offset=1)
        self._pairs = first * (FIELDS + 1) + second
        self.top = nn.Sequential(
            nn.Linear(WIDTH + len(self._pairs), 128),
            nn.ReLU(),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(numbers)
        features = torch.cat([bottom[:, None], self.table(ids)], 1)
        products = (features @ features.mT).flatten(1).index_select(1, self._pairs)
        logits: torch.Tensor = self.top(torch.cat([bottom, products], 1))
        return logits[:, 0]


def starting_rows(rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.empty(rows, WIDTH).normal_(std=TABLE_STD, generator=generator)


def local_table(rows: torch.Tensor, sparse: bool) -> nn.Embedding:
    """It trains `rows` in place."""
    return nn.Embedding(len(rows), WIDTH, sparse=sparse, _weight=rows)


def click_loss(model: nn.Module, batch: Sequence[torch.Tensor]) -> torch.Tensor:
    numbers, ids, clicked = batch
    return nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), clicked)
