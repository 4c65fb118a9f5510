"""A line fit whose evaluation shows how its samples were batched and ordered."""

import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import gradsum


def points(size, seed):
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sum(1, keepdim=True), torch.arange(size))


class Evaluated(gradsum.Task):
    """`flipped` negates the evaluation's targets, so that training makes its loss worse."""

    def __init__(self, size=11, flipped=False):
        self.size, self.flipped = size, flipped

    def model(self):
        return nn.Linear(3, 1)

    def dataset(self, split):
        return points(12, 0) if split == "train" else points(self.size, 1)

    def step(self, model, batch):
        x, y, index = batch
        loss = F.mse_loss(model(x), -y if self.flipped and not model.training else y)
        metrics = {} if model.training else self.metrics(loss, index)
        return gradsum.Output(losses={"mse": loss}, metrics=metrics, predictions=index)

    def metrics(self, loss, index):
        return {}

    def evaluate(self, predictions):
        return {"in_order": float([int(each) for each in predictions] == list(range(self.size)))}


class PerBatch(Evaluated):
    def metrics(self, loss, index):
        return {
            "psnr": -10 * loss.log10(),
            "ratio": gradsum.Mean(index.sum(), index.max() + 1),
            "batches": gradsum.Sum(1),
        }


class LosesAWorker(Evaluated):
    """Logs each evaluated sample, and kills the first worker that reaches `fatal`."""

    def __init__(self, size, fatal):
        super().__init__(size)
        self.fatal = fatal

    def metrics(self, loss, index):
        if self.fatal in index and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with Path("seen.txt").open("a") as seen:
            seen.write("".join(f"{each}\n" for each in index.tolist()))
        return {}
