"""The task of stored_runs/version_3, which must not change."""

import torch
from stored import Net, Stored
from torch import nn


class WithBackbone(Net):
    def __init__(self):
        super().__init__(unfreezes=False)
        self.backbone = nn.Parameter(torch.full([1 << 20], 0.5), requires_grad=False)

    def forward(self, x):
        return super().forward(x * self.backbone[-3:])


class Frozen(Stored):
    def model(self):
        return WithBackbone()
