"""Tasks that choose their samples with sample_order, or read them from a stream."""

import itertools
import os
import random
import time
from collections import UserList
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, RandomSampler, WeightedRandomSampler, default_collate

import gradsum


def sample(number, fade=0):
    point = (torch.arange(1.0, 5) * (number + 0.5)).sin()
    return point / (1 + fade), point.sum(0, keepdim=True), number


def cut(samples, settings):
    size = settings["batch_size"]
    end = len(samples) - len(samples) % size if settings.get("drop_last") else len(samples)
    return [samples[start : start + size] for start in range(0, end, size)]


class Numbered(gradsum.Task):
    """Each step logs which samples it had, as the sums of their numbers and of their squares."""

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def step(self, model, batch):
        numbers = batch[2]
        metrics = {
            "sum": gradsum.Sum(numbers.sum()),
            "squares": gradsum.Sum(numbers.square().sum()),
        }
        return gradsum.Output({"error": (model(batch[0]) - batch[1]).square()}, metrics)

    def plain_loss(self, model, samples):
        points, targets, _ = default_collate(samples)
        return F.mse_loss(model(points), targets)

    def plain_metrics(self, samples):
        numbers = [number for *_, number in samples]
        return {"metric/sum": sum(numbers), "metric/squares": sum(n * n for n in numbers)}

    def plain_evaluation(self, model, samples):
        return {"loss": self.plain_loss(model, samples).item(), **self.plain_metrics(samples)}


class Sampled(Numbered):
    """Epochs differ in length, and the second is a whole number of batches of 5."""

    def __init__(self, fault=None):
        self.fault = fault
        self.kept = RandomSampler(range(40), generator=torch.Generator().manual_seed(0))

    def dataset(self, split):
        samples = UserList(sample(number) for number in range(40 if split == "train" else 7))
        samples.epoch = 0
        return samples

    def sample_order(self, dataset, epochs_done):
        if self.fault == "own generator":
            return self.kept
        if self.fault == "set_epoch":
            dataset.epoch = epochs_done
        if self.fault == "batches":
            return [[0, 1], [2, 3]]
        if self.fault == "range" and epochs_done == 1:
            return [3, 1, 40]
        if self.fault == "process" and epochs_done == 1:
            return random.Random(os.getpid()).sample(range(40), 40)
        return self._draw(epochs_done)

    def plain_epochs(self, settings):
        for epoch in range(settings["epochs"]):
            yield cut([sample(number) for number in self._draw(epoch)], settings)

    def _draw(self, epoch):
        generator = torch.Generator().manual_seed(epoch)
        return WeightedRandomSampler(range(1, 41), [23, 10, 7, 31][epoch % 4], generator=generator)


class Mining(Sampled):
    """Each evaluation decides how long the next epoch is."""

    checkpointed = ("evaluations",)
    evaluations = 0

    def sample_order(self, dataset, epochs_done):
        return iter(self._draw(self.evaluations))

    def after_evaluation(self, model, results):
        self.evaluations += 1


class Hard(Numbered):
    """Each epoch takes the samples by their last errors, which batch_loss keeps in a buffer."""

    def model(self):
        model = super().model()
        model.register_buffer("errors", torch.arange(16.0))
        self.hardest = lambda: model.errors.argsort(descending=True)[:11]
        return model

    def dataset(self, split):
        return [sample(number) for number in range(16)] if split == "train" else None

    def sample_order(self, dataset, epochs_done):
        return self.hardest()

    def step(self, model, batch):
        output = super().step(model, batch)
        output.gather = {"errors": output.losses["error"][:, 0], "numbers": batch[2]}
        return output

    def batch_loss(self, model, gathered):
        model.errors[gathered["numbers"]] = gathered["errors"].detach()

    def plain_loss(self, model, samples):
        points, targets, numbers = default_collate(samples)
        errors = (model(points) - targets).square()[:, 0]
        model.errors[numbers] = errors.detach()
        return errors.mean()

    def plain_epochs(self, settings):
        for _ in range(settings["epochs"]):
            yield cut([sample(number) for number in self.hardest().tolist()], settings)


