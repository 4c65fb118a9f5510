"""Learns to match the top half of a Fashion-MNIST image with its bottom half, as CLIP would."""

import gzip
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import RandomSampler, TensorDataset

import gradsum

HALF = 14 * 28


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.bottom = (
            nn.Sequential(nn.Linear(HALF, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(3.0))


class TwoTowers(gradsum.Task):
    def __init__(self, data: str = "/usr/share/datasets/fashion-mnist") -> None:
        self.data = data

    def model(self) -> nn.Module:
        return Towers()

    def dataset(self, split: str) -> TensorDataset:
        name = f"{'train' if split == 'train' else 't10k'}-images-idx3-ubyte.gz"
        pixels = gzip.decompress(Path(self.folder, self.data, name).read_bytes())
        halves = torch.tensor(np.frombuffer(pixels, np.uint8, offset=16)).view(-1, 2, HALF)
        return TensorDataset(halves[:, 0], halves[:, 1])

    def sample_order(self, dataset: TensorDataset, epochs_done: int) -> Iterable[int]:
        """Any sampler will do. This one makes each epoch half of the images."""
        return RandomSampler(dataset, num_samples=len(dataset) // 2)

    def step(self, model: Towers, batch: list[torch.Tensor]) -> gradsum.Output:
        top, bottom = model.top(batch[0] / 255 - 0.3), model.bottom(batch[1] / 255 - 0.3)
        return gradsum.Output(gather={"top": F.normalize(top), "bottom": F.normalize(bottom)})

    def batch_loss(self, model: Towers, gathered: dict[str, Any]) -> gradsum.Output:
        """Every other image of the whole batch is a negative, on any number of devices."""
        logits = gathered["top"] @ gathered["bottom"].T * model.log_scale.exp()
        own = torch.arange(len(logits), device=logits.device)
        loss = (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2
        found = (logits.argmax(1) == own).float().mean()
        return gradsum.Output(losses={"matching": loss}, metrics={"found": found})
