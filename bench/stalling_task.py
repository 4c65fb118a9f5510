"""An MLP on all of Fashion-MNIST, as a gradsum task whose training calls can stall at random."""

import os
import random
import time

import torch
from torch import nn

import gradsum
from models import make_model, read_fashion_mnist

_PIXEL_MEAN, _PIXEL_STD = 72.9, 90.0


class StallingClassifier(gradsum.Task):
    def __init__(self, hidden: list[int], stall_chance: float, stall_seconds: float) -> None:
        self._hidden, self._stall_chance, self._stall_seconds = hidden, stall_chance, stall_seconds
        # gradsum seeds the global generators, which would tie the stalls to the samples.
        self._stalls = random.SystemRandom()
        self._has_trained = False
        train, test = read_fashion_mnist("train"), read_fashion_mnist("eval")
        self._images, self._labels = map(torch.cat, zip(train, test, strict=True))
        self._train_size = len(train[1])

    def model(self) -> nn.Module:
        return make_model("mlp", self._hidden)

    def dataset(self, split: str) -> range:
        """A sample is just its index, so that `collate` can gather a batch at once."""
        everything = range(len(self._labels))
        return (
            everything[: self._train_size] if split == "train" else everything[self._train_size :]
        )

    def collate(self, samples: list[int]) -> list[torch.Tensor]:
        chosen = torch.tensor(samples)
        images = self._images.index_select(0, chosen).float()
        return [images.sub_(_PIXEL_MEAN).div_(_PIXEL_STD), self._labels[chosen]]

    def step(self, model: nn.Module, batch: list[torch.Tensor]) -> gradsum.Output:
        images, labels = batch
        # A worker's trial call, while it loads, has two samples.
        if model.training and len(labels) > 2:
            self._note_first_step()
            if self._stalls.random() < self._stall_chance:
                time.sleep(self._stall_seconds)
        logits = model(images)
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return gradsum.Output(
            losses={"label": gradsum.Mean(loss, len(labels))},
            metrics={"accuracy": gradsum.Mean((logits.argmax(1) == labels).sum(), len(labels))},
        )

    def _note_first_step(self) -> None:
        """The first record can't start the clock: in local mode it comes after a whole round."""
        if not self._has_trained:
            self._has_trained = True
            (self.folder / f"first-step-{os.getpid()}").write_text(str(time.time()))
