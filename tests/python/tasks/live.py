"""Tasks whose state is on the devices, for tests that take processes away."""

import os
import time

import torch
from tables import Remote
from torch import nn
from torch.optim import lr_scheduler
from watched import Watched

import gradsum


class Live(Watched):
    """Each device notes its updates in the file `updates`. The file `enough` ends the job."""

    checkpointed = ("schedule",)

    def plain_optimizer(self, model):
        # With a small eps, Adam would amplify rounding over a long run.
        optimizer = torch.optim.Adam(model.parameters(), lr=0.002, eps=0.1)
        return optimizer, lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 11)

    def configure_optimizers(self, model):
        optimizer, self.schedule = self.plain_optimizer(model)
        return optimizer

    def after_update(self, model):
        self.schedule.step()
        now = gradsum.progress()
        with (self.folder / "updates").open("a") as file:
            file.write(f"{os.getpid()} {now.steps_done} {model[2].bias.item()}\n")
        ends_epoch = now.steps_done % now.steps_per_epoch == 0
        if now.is_leader and ends_epoch and (self.folder / "enough").exists():
            gradsum.stop()


class Endless(Live):
    """Slow enough that a plain loop soon catches up."""

    def step(self, model, batch):
        time.sleep(0.02)
        return super().step(model, batch)


class Rounding(Endless):
    """Its update rounds otherwise on a device with several threads."""

    def after_update(self, model):
        super().after_update(model)
        if torch.get_num_threads() > 1:
            model[2].bias.mul_(1 + 2**-22)


class Impure(Live):
    def after_update(self, model):
        super().after_update(model)
        if gradsum.progress().is_leader:
            model[2].bias.add_(1e-4)


class Failing(Live):
    """Fails at the place and the step that the file `fault` names."""

    def fails_in(self, place):
        return (self.folder / "fault").read_text() == f"{place} {gradsum.progress().steps_done}"

    def step(self, model, batch):
        if self.fails_in("step"):
            raise ValueError("the planted fault")
        return super().step(model, batch)

    def after_update(self, model):
        if self.fails_in("after_update"):
            model[0].weight.zero_()
            raise ValueError("the planted fault")
        super().after_update(model)


class Double(Live):
    def model(self):
        return super().model().double()

    def dataset(self, split):
        return [(point.double(), target.double()) for point, target in super().dataset(split)]


class Lopsided(gradsum.Task):
    """The gradient is constant. One sample gives a large entry, and the other only tiny ones."""

    SIZE, TINY = 100, 2**-10

    def model(self):
        return nn.ParameterDict({"weight": torch.zeros(self.SIZE)})

    def dataset(self, split):
        slopes = [torch.eye(self.SIZE)[0], torch.full([self.SIZE], self.TINY)]
        return slopes if split == "train" else None

    def step(self, model, slopes):
        return gradsum.Sum((model.weight * slopes).sum())


class OwnHead(Remote):
    """Trains the layer that is no table by itself."""

    def lr_factor(self, step):
        return 1

    def configure_optimizers(self, model):
        return torch.optim.AdamW(model.head.parameters(), lr=0.02)
