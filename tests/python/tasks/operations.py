"""A small regression that a test can disturb through files in its folder."""

import concurrent.futures
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import gradsum


class Line(gradsum.Task):
    def __init__(self, bad_samples=(), blows_up_at=None, factor=1e30, frozen_mib=0):
        self.bad_samples, self.blows_up_at = bad_samples, blows_up_at
        self.factor, self.frozen_mib = factor, frozen_mib

    def model(self):
        model = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
        if self.frozen_mib:
            model.backbone = nn.Parameter(torch.rand(self.frozen_mib << 18), requires_grad=False)
            model.register_buffer("calls", torch.zeros(()))
        return model

    def dataset(self, split):
        size = 32 if split == "train" else 6
        points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        points[list(self.bad_samples) if split == "train" else []] = torch.nan
        # A test gives one worker other data.
        sign = -1 if os.environ.get("ODD_DATA") == split else 1
        return [(point, sign * point.sum(0, keepdim=True)) for point in points]

    def errors(self, model, points, targets):
        if self.frozen_mib:
            model.calls += model.training
            points = points * model.backbone[-4:]
        return model.head(model.body(points)) - targets

    def step(self, model, batch):
        return self.errors(model, *batch).square()

    def lr_factor(self, step):
        return self.factor if step + 1 == self.blows_up_at else 1

    def plain_loss(self, model, samples):
        errors = self.errors(model, *default_collate(samples))
        return F.mse_loss(errors, torch.zeros_like(errors))


class Gated(Line):
    """Each process that trains waits in its third step or later while the file `gate` exists."""

    def __init__(self, forks=False, **args):
        super().__init__(**args)
        self.calls = 0
        if forks:
            self.pool = concurrent.futures.ProcessPoolExecutor(1)
            self.pool.submit(abs, 1).result()
            Path(f"task-{os.getpid()}").touch()

    def step(self, model, batch):
        self.calls += 1
        while self.calls >= 3 and model.training and Path("gate").exists():
            Path("waiting").touch()
            time.sleep(0.02)
        return super().step(model, batch)


class Hangs(Line):
    """In the worker that has HANG_IN set, that part of the task never returns."""

    def hang_in(self, place):
        if os.environ.get("HANG_IN") == place:
            Path("hanging").touch()
            time.sleep(3600)

    def collate(self, samples):
        self.hang_in("collate")
        return super().collate(samples)

    def lr_factor(self, step):
        if step >= 2:
            self.hang_in("train")
        return 1

    def step(self, model, batch):
        if not model.training:
            time.sleep(float(os.environ.get("SECONDS_PER_EVALUATION_PASS", 0)))
        return super().step(model, batch)


class Unseeded(Line):
    """Its inputs differ at each reading, its samples name their own files, and floats may round."""

    def dataset(self, split):
        return self if split == "train" else None

    def __len__(self):
        return 32

    def __getitem__(self, index):
        noise = np.random.default_rng().normal(size=4).astype(np.float32)
        target = (index + 1) * (1 + float(os.environ.get("ROUNDING", 0))) / 32
        with_time = torch.tensor([target, 1.7e9])
        return noise, with_time, f"{os.environ.get('DATA_ROOT', '/data')}/{index}.npy"

    def step(self, model, batch):
        return super().step(model, (batch[0], batch[1][:, :1]))


class SteppedScheduler(Line):
    def lr_factor(self, step):
        self.factor *= 0.5
        return self.factor / 1e30


class HugeInput(Line):
    def model(self):
        return nn.ModuleDict({"body": nn.BatchNorm1d(4), "head": nn.Linear(4, 1)})

    def dataset(self, split):
        samples = super().dataset(split)
        samples[3][0][0] = 1e30
        return samples if split == "train" else None
