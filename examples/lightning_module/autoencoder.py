"""A LightningModule that knows nothing of gradsum, and the task that trains it."""

from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import R2Score

import gradsum


class Autoencoder(lightning.LightningModule):
    def __init__(self, width: int, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 2))
        self.decoder = nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, 16))
        self.explained = R2Score()

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = F.mse_loss(self.decoder(self.encoder(batch[0])), batch[0])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.explained.update(self.decoder(self.encoder(batch[0])), batch[0])
        self.log("explained", self.explained)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams["lr"], steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Waves(gradsum.lightning.Task):
    def __init__(self, width: int, lr: float) -> None:
        self.width, self.lr = width, lr

    def model(self) -> nn.Module:
        return Autoencoder(self.width, self.lr)

    def dataset(self, split: str) -> TensorDataset:
        """Sine waves, which two numbers describe: a height and a phase."""
        size, seed = (4096, 0) if split == "train" else (512, 1)
        height, phase = torch.rand(2, size, 1, generator=torch.Generator().manual_seed(seed))
        return TensorDataset(height * torch.sin(torch.linspace(0, 6, 16) + 6 * phase))
