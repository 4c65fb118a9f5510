"""A small regression, and variants that each add one difficulty."""

import random
import time
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import gradsum


class Points:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        point = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return self.transform(point, index), point.sum(0, keepdim=True) + 3, index


class Regression(gradsum.Task):
    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def dataset(self, split):
        return Points(self.transform) if split == "train" else None

    def transform(self, point, index):
        return point

    def step(self, model, batch):
        points, targets, _ = batch
        return (model(points).float() - targets).square()

    def plain_loss(self, model, samples):
        points, targets, _ = default_collate(samples)
        return F.mse_loss(model(points).float(), targets)


class Noisy(Regression):
    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def transform(self, point, index):
        shift = hash(str(index)) % 3  # as arbitrary as the order of a set of names
        return point + 0.1 * (torch.randn(4) + np.random.normal() + random.random() + shift)

    def collate(self, samples):
        points, targets, indices = super().collate(samples)
        return points * (1 + 0.1 * torch.rand(())), targets, indices


class HiddenDivisor(Regression):
    def step(self, model, batch):
        points, _, indices = batch
        logits = model[0](points)
        loss = F.cross_entropy(logits, indices % 8, weight=torch.arange(1.0, 9.0) ** 2)
        return gradsum.Output(losses={"weighted": loss})


class ChangesParameter(Regression):
    def step(self, model, batch):
        with torch.no_grad():
            model[2].bias.add_(batch[0].mean())
        return super().step(model, batch)


class Slow(Regression):
    def step(self, model, batch):
        time.sleep(0.05)
        return super().step(model, batch)


class Faulty(Regression):
    """Fails on sample 13, in a model whose other devices wait for it in BatchNorm."""

    def __init__(self, place):
        self.place = place

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def transform(self, point, index):
        if self.place == "sample" and index == 13:
            fail()
        return point

    def step(self, model, batch):
        faulty = 13 in batch[2]
        if faulty and self.place == "forward":
            fail()
        errors = super().step(model, batch)
        if faulty and self.place == "backward":
            errors.register_hook(lambda _: fail())
        return errors


def fail():
    raise ValueError("the planted fault")


class Hungry(Regression):
    """Fails as CUDA's allocator does, also if a failed pass's activations are still alive."""

    def __init__(self, room):
        self.room = room
        self.alive = weakref.WeakSet()

    def step(self, model, batch):
        activations = batch[0].clone()
        self.alive.add(activations)
        if sum(len(tensor) for tensor in self.alive) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().step(model, batch)
