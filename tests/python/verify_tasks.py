"""Tasks for test_verify.py. Those from IgnoredLabels on have one fault, or need group_size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import cross_entropy

import gradsum

TOKENS, WIDTH, CLASSES = 6, 8, 5

Batch = list[Tensor]


class Tagger(gradsum.Task):
    """Labels each token. Samples have from 1 to 6 labels, and the rest are -100."""

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, CLASSES))

    def dataset(self, split: str) -> Any:
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(64, TOKENS, WIDTH, generator=generator)
        labels = torch.randint(CLASSES, (64, TOKENS), generator=generator)
        labels[torch.arange(TOKENS) > torch.arange(64)[:, None] % TOKENS] = -100
        return list(zip(inputs, labels, strict=True)) if split == "train" else None


class Encoder(nn.Module):
    """Has every kind of dropout, buffers that forward changes, and gradients that are zero."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.3, batch_first=True)
        self.pooled_norm = nn.BatchNorm1d(WIDTH)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, CLASSES))
        self.shift = nn.Parameter(torch.zeros(()))
        self.unused = nn.Linear(2, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.dropout(self.attention(x), 0.3, self.training)
        x = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3 * self.training)
        logits: Tensor = self.head(x + self.pooled_norm(x.mean(1))[:, None].relu())
        return logits + self.shift


class Correct(Tagger):
    def model(self) -> nn.Module:
        return Encoder()

    def counts(self, batch: Batch) -> dict[str, float]:
        labels = batch[1]
        return {"tokens": int((labels >= 0).sum()), "first": len(labels)}

    def step(self, model: nn.Module, batch: Batch) -> Any:
        logits, labels = model(batch[0]), batch[1]
        total = cross_entropy(logits.mT, labels, reduction="sum")
        return gradsum.Output(
            losses={
                "tokens": gradsum.Mean(total, (labels >= 0).sum(), floor=20, eps=0.5),
                "first": cross_entropy(logits[:, 0], labels[:, 0]),
                "size": gradsum.Sum(logits.softmax(-1).square().sum(), weight=0.01),
            }
        )


class Noisy(Tagger):
    def collate(self, samples: list[Any]) -> Any:
        inputs = torch.stack([sample[0] for sample in samples])
        return [inputs, inputs * (torch.rand_like(inputs) < 0.8)]

    def step(self, model: nn.Module, batch: Batch) -> Any:
        size = model(batch[0]).square().mean((1, 2))
        losses = {
            "plain": size.mean(),
            "always": (size * torch.rand_like(size)).mean(),
            "rarely": (size * (torch.rand_like(size) < 0.9)).mean(),
            "masked": model(batch[1]).square().mean(),
        }
        return gradsum.Output(losses=losses)


class AlwaysDropping(Tagger):
    """Its dropout is out of the reach of eval mode."""

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        x = functional.dropout1d(functional.dropout(batch[0], 0.1), 0.1)
        x = functional.alpha_dropout(functional.dropout(x * 2, 0.1, inplace=True), 0.1, True)
        logits: Tensor = model(functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1))
        return logits[:, 0]

    def step(self, model: nn.Module, batch: Batch) -> Any:
        kept = functional.dropout(torch.ones(1000), 0.5).count_nonzero() / 1000
        loss = cross_entropy(self.logits(model, batch), batch[1][:, 0])
        return gradsum.Output(losses={"loss": loss}, metrics={"kept": kept})


class ZeroHead(Tagger):
    """All samples start with the same loss. One term is a penalty, and one is for training only."""

    def model(self) -> nn.Module:
        head = nn.Linear(16, CLASSES)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return nn.Sequential(nn.Linear(WIDTH, 16), nn.BatchNorm1d(TOKENS), nn.ReLU(), head)

    def step(self, model: nn.Module, batch: Batch) -> Any:
        logits = model(batch[0])
        losses = {
            "first": cross_entropy(logits[:, 0], batch[1][:, 0]),
            "penalty": sum(weight.square().sum() for weight in model.parameters()) / 100,
        }
        if model.training:
            losses["size"] = logits.square().mean()
        return gradsum.Output(losses=losses)


