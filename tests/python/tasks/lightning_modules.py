"""LightningModules as people write them, and a task that knows nothing about them."""

import copy
from collections import namedtuple

import lightning
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import BinaryAccuracy, MulticlassAUROC, MulticlassF1Score

import gradsum

Shown = namedtuple("Shown", ["logits", "labels"])


def samples(split):
    generator = torch.Generator().manual_seed(len(split))
    # On three devices, the last training batch leaves one of them idle.
    labels = torch.randint(3, (26 if split == "train" else 29,), generator=generator)
    return TensorDataset(torch.randn(len(labels), 6, generator=generator) + labels[:, None], labels)


def network():
    torch.manual_seed(5)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


class WithMetricObjects(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()
        self.mean_loss = torchmetrics.MeanMetric()
        self.f1 = MulticlassF1Score(3)
        self.is_last = BinaryAccuracy()
        self.scores = torchmetrics.MetricCollection(
            [MulticlassF1Score(3), torchmetrics.Recall("multiclass", num_classes=3)], prefix="val/"
        )
        self.auroc = MulticlassAUROC(3)
        self.batch_f1 = MulticlassF1Score(3)
        self.by_class = torchmetrics.ClasswiseWrapper(MulticlassF1Score(3, average=None))
        self.best = torchmetrics.MaxMetric()

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x)
        loss = F.cross_entropy(logits, y, ignore_index=0) * (1 + 0.1 * batch_idx)
        loss = loss.nan_to_num() + 0.1 * F.mse_loss(logits, F.one_hot(y, 3).float())
        self.mean_loss(loss)
        self.f1(logits, y)
        self.log_dict(self.by_class(logits, y))
        self.log("loss", loss, on_epoch=True)
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        self.log("f1", self.f1, on_step=True, on_epoch=True)
        # A share's few logits may all look like probabilities.
        self.log("is_last", self.is_last(logits[:, 2], y == 2))
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.log("seen", float(len(y)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("fixed", logits.mean(), on_step=False, on_epoch=True, batch_size=4)
        self.log("counted", logits.mean(), on_step=False, on_epoch=True, batch_size=len(y))
        return loss

    def on_validation_epoch_start(self):
        self.auroc.reset()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x)
        self.scores.update(logits, y)
        self.auroc.update(logits, y)
        self.log_dict(self.scores)
        self.log("val/loss", F.cross_entropy(logits, y, ignore_index=0))
        self.log("val/rms", logits.square().mean().sqrt(), batch_size=int(y.sum()))
        self.log("val/batch_f1", self.batch_f1(logits, y))
        self.log("val/last", float(batch_idx + 10 * self.current_epoch), reduce_fx="max")

    def on_validation_epoch_end(self):
        self.log("val/auroc", self.auroc.compute())
        self.best(-self.trainer.callback_metrics["val/rms"])
        self.log("val/best", self.best.compute())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class WithHooks(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.outputs, self.parts, self.scale = [], {"val": []}, 1.0

    def setup(self, stage):
        self.net = network()
        self.norm = nn.BatchNorm1d(6).eval()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_epoch_start(self):
        self.scale = 2 + self.trainer.max_steps + self.current_epoch / self.trainer.max_epochs
        self.right, self.steps = 0, 0
        self.net[0].requires_grad_(self.current_epoch != 1)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0] * (1 if self.trainer.training else 0.9), "y": batch[1]}

    def training_step(self, batch):
        logits = self.net(self.norm(batch["x"]))
        loss = self.scale * F.cross_entropy(logits, batch["y"])
        right = logits.argmax(1) == batch["y"]
        self.outputs.append({"loss": loss.detach(), "right": right.sum(), "y": batch["y"]})
        self.right += right.sum().item()
        self.steps += 1
        self.log("both", loss, on_step=False, on_epoch=True)
        return {"loss": loss, "logits": logits.detach()}

    def on_before_optimizer_step(self, optimizer):
        self.log("head_norm", self.net[2].weight.grad.norm())

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, gradient_clip_val=0.2, gradient_clip_algorithm="value")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        self.log("from_closure", optimizer.step(closure=optimizer_closure))
        optimizer.param_groups[0]["momentum"] = min(0.9, 0.1 * (self.global_step + batch_idx))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("perplexity", outputs["loss"].exp())
        self.log("spread", outputs["logits"].std())
        with torch.no_grad():
            for average, live in zip(self.average.parameters(), self.net.parameters(), strict=True):
                average.lerp_(live, 0.3)

    def on_train_epoch_end(self):
        labels = torch.cat([each["y"] for each in self.outputs])
        self.log("accuracy", sum(each["right"] for each in self.outputs) / len(labels))
        self.log("order", (labels * torch.arange(len(labels), device=self.device)).sum().float())
        self.log("of_batches", torch.stack([each["loss"] for each in self.outputs]).mean())
        self.log("after_validation", self.trainer.callback_metrics["median"])
        self.log("mean_right", self.right / self.steps)
        self.outputs.clear()

    def on_validation_epoch_start(self):
        self.guesses, self.total, self.batches = [], 0.0, 0

    def validation_step(self, batch, batch_idx):
        logits = self.average(self.norm(batch["x"]))
        self.total += logits.sum()
        self.batches += 1
        if batch_idx == 1:
            self.shown = Shown(logits[:2], batch["y"][:2])
        self.log("both", logits.mean())
        self.guesses.extend(logits.argmax(1).tolist())
        self.parts["val"].append(F.cross_entropy(logits, batch["y"]))

    def on_validation_epoch_end(self):
        self.log("median", torch.stack(self.parts["val"]).median())
        self.log("guesses", float(sum(i * guess for i, guess in enumerate(self.guesses))))
        self.log("mean_total", self.total / self.batches + self.shown.logits.sum())
        self.parts["val"].clear()
        self.trainer.should_stop = self.current_epoch == 3

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), 0.3, momentum=0.1)
        schedules = torch.optim.lr_scheduler
        plateau = schedules.ReduceLROnPlateau(optimizer, "max", factor=0.7, patience=0)
        return [optimizer], [
            {"scheduler": schedules.ExponentialLR(optimizer, 0.8), "frequency": 2},
            {"scheduler": plateau, "monitor": "median"},
        ]


class WithoutValidation(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def on_train_epoch_start(self):
        self.smoothing = 0.1 * self.current_epoch

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=self.smoothing)
        self.log("loss", loss, on_epoch=True)
        return None if batch_idx == 1 else loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Unchanged(gradsum.lightning.Task):
    def __init__(self, module):
        self.module = module

    def model(self):
        return globals()[self.module]()

    def dataset(self, split):
        has_split = split == "train" or self.module != "WithoutValidation"
        return samples(split) if has_split else None
