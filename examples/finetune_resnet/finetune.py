"""Fine-tunes a pretrained timm ResNet on Fashion-MNIST, or on train/ and val/ image folders."""

from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from fashion_mnist import FashionMnist
from torch import nn
from torch.utils.data import Subset
from torchmetrics.classification import MulticlassF1Score
from torchvision import datasets
from torchvision.transforms import v2

import gradsum


class Finetune(gradsum.Task):
    def __init__(self, pretrained: str, data: str, side: int, eval_size: int | None = None) -> None:
        self.pretrained = pretrained
        self.data = data
        self.side = side
        self.eval_size = eval_size

    def model(self) -> nn.Module:
        classes = len(self.dataset("train").classes)
        self.f1 = MulticlassF1Score(classes)
        model: nn.Module = timm.create_model(self.pretrained, pretrained=True, num_classes=classes)
        # The stem stays as it was trained. The other BatchNorm layers see the whole batch.
        for name in ("conv1", "bn1"):
            model.get_submodule(name).requires_grad_(False).eval()
        return model

    def dataset(self, split: str) -> Any:
        folder, train = self.folder / self.data, split == "train"
        if (folder / "train").is_dir():
            images = datasets.ImageFolder(folder / ("train" if train else "val"), self.view(train))
        else:
            images = FashionMnist(folder, train, self.view(train))
        if train or self.eval_size is None or self.eval_size >= len(images):
            return images
        # Spread out, because an image folder is sorted by class.
        return Subset(images, [i * len(images) // self.eval_size for i in range(self.eval_size)])

    def view(self, train: bool) -> Any:
        # gradsum seeds each fetch, so these draws don't depend on the devices or on --loaders.
        augmented = [
            v2.RandomResizedCrop(self.side, scale=(0.7, 1)),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(brightness=0.2, contrast=0.2),
        ]
        plain = [v2.Resize(self.side), v2.CenterCrop(self.side)]
        normalised = [
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        ]
        return v2.Compose((augmented if train else plain) + normalised)

    def step(self, model: nn.Module, batch: list[torch.Tensor]) -> gradsum.Output:
        images, labels = batch
        logits = model(images)
        self.f1.update(logits, labels)
        return gradsum.Output(
            losses={"class": F.cross_entropy(logits, labels, label_smoothing=0.1)},
            metrics={"accuracy": (logits.argmax(1) == labels).float(), "f1": self.f1},
        )

    def save(self, model: nn.Module, folder: Path) -> None:
        """For timm.create_model(f"local-dir:{folder}", pretrained=True)."""
        timm.models.save_for_hf(model, folder, safe_serialization=True)