class HalfBackbone(Tagger):
    """Runs only under autocast."""

    def model(self) -> nn.Module:
        backbone = nn.Linear(WIDTH, 16).bfloat16().requires_grad_(False)
        return nn.Sequential(backbone, nn.ReLU(), nn.Linear(16, CLASSES))

    def step(self, model: nn.Module, batch: Batch) -> Any:
        return cross_entropy(model(batch[0][:, 0]), batch[1][:, 0])


class Faint(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        size = model(batch[0]).square().mean()
        return gradsum.Output(losses={"off": size * 0, "faint": size * 1e-6, "plain": size})


def mean_by_hand(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits.mT, labels, reduction="sum") / (labels >= 0).sum()


class IgnoredLabels(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        logits = model(batch[0])
        losses = {"size": logits.square().mean(), "tokens": mean_by_hand(logits, batch[1])}
        return gradsum.Output(losses=losses)


class IgnoredInTrainingOnly(IgnoredLabels):
    """As torchvision's detectors, it has no losses in eval mode."""

    def step(self, model: nn.Module, batch: Batch) -> Any:
        return super().step(model, batch) if model.training else gradsum.Output()


class IgnoredInAuxiliaryLoss(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        logits = model(batch[0])
        loss = mean_by_hand(logits, batch[1]) if model.training else logits.square().mean()
        return gradsum.Output(losses={"tokens": loss})


class IgnoredWithNoise(IgnoredLabels):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        return super().step(model, [batch[0] + 0.01 * torch.randn_like(batch[0]), batch[1]])


class IgnoredWithZeroHead(IgnoredLabels, ZeroHead):
    pass


class IgnoredWithOwnGradient(IgnoredLabels):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x)
        return super().step(model, [x.detach() + slope, batch[1]])


class IgnoredInHalf(HalfBackbone):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        loss = mean_by_hand(10 * model(batch[0]), batch[1])
        return gradsum.Output(losses={"tokens": loss})


class MaskedInCollate(IgnoredLabels):
    def collate(self, samples: list[Any]) -> Any:
        inputs, labels = super().collate(samples)
        return [inputs, labels.clamp(min=0).masked_fill(torch.rand(labels.shape) < 0.5, -100)]


class Contrastive(AlwaysDropping):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        logits = self.logits(model, batch)
        loss = cross_entropy(logits @ logits.T, torch.arange(len(logits)))
        as_mean = gradsum.Mean(loss * len(logits), len(logits))
        return gradsum.Output(losses={"as_mean": as_mean, "as_scalar": loss})


class OwnGenerator(Tagger):
    def __init__(self) -> None:
        self.generator = torch.Generator()

    def step(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch[0] + torch.randn(WIDTH, generator=self.generator)).square().mean()


class ClampedCount(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        rare = batch[1] == 0
        total = model(batch[0])[rare].square().sum()
        return gradsum.Output(losses={"rare": gradsum.Mean(total, rare.sum().clamp(min=1))})


class CentredByHand(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        x = batch[0][:, 0]
        return cross_entropy(model(x - x.mean(0)), batch[1][:, 0])


class CoupledInBackward(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        logits = model(batch[0][:, 0])
        centred = logits - logits.mean(0)
        return cross_entropy(centred + (logits - centred).detach(), batch[1][:, 0])


class DividedByConstant(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch[0]).square().sum() / 16


class ReshapedToConstant(Tagger):
    def step(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch[0].view(16, TOKENS, WIDTH)).square().mean()


class ConditionalNorm(Tagger):
    def model(self) -> nn.Module:
        return nn.Sequential(nn.BatchNorm1d(TOKENS), nn.Linear(WIDTH, 1))

    def step(self, model: nn.Module, batch: Batch) -> Any:
        long = batch[1][:, 3] >= 0
        total = model(batch[0][long]).square().sum() if long.any() else 0
        return gradsum.Mean(total, long.sum())


class WrongCounts(Tagger):
    def counts(self, batch: Batch) -> dict[str, float]:
        return {"loss": len(batch[1]) + 1}

    def step(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch[0]).square().mean()
