"""A task's datasets, and seeded reads from them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from gradsum._collate import SampleMismatchError
from gradsum._errors import InputError, type_name
from gradsum._seeds import seed_cpu
from gradsum._task import Task

# The split, the samples' indices, and a seed for each.
Request = tuple[str, Sequence[int], Sequence[int]]

# Keeps collate from repeating the draws of the first sample.
_COLLATE_SALT = 0x9E3779B97F4A7C15


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


class Samples:
    """`fetch` and `collate` reseed the CPU's generators."""

    def __init__(self, task: Task, seed: int) -> None:
        self._task = task
        self._datasets: dict[str, Any] = {}
        for split in ("train", "eval"):
            seed_cpu(seed)
            self._datasets[split] = _checked(task.dataset(split), split)

    def describe(self, split: str) -> tuple[int, int]:
        """Return the size and the fingerprint."""
        dataset = self._datasets[split]
        if dataset is None:
            return 0, 0
        fingerprint = getattr(dataset, "fingerprint", None)
        if not isinstance(fingerprint, str):
            return len(dataset), 0
        return len(dataset), hash64(fingerprint.encode(errors="surrogatepass"))

    def fetch(self, request: Request) -> list[Any]:
        split, indices, seeds = request
        dataset, samples = self._datasets[split], []
        # Seeding takes far longer than such a lookup.
        may_draw = not _is_plain_lookup(dataset)
        for index, seed in zip(indices, seeds, strict=True):
            if may_draw:
                seed_cpu(seed)
            try:
                samples.append(dataset[index])
            except BaseException as error:
                context = f"can't load sample {index} of the {split} set"
                if isinstance(error, InputError):
                    raise InputError(f"{context}: {error}") from error
                error.add_note(context)
                raise
        return samples

    def collate(self, request: Request, samples: list[Any]) -> Any:
        _, indices, seeds = request
        seed_cpu(seeds[0] ^ _COLLATE_SALT)
        try:
            return self._task.collate(samples)
        except SampleMismatchError as error:
            if error.size != len(indices):
                raise  # the task's own collate passed other samples on
            other, first = f"sample {indices[error.position]}", f"sample {indices[0]}"
            raise InputError(error.explain(other, first)) from error


def _is_plain_lookup(dataset: Any) -> bool:
    """Whether indexing it runs none of the user's code. A subclass's may."""
    if type(dataset) is TensorDataset:
        return all(map(_is_plain_lookup, dataset.tensors))
    if type(dataset) is Subset:
        return _is_plain_lookup(dataset.dataset) and _is_plain_lookup(dataset.indices)
    return type(dataset) in (list, tuple, range, np.ndarray, torch.Tensor)


def _checked(dataset: Any, split: str) -> Any:
    said = f'the task\'s dataset("{split}") returned'
    if isinstance(dataset, DataLoader):
        raise InputError(f"{said} a DataLoader; return its .dataset, as gradsum makes the batches")
    has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not (dataset is None or has_index):
        what = "an IterableDataset" if isinstance(dataset, IterableDataset) else type_name(dataset)
        raise InputError(
            f"{said} {what}, but gradsum picks samples by index; "
            "return a list, or an object with __len__ and __getitem__"
        )
    return dataset
