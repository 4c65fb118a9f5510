"""Predicts whether a user clicks on an item. Its two tables live only on the shards."""

import torch
import torch.nn.functional as F
from click_log import click_log
from torch import nn
from torch.utils.data import TensorDataset

import gradsum


class ClickModel(nn.Module):
    def __init__(self, users: int, items: int, width: int) -> None:
        super().__init__()
        # A worker fetches just the rows that its samples name, however many there are in all.
        self.user_table = gradsum.Embedding(users, width, std=0.1)
        self.item_table = gradsum.Embedding(items, width, std=0.1)
        self.head = nn.Sequential(nn.Linear(2 * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, user_ids: torch.Tensor, item_ids: torch.Tensor) -> torch.Tensor:
        user, item = self.user_table(user_ids), self.item_table(item_ids)
        logits: torch.Tensor = (user * item).sum(1) + self.head(torch.cat([user, item], 1))[:, 0]
        return logits


class Recommender(gradsum.Task):
    def __init__(self, users: int, items: int, width: int, train_size: int, eval_size: int) -> None:
        self.users, self.items, self.width = users, items, width
        self.sizes = {"train": train_size, "eval": eval_size}

    def model(self) -> nn.Module:
        return ClickModel(self.users, self.items, self.width)

    def dataset(self, split: str) -> TensorDataset:
        return click_log(split, self.sizes[split], self.users, self.items)

    def step(self, model: nn.Module, batch: list[torch.Tensor]) -> gradsum.Output:
        user_ids, item_ids, clicked = batch
        logits = model(user_ids, item_ids)
        return gradsum.Output(
            losses={"click": F.binary_cross_entropy_with_logits(logits, clicked.float())},
            metrics={"accuracy": ((logits > 0) == clicked).float()},
        )
