"""The task of stored_runs/version_4, which must not change."""

import torch
from torch import nn

import gradsum


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2, dtype=torch.float64)
        self.phase = nn.Parameter(torch.full([2], 1 + 0.5j))

    def forward(self, x):
        return (self.linear(x.double()) * self.phase).abs()


class Recipe(gradsum.Task):
    checkpointed = ("schedule", "seen")

    def model(self):
        torch.manual_seed(4)
        return Net()

    def dataset(self, split):
        rng = torch.Generator().manual_seed(4)
        return list(torch.randn(12, 3, generator=rng)) if split == "train" else None

    def step(self, model, batch):
        return (model(batch) - batch[:, :2].abs()).square()

    def configure_optimizers(self, model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], gamma=0.5)
        self.seen, self.updates = {"total": torch.zeros(())}, 0
        return optimizer

    def after_update(self, model):
        self.schedule.step()
        self.updates += 1
        self.seen["total"] += self.updates
        model.linear.bias += 0.01 * self.seen["total"].item()
