"""A made-up log of which users clicked on which items. Half of its samples are clicks."""

import torch
from torch.utils.data import TensorDataset

TRAITS = 4


def click_log(split: str, size: int, users: int, items: int) -> TensorDataset:
    """Users tend to click on the items whose hidden traits match their own."""
    generator = torch.Generator().manual_seed(0)  # Both splits have the same users and items.
    tastes = torch.randn(users, TRAITS, generator=generator)
    traits = torch.randn(items, TRAITS, generator=generator)

    generator.manual_seed(1 if split == "train" else 2)
    user_ids = torch.randint(users, [size], generator=generator)
    item_ids = (items * torch.rand(size, generator=generator) ** 2).long()  # A few are popular.
    chance = torch.sigmoid(3 * (tastes[user_ids] * traits[item_ids]).sum(1))
    return TensorDataset(user_ids, item_ids, torch.rand(size, generator=generator) < chance)
