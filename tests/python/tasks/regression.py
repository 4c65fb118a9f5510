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


class Slow(Regression):
    def step(self, model, batch):
        time.sleep(0.05)
        return super().step(model, batch)


class Normed(Slow):
    def model(self):
        return nn.Sequential(nn.BatchNorm1d(4), *super().model())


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


class Summed(Regression):
    """In fp16, the gradient of the last bias overflows with no loss scale at all."""

    def step(self, model, batch):
        return gradsum.Sum(super().step(model, batch).sum(), weight=4096)

    def plain_loss(self, model, samples):
        return 4096 * len(samples) * super().plain_loss(model, samples)


class Probabilities(Regression):
    def step(self, model, batch):
        chances = model(batch[0]).sigmoid()
        return F.binary_cross_entropy(chances, torch.ones_like(chances))


class Unrepeatable(Regression):
    """put_ has no deterministic kernel on any device."""

    def step(self, model, batch):
        points, _, indices = batch
        points.clone().put_(indices[:1] % 4, points[0, :1])
        return super().step(model, batch)


class Greedy(Regression):
    """With more than 3 samples it asks too much of the allocator, or fails as cuBLAS does."""

    def __init__(self, way):
        self.way = way

    def step(self, model, batch):
        if len(batch[0]) > 3 and self.way == "allocator":
            batch[0].new_empty(1 << 42)
        if len(batch[0]) > 3:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")
        return super().step(model, batch)


class Compiled(Regression):
    """Writes down the input shapes of each graph that torch.compile makes."""

    def model(self):
        def note(graph, inputs):
            with (self.folder / "graphs").open("a") as file:
                print([list(t.shape) for t in inputs if type(t) is torch.Tensor], file=file)
            return graph

        self.compiled = torch.compile(lambda model, points: model(points), backend=note)
        return super().model()

    def step(self, model, batch):
        return F.mse_loss(self.compiled(model, batch[0]), batch[1])


class Reduced(Regression):
    """Asks for less precision in fp32 products, and is wide enough for oneDNN to give it."""

    def __init__(self, precision):
        torch.set_float32_matmul_precision(precision)

    def model(self):
        return nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 1))

    def step(self, model, batch):
        matmuls = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
        now = [torch.get_float32_matmul_precision(), *(each.fp32_precision for each in matmuls)]
        (self.folder / "precisions").write_text(" ".join(now))
        return super().step(model, batch)


class Patient(Regression):
    """Collates a batch of 4 only once the steps before it have committed."""

    def collate(self, samples):
        log, deadline = self.folder / "run/metrics.jsonl", time.monotonic() + 60
        steps_before = samples[0][2] // 4
        while steps_before and not (log.exists() and log.read_text().count("\n") >= steps_before):
            assert time.monotonic() < deadline, "the report waits for the next batch"
            time.sleep(0.01)
        return super().collate(samples)
