"""One weight vector that is drawn towards each sample. Every float operation in it is known."""

import time

import torch
from torch import nn

import gradsum

SIZE = 700


def make_samples():
    samples = torch.randn(9, SIZE, generator=torch.Generator().manual_seed(0))
    samples[3, 300] = torch.nan
    return list(samples * torch.logspace(-3, 1, SIZE))


class Targets(gradsum.Task):
    def model(self):
        return nn.ParameterDict({"weight": torch.linspace(-1, 1, SIZE)})

    def dataset(self, split):
        return make_samples() if split == "train" else None

    def step(self, model, batch):
        return gradsum.Mean((model.weight - batch).square().sum(), len(batch))


class SlowToLoad(Targets):
    def dataset(self, split):
        return self if split == "train" else None

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.zeros(SIZE)


class RarelyMasked(Targets):
    """Every batch of 4 has a count of 4, but for one that comes after a long run of them."""

    def model(self):
        # The last layer's weights are loaded early, while the first's are still on the way.
        return nn.Sequential(nn.Linear(SIZE, 1), nn.Linear(1, 1))

    def dataset(self, split):
        samples = torch.randn(63, SIZE, generator=torch.Generator().manual_seed(0))
        return [(x, i != 49) for i, x in enumerate(samples)] if split == "train" else None

    def step(self, model, batch):
        targets, counted = batch
        errors = (model(targets / 10) - 1).square()
        return gradsum.Output(losses={"error": gradsum.Mean(errors[counted].sum(), counted.sum())})

    def plain_loss(self, model, samples):
        targets = torch.stack([x for x, counted in samples if counted])
        return (model(targets / 10) - 1).square().mean()
