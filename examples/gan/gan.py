"""A GAN that learns points on a ring. Its two optimizers take turns."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import gradsum

NOISE = 8


class Ring(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Noise comes with each sample, so that the result doesn't depend on the devices."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        angle = 2 * math.pi * index / self.size
        point = 2 * torch.tensor([math.cos(angle), math.sin(angle)])
        return point + 0.05 * torch.randn(2), torch.randn(NOISE)


def network(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(gradsum.Task):
    def __init__(self, width: int) -> None:
        self.width = width

    def model(self) -> nn.Module:
        generator, critic = network(NOISE, self.width, 2), network(2, self.width, 1)
        return nn.ModuleDict({"generator": generator, "critic": critic})

    def dataset(self, split: str) -> Ring:
        return Ring(4096 if split == "train" else 512)

    def configure_optimizers(self, model: nn.ModuleDict) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.Adam(model["critic"].parameters(), lr=4e-3, betas=(0.5, 0.9)),
            torch.optim.Adam(model["generator"].parameters(), lr=1e-3, betas=(0.5, 0.9)),
        ]

    def step(self, model: nn.ModuleDict, batch: list[torch.Tensor]) -> gradsum.Output:
        real, noise = batch
        generator, critic = model["generator"], model["critic"]
        # An optimizer leaves alone the parameters that get no gradient in a step.
        generators_turn = gradsum.progress().steps_done % 2 == 1
        critic.requires_grad_(not generators_turn)
        fake = generator(noise)
        if generators_turn:
            losses = {"generator": F.softplus(-critic(fake))}
        else:
            losses = {"critic": F.softplus(critic(fake.detach())) + F.softplus(-critic(real))}
        return gradsum.Output(losses=losses, metrics={"off_ring": (fake.norm(dim=1) - 2).abs()})
