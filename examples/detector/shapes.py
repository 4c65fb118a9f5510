"""Pictures of up to three squares and discs, drawn on demand."""

import random

import torch

SIDE = 48
SQUARE, DISC, UNLABELLED = 0, 1, -100


class Shapes:
    def __init__(self, split: str, size: int) -> None:
        self.split = split
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        scene = random.Random(f"{self.split} {index}")
        # gradsum seeds each fetch, so this noise changes with the epoch but not with the devices.
        image = 0.1 * torch.randn(3, SIDE, SIDE)
        ys, xs = torch.arange(SIDE)[:, None] + 0.5, torch.arange(SIDE) + 0.5
        boxes, kinds = [], []
        for _ in range(scene.randint(0, 3)):
            radius, kind = scene.uniform(4, 8), scene.choice([SQUARE, DISC])
            x, y = (scene.uniform(radius, SIDE - radius) for _ in range(2))
            dx, dy = (xs - x).abs(), (ys - y).abs()
            distance = torch.maximum(dx, dy) if kind == SQUARE else torch.hypot(dx, dy)
            image[:, distance < radius] += torch.tensor([[scene.uniform(0.3, 1)] for _ in "rgb"])
            boxes.append([x - radius, y - radius, x + radius, y + radius])
            kinds.append(UNLABELLED if scene.random() < 0.2 else kind)
        return {
            "image": image,
            "boxes": torch.tensor(boxes).reshape(-1, 4),
            "kinds": torch.tensor(kinds, dtype=torch.int64),
        }
