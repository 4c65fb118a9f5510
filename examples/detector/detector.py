"""Finds shapes by their centres. Each of its three losses has a count of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from average_precision import Detections, average_precision
from shapes import UNLABELLED, Shapes
from torch import nn

import gradsum

STRIDE = 4


class Detector(gradsum.Task):
    ragged = ("boxes", "kinds")

    def __init__(self, width: int = 24, train_size: int = 2048, eval_size: int = 200) -> None:
        self.width = width
        self.sizes = {"train": train_size, "eval": eval_size}

    def model(self) -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, stride in [(3, 2), (self.width, 2), (self.width, 1), (self.width, 1)]:
            layers += [nn.Conv2d(inputs, self.width, 3, stride, 1, bias=False)]
            layers += [nn.BatchNorm2d(self.width), nn.ReLU()]
        # For each cell: whether a centre is in it, the four edges from its middle, and two kinds.
        return nn.Sequential(*layers, nn.Conv2d(self.width, 1 + 4 + 2, 1))

    def dataset(self, split: str) -> Shapes:
        return Shapes(split, self.sizes[split])

    def step(self, model: nn.Module, batch: dict[str, Any]) -> gradsum.Output:
        cells = model(batch["image"]).float().permute(0, 2, 3, 1)
        centre_logits, kind_logits = cells[..., 0] - 3, cells[..., 5:]  # Centres are rare.
        middles = torch.arange(cells.shape[1], device=cells.device) + 0.5
        xs, ys = torch.meshgrid(middles, middles, indexing="xy")
        found = (torch.stack([xs - 1, ys - 1, xs + 1, ys + 1], -1) + cells[..., 1:5]) * STRIDE

        boxes, kinds = torch.cat(batch["boxes"]), torch.cat(batch["kinds"])
        image = torch.cat([torch.full_like(each, i) for i, each in enumerate(batch["kinds"])])
        column, row = ((boxes[:, :2] + boxes[:, 2:]) / (2 * STRIDE)).long().unbind(1)
        centres = torch.zeros_like(centre_logits)
        centres[image, row, column] = 1

        centre_loss = F.binary_cross_entropy_with_logits(centre_logits, centres, reduction="sum")
        box_errors = (found[image, row, column] - boxes).abs()
        at_centres = kind_logits[image, row, column]
        return gradsum.Output(
            losses={
                "centre": gradsum.Mean(centre_loss, centres.sum(), floor=1),
                "box": gradsum.Mean(box_errors.sum(), box_errors.numel(), weight=0.5),
                "kind": F.cross_entropy(at_centres, kinds, ignore_index=UNLABELLED),
            },
            metrics={"boxes": gradsum.Sum(len(boxes))},
            predictions=None if model.training else detect(centre_logits, found, batch["boxes"]),
        )

    def evaluate(self, predictions: list[Detections]) -> dict[str, float]:
        return {f"ap{level}": average_precision(predictions, level / 100) for level in (50, 75)}


def detect(logits: torch.Tensor, found: torch.Tensor, true: list[torch.Tensor]) -> list[Detections]:
    peaks = logits.sigmoid() * (logits == F.max_pool2d(logits, 3, stride=1, padding=1))
    scores, best = peaks.flatten(1).topk(5)
    boxes = found.flatten(1, 2).take_along_dim(best[..., None], 1)
    return [Detections(scores=scores[i], boxes=boxes[i], true_boxes=t) for i, t in enumerate(true)]