class Counting(IterableDataset):
    """The numbers below `size` that leave `index` when divided by `count`, or all from 0 on.

    `fade` names the field of gradsum.progress() by which they fade.
    """

    def __init__(self, size, fade, log, count=1, index=0):
        self.size, self.fade, self.log, self.count, self.index = size, fade, log, count, index

    def shard(self, count, index):
        return type(self)(self.size, self.fade, self.log, count, index)

    def __iter__(self):
        return map(self._read, self._numbers())

    def _numbers(self):
        return itertools.islice(itertools.count(), self.index, self.size, self.count)

    def _read(self, number):
        if self.log:
            with Path(f"{self.log}-{os.getpid()}").open("a") as log:
                print(number, file=log)
        return sample(number, getattr(gradsum.progress(), self.fade) / 10 if self.fade else 0)


class Resumable(Counting):
    given = 0

    def __iter__(self):
        for number in itertools.islice(self._numbers(), self.given, None):
            self.given += 1
            yield self._read(number)
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Sticky(Resumable):
    """Every pass starts at the state that was loaded."""

    start = 0

    def __iter__(self):
        self.given = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["given"]


class Forgetful(Resumable):
    """Its state leaves out a shuffle buffer."""

    def __iter__(self):
        draw, buffer = random.Random(0), []
        for entry in super().__iter__():
            buffer.append(entry)
            if len(buffer) > 8:
                yield buffer.pop(draw.randrange(len(buffer)))
        yield from buffer


class Turning(Counting):
    """It counts its passes, and only its third differs from the first."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        samples = list(super().__iter__())
        yield from samples[::-1] if self.passes == 3 else samples


class Shuffled(Counting):
    """It seeds the global generator once, and draws from it for each sample."""

    def __iter__(self):
        random.seed(5)
        return (entry for entry in super().__iter__() if random.random() < 0.8)


class Unlike(Counting):
    """After its first samples, each process has its own order."""

    def _read(self, number):
        return super()._read(number if number < 20 else number + os.getpid())


class Once(Counting):
    used = False

    def __iter__(self):
        used, self.used = self.used, True
        return iter(()) if used else super().__iter__()


class Strided(Counting):
    """It shuffles all numbers with the global generator, and then takes its shard's."""

    def _numbers(self):
        return torch.randperm(self.size)[self.index :: self.count].tolist()


class Undivided(Counting):
    def shard(self, count, index):
        return self


class Slow(Counting):
    def _read(self, number):
        time.sleep(0.01)
        return super()._read(number)


class Drawing(IterableDataset):
    def __init__(self, task):
        self.task, self.weights = task, [1.0]

    def __iter__(self):
        while True:
            yield sample(self.task.draw.randrange(99), self.task.level * self.weights[0])


class Steered(Numbered):
    """Its stream shares a generator with it. After three steps, a hook may steer that stream."""

    checkpointed = ("level", "updates")

    def __init__(self, steers=None):
        self.steers, self.draw, self.level, self.updates = steers, random.Random(0), 0, 0

    def dataset(self, split):
        if split == "eval":
            return None
        self.stream = Drawing(self)
        return self.stream

    def after_update(self, model):
        self.updates += 1
        if self.updates == 3 and self.steers == "task":
            self.level = 1
        if self.updates == 3 and self.steers == "stream":
            self.stream.weights[0] = 2.0

    def plain_epochs(self, settings):
        samples = itertools.islice(Drawing(self), settings["steps"] * settings["batch_size"])
        yield cut(list(samples), settings)


class Streamed(Numbered):
    def __init__(self, kind="Counting", size=None, fade=None, logs=False, brake=None):
        self.kind, self.size, self.fade, self.logs, self.brake = kind, size, fade, logs, brake

    def dataset(self, split):
        if split == "eval":
            return Counting(13, None, None)
        return globals()[self.kind](self.size, self.fade, self.logs and self.folder / "read")

    def step(self, model, batch):
        if self.brake and Path(self.brake).exists():
            time.sleep(0.25)
        return super().step(model, batch)

    def plain_epochs(self, settings):
        count = settings.get("stream_shards", 1)
        whole = globals()[self.kind](self.size, None, None)
        shards = [whole.shard(count, index) for index in range(count)]
        part, steps = settings["batch_size"] // count, 0
        for epoch in range(settings.get("epochs", 1)):
            readers, batches = [iter(shard) for shard in shards], []
            while steps != settings.get("steps"):
                batch = [entry for reader in readers for entry in itertools.islice(reader, part)]
                if not batch or (settings.get("drop_last") and len(batch) < part * count):
                    break
                fade = {"steps_done": steps, "epochs_done": epoch, None: 0}[self.fade] / 10
                batches.append([sample(number, fade) for *_, number in batch])
                steps += 1
            yield batches
