"""torchvision's ResNet-18, unchanged."""

import torch
import torch.nn.functional as F
from torch.utils.data import default_collate
from torchvision.models import resnet18

import gradsum


class ResNet(gradsum.Task):
    def model(self):
        return resnet18(num_classes=5)

    def dataset(self, split):
        images = torch.randn(18, 3, 32, 32, generator=torch.Generator().manual_seed(1))
        return [(image, i % 5) for i, image in enumerate(images)] if split == "train" else None

    def step(self, model, batch):
        images, labels = batch
        return F.cross_entropy(model(images), labels)

    def plain_loss(self, model, samples):
        images, labels = default_collate(samples)
        return F.cross_entropy(model(images), labels)
