"""Data with unreadable samples, batches that are objects, and files that are made on first use."""

import argparse
import time

import torch
from tagging import Tagging, on_device_of, sample
from torch import nn
from torch.utils.data import default_collate

import gradsum

# As a training script does. It exits if it is shown gradsum's arguments.
if __name__ == "awkward_data":
    argparse.ArgumentParser().parse_args()


def readable(samples):
    return [each for each in samples if each is not None]


class Unreadable(Tagging):
    """In batches of six on three devices, one share has one such sample and another has two."""

    def layers(self):
        return [*super().layers(), nn.BatchNorm1d(4)]

    def dataset(self, split):
        return [None if i in (0, 1, 9) else each for i, each in enumerate(super().dataset(split))]

    def step(self, model, batch):
        return gradsum.Output({"loss": self.loss(model, *batch)}, predictions=batch[1][:, 0])

    def evaluate(self, predictions):
        return {"seen": len(predictions)}

    def plain_loss(self, model, samples):
        return super().plain_loss(model, readable(samples))

    def plain_evaluation(self, model, samples):
        loss = self.plain_loss(model, on_device_of(model, readable(samples)))
        return {"loss": loss.item(), "metric/seen": len(readable(samples))}


class LeftOutByCollate(Unreadable):
    def collate(self, samples):
        return default_collate(readable(samples))


class ReplacedByCollate(Unreadable):
    def collate(self, samples):
        return default_collate([each or sample(50) for each in samples])

    def plain_loss(self, model, samples):
        return self.loss(model, *self.collate(samples))

    def plain_evaluation(self, model, samples):
        return {"loss": self.plain_loss(model, samples).item(), "metric/seen": len(samples)}


class Graphs:
    """Hides its tensors, as a PyTorch Geometric batch does."""

    def __init__(self, fields):
        self.store = iter, {"fields": {"all": fields}}

    def to(self, device):
        self.store[1]["fields"]["all"] = [field.to(device) for field in self.fields]
        return self

    @property
    def fields(self):
        return self.store[1]["fields"]["all"]


class ObjectBatches(Tagging):
    def collate(self, samples):
        return Graphs(default_collate(samples))

    def loss(self, model, x, *rest):
        return super().loss(model, x.mul_(2), *rest)

    def step(self, model, batch):
        return self.loss(model, *batch.fields)


class UnpackedOnFirstUse(Tagging):
    def dataset(self, split):
        folder = self.folder / "unpacked" / split
        if not folder.exists():
            folder.mkdir(parents=True)
            for i, each in enumerate(super().dataset(split)):
                time.sleep(0.02)
                torch.save(each, folder / f"{i:02}.pt")
        return [torch.load(file) for file in sorted(folder.iterdir())]


class WritesWhatItEvaluates(Tagging):
    def step(self, model, batch):
        if not model.training:
            with (self.folder / "evaluated.txt").open("a") as file:
                print(*batch[0][:, 0, 0].tolist(), file=file)
        return super().step(model, batch)
