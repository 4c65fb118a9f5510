"""What the PyTorch baseline trains: for a plan, the model, optimizer, data and loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.utils.data import default_collate

from clicks import ClickLog, Dlrm, click_loss, local_table, starting_rows
from gloo_batch_norm import synchronize_batch_norm
from models import compute_loss, make_model, make_samples, matching_loss


class Classification:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self._samples = make_samples(plan["model"])
        self.size = len(self._samples)

    def model(self) -> nn.Module:
        model = make_model(self._plan["model"], self._plan["hidden"])
        if self._plan["whole_batch_norm"]:
            synchronize_batch_norm(model)
        if self._plan["compiled"]:
            model.compile()
        return model

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=self._plan["lr"], fused=True)

    def batch(self, indices: Sequence[int]) -> list[torch.Tensor]:
        # As a DataLoader would, but without its overhead.
        batch: list[torch.Tensor] = default_collate([self._samples[i] for i in indices])
        return batch

    def loss(self, model: nn.Module, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        return compute_loss(model, batch)


class Matching(Classification):
    def loss(self, model: nn.Module, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        # Its backward sums over the ranks, which makes up for DDP's average.
        return matching_loss(torch.cat(all_gather(model(batch[0]))))  # type: ignore[no-untyped-call]


class Recommendation:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._lr, self._sparse = plan["lr"], plan["table"]["kind"] == "sparse"
        self._log = ClickLog(plan["table"]["rows"])
        self.size = len(self._log)
        # The trials' models share these, since there is neither time nor room to make more.
        self._rows = starting_rows(plan["table"]["rows"])

    def model(self) -> nn.Module:
        return Dlrm(local_table(self._rows, self._sparse))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        dense = dict(model.named_parameters())
        table = dense.pop("table.weight")
        groups: list[dict[str, Any]] = [
            {"params": list(dense.values()), "fused": True},
            {"params": [table], "fused": not self._sparse},  # That kernel takes only dense ones.
        ]
        return torch.optim.SGD(groups, lr=self._lr)

    def batch(self, indices: Sequence[int]) -> list[torch.Tensor]:
        return self._log.batch(indices)

    def loss(self, model: nn.Module, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        return click_loss(model, batch)


Problem = Classification | Recommendation


def make_problem(plan: dict[str, Any]) -> Problem:
    if plan["table"]:
        return Recommendation(plan)
    return Matching(plan) if plan["model"] == "towers" else Classification(plan)
