"""A job that lasts for as long as a test wants to look at it."""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import gradsum

# Text that would break a label, a line or a terminal if it were not escaped.
AWKWARD_NAME = 'mean "abs"\\\n\x1b[2J é'


class Watched(gradsum.Task):
    """Steps are slow while the file `brake` exists."""

    def __init__(self, brake):
        self.brake = Path(brake)

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def dataset(self, split):
        size = 48 if split == "train" else 10
        points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        return [(point, point.sum(0, keepdim=True)) for point in points]

    def step(self, model, batch):
        if self.brake.exists():
            time.sleep(0.25)
        errors = model(batch[0]) - batch[1]
        return gradsum.Output(
            losses={"squares": errors.square()}, metrics={AWKWARD_NAME: errors.abs()}
        )

    def plain_loss(self, model, samples):
        points, targets = default_collate(samples)
        return F.mse_loss(model(points), targets)

    def plain_evaluation(self, model, samples):
        return {"loss": self.plain_loss(model, samples).item()}


def settings(brake):
    """800 steps, which the brake stretches over more than three minutes."""
    return {
        "args": {"brake": str(brake)},
        "batch_size": 12,
        "epochs": 200,
        "optimizer": {"name": "sgd", "lr": 0.01},
    }
