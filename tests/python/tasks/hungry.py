"""Tasks on a device that has room for only a few samples."""

import weakref

import torch
from regression import Regression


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
