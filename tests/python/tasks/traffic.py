"""Tasks that note, at each call of their step, what the process has asked of its simulated GPU."""

import json
import os

import torch
from torch import nn

import gradsum

WIDTH = 256


class Normed(gradsum.Task):
    def model(self):
        layers = [(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()) for _ in range(4)]
        return nn.Sequential(*(each for layer in layers for each in layer), nn.Linear(WIDTH, 3))

    def dataset(self, split):
        inputs = torch.randn(384, WIDTH, generator=torch.Generator().manual_seed(0))
        return [(x, i % 3) for i, x in enumerate(inputs)] if split == "train" else None

    def step(self, model, batch):
        with (self.folder / f"traffic-{os.getpid()}").open("a") as file:
            print(
                json.dumps([gradsum.progress().steps_done, torch.ops.simgpu.traffic()]), file=file
            )
        return nn.functional.cross_entropy(model(batch[0]), self.labels(batch))

    def labels(self, batch):
        return batch[1]


class Overlapping(Normed):
    """It notes how many bytes have left the GPU when backward reaches the first layer."""

    def step(self, model, batch):
        _, before, _ = torch.ops.simgpu.traffic()

        def note_bytes_sent(gradient):
            _, so_far, _ = torch.ops.simgpu.traffic()
            (self.folder / f"sent-{os.getpid()}").write_text(str(so_far - before))

        hidden = model[0](batch[0])
        if hidden.requires_grad and gradsum.progress().steps_done == 3:
            hidden.register_hook(note_bytes_sent)
        return nn.functional.cross_entropy(model[1:](hidden), batch[1])


class Masked(Normed):
    """The loss's divisor differs from step to step, so the devices must read it before backward."""

    def labels(self, batch):
        return batch[1].masked_fill(batch[0][:, 0] > 0.5, -100)
