"""A plain task with torchmetrics objects and collected values."""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MaxMetric, Metric, PearsonCorrCoef
from torchmetrics.classification import MulticlassF1Score, MulticlassJaccardIndex

import gradsum


def samples(split):
    generator = torch.Generator().manual_seed(len(split))
    labels = torch.randint(3, (26 if split == "train" else 29,), generator=generator)
    inputs = torch.randn(len(labels), 6, generator=generator) + labels[:, None]
    return list(zip(inputs, labels, strict=True))


def as_masks(logits, labels):
    """So large that the metric's state is sent, and not these."""
    return logits[..., None].expand(-1, -1, 40_000), labels[:, None].expand(-1, 40_000)


class Seen(Metric):
    """It doesn't register its state."""

    def __init__(self):
        super().__init__()
        self.labels = []

    def update(self, labels):
        self.labels += labels.tolist()

    def compute(self):
        return torch.tensor(len(self.labels))

    def reset(self):
        super().reset()
        self.labels = []


class Measured(gradsum.Task):
    def __init__(self):
        self.f1, self.iou = MulticlassF1Score(3), MulticlassJaccardIndex(3)
        self.correlation, self.best = PearsonCorrCoef(), MaxMetric()
        self.seen = Seen()

    def model(self):
        torch.manual_seed(5)
        return nn.Linear(6, 3)

    def dataset(self, split):
        return samples(split)

    def step(self, model, batch):
        logits, labels = model(batch[0]), batch[1]
        self.iou.update(*as_masks(logits, labels))
        self.correlation.update(logits[:, 0], labels.float())
        self.seen.update(labels)
        return gradsum.Output(
            losses={"loss": F.cross_entropy(logits, labels)},
            metrics={"f1": self.f1(logits, labels), "iou": self.iou, "seen": self.seen},
            collect={"largest": logits.amax(1), "ones": (labels == 1).sum()},
        )

    def after_update(self, model):
        (batch,) = gradsum.collected()
        gradsum.log("median", batch["largest"].median())
        gradsum.log("ones", batch["ones"])
        gradsum.log("correlation", self.correlation.compute())
        self.correlation.reset()

    def evaluate(self, predictions):
        batches = gradsum.collected()
        correlation = self.correlation.compute()
        self.correlation.reset()
        self.best.update(correlation)
        return {
            "median": torch.cat([batch["largest"] for batch in batches]).median(),
            "ones": sum(batch["ones"] for batch in batches),
            "correlation": correlation,
        }

    def after_evaluation(self, model, results):
        gradsum.log("best", self.best.compute())


class NotAMean(Measured):
    def step(self, model, batch):
        logits = model(batch[0])
        return gradsum.Output({"loss": logits.square()}, collect={"spread": logits.std()})

    after_update = gradsum.Task.after_update
    evaluate = gradsum.Task.evaluate
