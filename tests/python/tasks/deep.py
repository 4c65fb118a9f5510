"""A model that dwarfs its activations, and notes the most GPU memory that its process has held."""

import os

import torch
from torch import nn

import gradsum

LAYERS = 16


def peak_bytes():
    return torch.get_device_module().max_memory_allocated()


class Deep(gradsum.Task):
    def __init__(self, width):
        self.width = width

    def model(self):
        return nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(LAYERS)))

    def dataset(self, split):
        samples = torch.randn(4, self.width, generator=torch.Generator().manual_seed(0))
        return list(samples) if split == "train" else None

    def step(self, model, batch):
        (self.folder / f"peak-{os.getpid()}").write_text(str(peak_bytes()))
        return model(batch).square()


class DeepWithAdam(Deep):
    def configure_optimizers(self, model):
        # With foreach, torch's Adam itself makes a temporary as large as the model.
        return torch.optim.Adam(model.parameters(), foreach=False)
