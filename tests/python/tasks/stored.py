"""The tasks of the runs in stored_runs/, which must not change."""

import torch
from torch import nn
from torch.utils.data import default_collate

import gradsum


class Net(nn.Module):
    def __init__(self, unfreezes):
        super().__init__()
        self.body, self.head = nn.Linear(3, 4).requires_grad_(not unfreezes), nn.Linear(4, 1)
        self.unfreezes, self.calls = unfreezes, 0

    def forward(self, x):
        if self.unfreezes:
            self.calls += 1
            self.body.requires_grad_(self.calls > 1)
        return self.head(self.body(x).tanh()) * (1 + self.calls / 10)


class Stored(gradsum.Task):
    def __init__(self, compiled=False, unfreezes=False):
        self.compiled, self.unfreezes = compiled, unfreezes

    def model(self):
        net = Net(self.unfreezes)
        return torch.compile(net, backend="eager") if self.compiled else net

    def dataset(self, split):
        points = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
        return list(points) if split == "train" else None

    def step(self, model, x):
        return (model(x) - x[:, :1]).square()

    def plain_loss(self, model, samples):
        return self.step(model, default_collate(samples)).mean()
