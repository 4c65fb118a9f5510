"""The models and data that gradsum and its baselines both train."""

import gzip
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

from resnet import make_resnet
from transformer import SHAPES, Gpt

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_SAMPLES = 15_360
_RESNET_SIDES = {"resnet18": 64, "resnet50": 224}
_DISTINCT_SAMPLES = 1024

# A class, or the next token for each token.
Label = int | torch.Tensor


class Samples:
    """`size` samples, which repeat the given ones as needed."""

    def __init__(self, inputs: torch.Tensor, labels: Sequence[Label], size: int) -> None:
        self._inputs, self._labels, self._size = inputs.unbind(), labels, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Label]:
        index %= len(self._labels)
        return self._inputs[index], self._labels[index]


class _FromBytes(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images / 255


def _make_mlp(widths: list[int]) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Towers(nn.Module):
    """Embeds the top and the bottom half of an image, for `matching_loss`."""

    def __init__(self, hidden: list[int]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(_make_mlp([392, *hidden]) for _ in range(2))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        halves = zip(self.towers, images.view(-1, 2, 392).unbind(1), strict=True)
        return nn.functional.normalize(torch.stack([f(half) for f, half in halves], 1), dim=2)


def matching_loss(embeddings: torch.Tensor) -> torch.Tensor:
    logits = 10 * embeddings[:, 0] @ embeddings[:, 1].T
    own = torch.arange(len(logits), device=logits.device)
    return nn.functional.cross_entropy(logits, own) + nn.functional.cross_entropy(logits.T, own)


def make_model(name: str, hidden: list[int]) -> nn.Module:
    if name == "towers":
        return Towers(hidden)
    if name == "mlp":
        return _make_mlp([784, *hidden, 10])
    if name == "cnn":
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([1, *hidden]):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        head = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * hidden[-1], 10)]
        return nn.Sequential(*layers, *head)
    if name == "normed-cnn":
        layers = [nn.AvgPool2d(4)]
        for inputs, outputs in pairwise([1, *hidden]):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(7 * 7 * hidden[-1], 10))
    if name in SHAPES:
        return Gpt(SHAPES[name])

    torch.backends.cudnn.benchmark = True
    return nn.Sequential(_FromBytes(), make_resnet(name))


def compute_loss(model: nn.Module, batch: Sequence[torch.Tensor]) -> torch.Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels.flatten())


def make_samples(model: str) -> Samples:
    generator = torch.Generator().manual_seed(0)
    if gpt := SHAPES.get(model):
        shape = [_DISTINCT_SAMPLES, gpt.context + 1]
        tokens = torch.randint(gpt.vocabulary, shape, generator=generator)
        return Samples(tokens[:, :-1], tokens[:, 1:].unbind(), _SAMPLES)
    if side := _RESNET_SIDES.get(model):
        shape = [_DISTINCT_SAMPLES, 3, side, side]
        images = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        labels = torch.randint(1000, [_DISTINCT_SAMPLES], generator=generator)
        return Samples(images, labels.tolist(), _SAMPLES)
    images = _read_idx("train-images-idx3-ubyte.gz", header=16, count=_SAMPLES * 784)
    labels = _read_idx("train-labels-idx1-ubyte.gz", header=8, count=_SAMPLES)
    return Samples(images.view(-1, 1, 28, 28) / 255, labels.tolist(), _SAMPLES)


def read_fashion_mnist(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """All the images, as bytes, and the labels of "train" or "eval"."""
    part, size = ("train", 60_000) if split == "train" else ("t10k", 10_000)
    images = _read_idx(f"{part}-images-idx3-ubyte.gz", header=16, count=size * 784)
    labels = _read_idx(f"{part}-labels-idx1-ubyte.gz", header=8, count=size)
    return images.view(size, 784), labels.long()


def _read_idx(name: str, header: int, count: int) -> torch.Tensor:
    with gzip.open(FASHION_MNIST / name) as file:
        return torch.tensor(np.frombuffer(file.read(header + count), np.uint8, offset=header))
