"""Models whose forward changes more than ordinary buffers, or that gradsum must refuse."""

import copy
import os

import torch
from torch import nn
from torch.utils.data import default_collate

import gradsum


class Points(gradsum.Task):
    def model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def dataset(self, split):
        points = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
        return list(points) if split == "train" else None

    def step(self, model, points):
        return (model(points) - points).square()

    def plain_loss(self, model, samples):
        return self.step(model.train(), default_collate(samples)).mean()


class Table(nn.Module):
    """Grows on demand, as a rotary table does."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("cosines", None, persistent=False)

    def forward(self, length):
        if length > self.length:
            self.length, self.cosines = length, torch.arange(length).cos()
        return self.cosines[length - 1]


class Distilled(nn.Module):
    def __init__(self, student):
        super().__init__()
        self.student, self.teacher = student, copy.deepcopy(student).requires_grad_(False)
        self.left, self.right = map(nn.Parameter, torch.randn(4, 8).chunk(2, dim=1))
        self.table = Table()
        self.register_buffer("age", torch.zeros(()), persistent=False)

    def forward(self, points):
        if self.training:
            self.age.data += 1
            for own, other in zip(
                self.teacher.parameters(), self.student.parameters(), strict=True
            ):
                own.data.mul_(0.5).add_(other.data, alpha=0.5)
        points = points.clone().requires_grad_()
        outputs = self.student(points) @ self.left + self.table(int(self.age) + 1)
        (slope,) = torch.autograd.grad(outputs.sum(), points, create_graph=True)
        return (outputs - self.teacher(points) @ self.right).square() + slope.square()


class Distillation(Points):
    def model(self):
        model = Distilled(super().model()).eval()
        model.student[2] = nn.Linear(4, 4)
        model.teacher.load_state_dict(model.student.state_dict())
        return model

    def step(self, model, points):
        return model(points)


class StrayGradients(Points):
    def step(self, model, points):
        model(points).sum().backward()
        model.zero_grad()
        return super().step(model, points)


class TiedByStorage(Points):
    def model(self):
        model = super().model()
        model[2].weight = nn.Parameter(model[0].weight.t())
        return model


class PartlyCounted(Points):
    def counts(self, points):
        return {"fit": points.numel()}

    def step(self, model, points):
        errors = super().step(model, points)
        return gradsum.Output(losses={"fit": errors, "mean": errors.mean()})


class LargeStatistic(Points):
    """Its change takes 8 bytes an element in groups."""

    def model(self):
        model = super().model()
        model.register_buffer("running_mean", torch.zeros(32 << 20))
        return model

    def step(self, model, points):
        model.running_mean[0] += 1
        return super().step(model, points)


class LargePredictions(Points):
    def __init__(self, mebibytes, samples):
        self.bytes, self.samples = mebibytes << 20, samples

    def dataset(self, split):
        return [torch.full([4], float(index)) for index in range(self.samples)]

    def step(self, model, points):
        predictions = None if model.training else [bytes([int(p[0])]) * self.bytes for p in points]
        losses = {"fit": super().step(model, points)}
        return gradsum.Output(losses=losses, predictions=predictions)

    def evaluate(self, predictions):
        return {"right": sum(p == bytes([i]) * self.bytes for i, p in enumerate(predictions))}


class Aborts(Points):
    def step(self, model, points):
        os.abort()
