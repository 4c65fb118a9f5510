"""Average precision, which ranks the detections of all images against each other."""

from typing import TypedDict

import torch


class Detections(TypedDict):
    """One image's boxes, as (left, top, right, bottom), with the highest score first."""

    scores: torch.Tensor
    boxes: torch.Tensor
    true_boxes: torch.Tensor


def area(boxes: torch.Tensor) -> torch.Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)


def iou(box: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    shared = area(torch.cat([box[:2].maximum(others[:, :2]), box[2:].minimum(others[:, 2:])], 1))
    return shared / (area(box) + area(others) - shared)


def hits(image: Detections, min_iou: float) -> list[bool]:
    """Says which detections are right. A true box goes to the first one that fits it."""
    unclaimed, result = image["true_boxes"], []
    for box in image["boxes"]:
        overlap = iou(box, unclaimed)
        result.append(bool((overlap >= min_iou).any()))
        if result[-1]:
            unclaimed = unclaimed[torch.arange(len(unclaimed)) != overlap.argmax()]
    return result


def average_precision(images: list[Detections], min_iou: float) -> float:
    """The area under the precision-recall curve, without interpolation."""
    ranking = torch.cat([image["scores"] for image in images]).argsort(descending=True, stable=True)
    right = torch.tensor([hit for image in images for hit in hits(image, min_iou)])[ranking]
    precision = right.cumsum(0) / torch.arange(1, len(right) + 1)
    true_boxes = sum(len(image["true_boxes"]) for image in images)
    return float(precision[right].sum()) / max(true_boxes, 1)
