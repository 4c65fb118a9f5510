"""A task's datasets, and seeded reads from them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from gradsum._batch import extents
from gradsum._collate import SampleMismatchError, outline_fields
from gradsum._errors import InputError, raise_with_context, type_name
from gradsum._first_use import first_goes_alone
from gradsum._progress import AT_START, ProgressFields, progress_set_to
from gradsum._seeds import hash64, seed_cpu
from gradsum._stream import Stream
from gradsum._task import Task
from gradsum._task_loading import TaskSpec

# The split, the samples' indices, a seed for each, and the step that the samples are for.
Request = tuple[str, Sequence[int], Sequence[int], ProgressFields]

# Keeps collate from repeating the draws of the first sample.
_COLLATE_SALT = 0x9E3779B97F4A7C15


class Batch(NamedTuple):
    split: str
    # Whether each requested sample counts. A dataset gives None for an unreadable sample.
    counted: list[bool]
    collated: Any
    outline: dict[str, str]
    progress: ProgressFields = AT_START
    # The StreamNotes, where a training stream was read.
    stream: object = None
    first_index: int = 0

    @property
    def size(self) -> int:
        return sum(self.counted)


class Samples:
    """`fetch` and `collate` reseed the CPU's generators."""

    def __init__(self, task: Task, spec: TaskSpec) -> None:
        self._task = task
        self._datasets: dict[str, Any] = {}
        self._has_own_collate = getattr(task.collate, "__func__", None) is not Task.collate
        self.streams: dict[str, Stream] = {}
        with first_goes_alone(spec.folder):
            for split in ("train", "eval"):
                seed_cpu(spec.seed)
                dataset = self._datasets[split] = task.dataset(split)
                if isinstance(dataset, IterableDataset):
                    self.streams[split] = Stream(task, split, dataset, spec)
                else:
                    _check_has_index(dataset, split)

    def datasets(self) -> list[Any]:
        """The training set comes first."""
        return list(self._datasets.values())

    def describe(self, split: str) -> tuple[int, int]:
        """Return the size and the fingerprint."""
        dataset = self._datasets[split]
        if dataset is None:
            return 0, 0
        fingerprint = getattr(dataset, "fingerprint", None)
        size = self.streams[split].size if split in self.streams else len(dataset)
        if not isinstance(fingerprint, str):
            return size, 0
        return size, hash64(fingerprint.encode(errors="surrogatepass"))

    def fetch(self, request: Request) -> list[Any]:
        with progress_set_to(request[3]):
            return self._fetch(*request[:3])

    def collate(self, request: Request, samples: list[Any], seed: int | None = None) -> Batch:
        split, indices, seeds, progress = request
        seed = seeds[0] ^ _COLLATE_SALT if seed is None else seed
        with progress_set_to(progress):
            batch = self._make_batch(split, indices, samples, seed)
        return batch._replace(progress=progress, first_index=indices[0])

    def _fetch(self, split: str, indices: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        dataset, samples = self.streams.get(split, self._datasets[split]), []
        # Seeding takes far longer than such a lookup.
        may_draw = not _is_plain_lookup(dataset)
        for index, seed in zip(indices, seeds, strict=True):
            if may_draw:
                seed_cpu(seed)
            try:
                samples.append(dataset[index])
            except BaseException as error:
                raise_with_context(error, f"can't load sample {index} of the {split} set")
        return samples

    def _make_batch(
        self, split: str, indices: Sequence[int], samples: list[Any], seed: int
    ) -> Batch:
        counted = [sample is not None for sample in samples]
        readable = list(itertools.compress(samples, counted))
        if not self._has_own_collate:
            outline = outline_fields(readable[0], self._task.ragged) if readable else {}
            return Batch(split, counted, self._collate(indices, samples, seed), outline)
        if not readable:
            try:
                collated = self._collate(indices, samples, seed)
            except Exception:
                collated = None  # collate had no samples left, unlike on a whole batch
            return Batch(split, [any(map(all, extents(collated)))] * len(samples), collated, {})
        collated = self._collate(indices, list(samples), seed)
        # A collate that replaces unreadable samples makes a larger batch than it does without them.
        if not all(counted) and extents(collated) != extents(self._collate((), readable, seed)):
            counted = [True] * len(samples)
        return Batch(split, counted, collated, {})

    def _collate(self, indices: Sequence[int], samples: list[Any], seed: int) -> Any:
        indices = [i for i, sample in zip(indices, samples, strict=False) if sample is not None]
        seed_cpu(seed)
        try:
            return self._task.collate(samples)
        except SampleMismatchError as error:
            if error.size != len(indices):
                raise  # the task's own collate passed other samples on
            other, first = f"sample {indices[error.position]}", f"sample {indices[0]}"
            raise InputError(error.explain(other, first)) from error


def _is_plain_lookup(dataset: Any) -> bool:
    """Whether indexing `dataset` runs none of the user's code, as a subclass might."""
    if type(dataset) is TensorDataset:
        return all(map(_is_plain_lookup, dataset.tensors))
    if type(dataset) is Subset:
        return _is_plain_lookup(dataset.dataset) and _is_plain_lookup(dataset.indices)
    return type(dataset) in (list, tuple, range, np.ndarray, torch.Tensor)


def _check_has_index(dataset: Any, split: str) -> None:
    said = f'the task\'s dataset("{split}") returned'
    if isinstance(dataset, DataLoader):
        raise InputError(f"{said} a DataLoader; return its .dataset, as gradsum makes the batches")
    has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if dataset is not None and not has_index:
        raise InputError(
            f"{said} {type_name(dataset)}; return a list, an object with __len__ and __getitem__, "
            "or a torch.utils.data.IterableDataset"
        )
