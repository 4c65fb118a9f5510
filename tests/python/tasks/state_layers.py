"""Layers that keep state, and tasks for the small tagging problem that have one each."""

import copy

import torch
from tagging import Tagging
from torch import nn
from torch.nn import functional

import gradsum


class Counting(nn.Module):
    """Fades in over its calls, which a Python int counts. It also keeps by-products."""

    def __init__(self):
        super().__init__()
        self.calls, self.rows, self.last = 0, 0, None

    def forward(self, x):
        self.calls += self.training
        self.rows, self.last = len(x), x * min(self.calls / 4, 1)
        return self.last


class CountingInABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls.data += self.training
        return x * (self.calls / 4).clamp(max=1)


class CountingInExtraState(Counting):
    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


class Pruned(nn.Linear):
    """Works a mask out from its weights in every third step."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("mask", torch.ones(6, 6), persistent=False)

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps % 3 == 2:
            self.mask = (self.weight.detach().abs() > 0.02 * self.steps).float()
        return functional.linear(x, self.weight * self.mask, self.bias)


class Cached(nn.Module):
    """Its table grows to fit the call."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), x.new_full([len(x), 1, 1], 0.5)
        return x * self.table[: len(x)]


class CachedOnTheCpu(nn.Module):
    """Rebuilds its table without naming a device."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(0, 1), persistent=False)

    def forward(self, x):
        if x.shape[1] > len(self.table):
            self.table = torch.arange(x.shape[1])[:, None].cos()
        return x * self.table


class Taught(nn.Module):
    """Its teacher follows in every third step, through `.data`."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(6, 6)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps % 3 == 0:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.5)
            self.teacher.bias.data = self.student.bias.data.clone()
        return self.student(x) + self.teacher(x.detach())


class Folding(nn.Linear):
    """Its eval() folds an adapter into its frozen weight."""

    def __init__(self):
        super().__init__(6, 6)
        self.weight.requires_grad_(False)
        self.delta = nn.Parameter(torch.zeros(6, 6))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.delta.data if mode else self.delta.data
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.delta.T if self.training else 0)


class Freezing(nn.Linear):
    """Trains only in the steps given."""

    def __init__(self, steps, trains_at_first):
        super().__init__(6, 6)
        self.requires_grad_(trains_at_first)
        self.steps, self.trains_in = 0, steps

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps in (1, self.trains_in.start, self.trains_in.stop):
            self.requires_grad_(self.steps in self.trains_in)
        return super().forward(x)


class InInferenceMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4).requires_grad_(False)

    def forward(self, x):
        with torch.inference_mode():
            normalized = self.norm(x)
        return x + normalized.clone()


class OnRegions(nn.Module):
    """Normalizes a few of the samples, and in some shares and batches none."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        found = x[:, 0, 0].detach() > 0.6
        return x.index_put((found,), self.norm(x[found]))


LAYERS = {
    "counter": Counting,
    "buffer_counter": CountingInABuffer,
    "extra_state": CountingInExtraState,
    "pruned": Pruned,
    "cache": Cached,
    "cpu_cache": CachedOnTheCpu,
    "teacher": Taught,
    "folding": Folding,
    "freezing": lambda: Freezing(range(3, 6), trains_at_first=True),
    "unfreezing": lambda: Freezing(range(3, 6), trains_at_first=False),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "inference_mode": InInferenceMode,
    "regions": OnRegions,
}


class Stateful(Tagging):
    """With 13 samples in batches of 6, most devices sit out an epoch's last step."""

    def __init__(self, layers):
        super().__init__(size=13)
        self.names = layers

    def layers(self):
        return [*super().layers(), *(LAYERS[name]() for name in self.names)]


class Untracked(Tagging):
    """Evaluation normalizes over its batches of six and five."""

    def layers(self):
        return [*super().layers(), nn.BatchNorm1d(4, track_running_stats=False)]

    def plain_evaluation(self, model, samples):
        first, rest = (
            Tagging.plain_evaluation(self, model, part) for part in (samples[:6], samples[6:])
        )
        return {"loss": (6 * first["loss"] + 5 * rest["loss"]) / 11}


class WarmingUp(Tagging):
    """Counts on the task itself, and evaluation slows it down."""

    def __init__(self):
        super().__init__(size=13)
        self.steps, self.factor = 0, 1.0

    def loss(self, model, *batch):
        self.steps += torch.is_grad_enabled()
        return super().loss(model, *batch) * min(self.steps / 4, 1) * self.factor

    def step(self, model, batch):
        return gradsum.Output(losses={"loss": self.loss(model, *batch)}, predictions=batch[2])

    def evaluate(self, predictions):
        self.factor /= 2
        return {}

    def plain_evaluation(self, model, samples):
        record = super().plain_evaluation(model, samples)
        self.factor /= 2
        return record


class Resizing(Tagging):
    """Keeps its targets in one tensor, as old GAN code does."""

    def __init__(self):
        super().__init__(size=13)
        self.real = torch.ones(1)

    def loss(self, model, x, tags, marked):
        self.real.resize_(len(x)).fill_(1)
        return functional.binary_cross_entropy_with_logits(model(x)[:, 0, 0], self.real)


STATISTICS = {"steps": 0}


class GlobalCounter(Tagging):
    """Its count would pass the number of steps if the check's calls counted."""

    def model(self):
        STATISTICS["steps"] = 0
        return super().model()

    def loss(self, model, *batch):
        STATISTICS["steps"] += model.training
        return super().loss(model, *batch) * (0.1 if STATISTICS["steps"] > 60 else 1)
