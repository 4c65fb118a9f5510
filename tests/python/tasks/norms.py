"""Models with normalisation layers, on samples of which only some have a label."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import gradsum

IGNORED = -100


def sample(index):
    generator = torch.Generator().manual_seed(index)
    volume = torch.randn(2, 3, 4, 4, generator=generator) + index % 3
    return volume, IGNORED if index % 4 == 1 else index % 3


class Net(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.volume = nn.Sequential(nn.Conv3d(2, 2, 1), nn.BatchNorm3d(2), nn.Tanh())
        self.image = nn.Sequential(
            nn.Conv2d(6, 4, 3, padding=1),
            nn.InstanceNorm2d(4, affine=True),
            nn.Conv2d(4, 4, 1),
            nn.BatchNorm2d(4, momentum=None),
            nn.Tanh(),
        )
        self.sequence = nn.Sequential(
            nn.BatchNorm1d(4).eval(), nn.Tanh(), nn.BatchNorm1d(4, affine=False), nn.Flatten()
        )
        self.vector = nn.Sequential(
            nn.Linear(64, 5),
            nn.BatchNorm1d(5, momentum=0.3, eps=0.01),
            nn.Tanh(),
            nn.Linear(5, 3),
        )

    def forward(self, volumes):
        images = self.volume(volumes).flatten(1, 2)
        if self.recomputes and self.training:
            images = checkpoint(self.image, images, use_reentrant=True)
            vectors = checkpoint(self.sequence, images.flatten(2), use_reentrant=False)
        else:
            vectors = self.sequence(self.image(images).flatten(2))
        return self.vector(vectors)


class Norms(gradsum.Task):
    def __init__(self, size, recomputes=False):
        self.size, self.recomputes = size, recomputes

    def model(self):
        return Net(self.recomputes)

    def dataset(self, split):
        return [
            sample(index) for index in (range(self.size) if split == "train" else range(50, 57))
        ]

    def step(self, model, batch):
        volumes, labels = batch
        logits, known = model(volumes), labels != IGNORED
        if not known.any():
            return gradsum.Output()
        return F.cross_entropy(logits[known], labels[known], reduction="none")

    def plain_loss(self, model, samples):
        volumes, labels = default_collate(samples)
        return F.cross_entropy(model(volumes), labels)

    def plain_evaluation(self, model, samples):
        return {"loss": self.plain_loss(model, samples).item()}


class CountedNorms(Norms):
    def counts(self, batch):
        return {"loss": (batch[1] != IGNORED).sum()}


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.BatchNorm3d(2), nn.BatchNorm3d(2)

    def forward(self, volumes, go_left):
        return self.left(volumes) if go_left else self.right(volumes)


class Branching(Norms):
    def model(self):
        return Branches()

    def step(self, model, batch):
        volumes, labels = batch
        return model(volumes, go_left=labels[0] == 0).square()


class Bypassing(CountedNorms):
    """The share that starts with the first sample calls no BatchNorm, and waits in no exchange."""

    def step(self, model, batch):
        volumes, labels = batch
        layers = model.volume[0] if labels[0] == 0 else model.volume
        return layers(volumes).square().flatten(1).mean(1)[labels != IGNORED]


class Wide(Norms):
    """Its layer's sums don't fit in one round of the devices' barrier."""

    def model(self):
        return nn.Sequential(
            nn.Flatten(), nn.Linear(96, 4200), nn.BatchNorm1d(4200), nn.Linear(4200, 3)
        )


class ReentrantHead(Norms):
    """No BatchNorm follows the checkpoint, so nothing leads a share with no loss into it."""

    def step(self, model, batch):
        volumes, labels = batch
        features = checkpoint(model.volume, volumes.requires_grad_(), use_reentrant=True)
        return features.square() if labels[0] != IGNORED else gradsum.Output()


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return 2 * inputs

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class Adversarial(Norms):
    """Calls of BatchNorm that the loss doesn't depend on, in a model that is partly compiled."""

    def model(self):
        norm = nn.BatchNorm1d(5, track_running_stats=False)
        main = nn.Sequential(nn.Linear(96, 5), norm, nn.Tanh(), nn.Linear(5, 3))
        parts = {"main": main, "side": nn.Linear(96, 2), "side_norm": nn.BatchNorm1d(2)}
        parts["side_norm"].compile(backend="aot_eager")
        return nn.ModuleDict(parts | {"scripted": torch.jit.script(nn.BatchNorm1d(3))})

    def logits(self, model, volumes):
        inputs = volumes.flatten(1)
        model.side_norm(Double.apply(model.side(inputs)))
        if model.training:
            inputs = inputs.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model.main(inputs).square().sum(), inputs)
            inputs = inputs.detach() + 0.1 * slope
        return model.scripted(model.main(inputs))

    def step(self, model, batch):
        return super().step(lambda volumes: self.logits(model, volumes), batch)

    def plain_loss(self, model, samples):
        with torch.compiler.set_stance("force_eager"):
            return super().plain_loss(lambda volumes: self.logits(model, volumes), samples)


class AsTokens(Norms):
    """The gradient reaches its layers, a training and a frozen one, with the channels last."""

    def model(self):
        layers = [nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.GELU()) for _ in range(2)]
        layers[1].eval()
        return nn.ModuleList([*layers, nn.Linear(4, 3)])

    def dataset(self, split):
        return super().dataset(split) if split == "train" else None

    def step(self, model, batch):
        tokens = [layer(batch[0][:, :, 0]).flatten(2).transpose(1, 2) for layer in model[:2]]
        return sum(model[2](each).square().mean() for each in tokens)

    def plain_loss(self, model, samples):
        return self.step(model, default_collate(samples))
