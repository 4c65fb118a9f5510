"""A Python task's data as the C++ step loop sees it. worker/task/workload.h has the contracts."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsum._attributes import Attributes, Obstacle
from gradsum._batch import pinned
from gradsum._errors import InputError
from gradsum._loaders import Loaders
from gradsum._pipe import encode
from gradsum._progress import current, progress_set_to
from gradsum._sample_fields import sample_fields
from gradsum._samples import Batch, Request, Samples, hash64
from gradsum._task import Task
from gradsum._task_loading import TaskSpec
from gradsum._task_members import overrides
from gradsum._terms import named_numbers


@dataclass
class DataSource:
    _spec: TaskSpec
    _task: Task
    _samples: Samples
    _loaders: Loaders | None
    _attributes: Attributes
    _device: torch.device
    _fetched: tuple[Request | None, Sequence[Any]] = (None, ())

    def describe(self, split: str) -> tuple[int, int]:
        return self._samples.describe(split)

    def read_sample(self, split: str, index: int, seed: int) -> list[tuple[str, torch.Tensor]]:
        # Workers compare these samples, so each reads them as for the first step.
        first_step = (0, 0, current.fields[2], current.fields[3], "", False)
        return sample_fields(self._samples.fetch((split, [index], [seed], first_step))[0])

    def prefetch(self, requests: Sequence[Request]) -> None:
        if self._loaders:
            self._loaders.prefetch(requests)

    def fetch(self, request: Request) -> None:
        self._fetched = request, (self._loaders or self._samples).fetch(request)

    def take(self, request: Request, collate_seed: int | None = None) -> Batch:
        if self._fetched[0] != request:
            self.fetch(request)
        (_, samples), self._fetched = self._fetched, (None, ())
        batch = self._samples.collate(request, list(samples), collate_seed)
        return (
            batch if self._device.type == "cpu" else batch._replace(collated=pinned(batch.collated))
        )

    def reads_task(self) -> bool:
        runs_here = any(overrides(self._task, name) for name in ("collate", "counts"))
        return runs_here or self._loaders is None

    def check_seeding(self, request: Request) -> None:
        _check_dataset_seeding(self._samples, self._spec, request)
        with contextlib.suppress(Exception):  # training reports what fails
            self.fetch(request)
            self._attributes.mark()
            self.take(request)
        for change in self._attributes.changes():
            if change.obstacle == Obstacle.GENERATOR:
                raise InputError(
                    f'collate draws from a random generator of its own, in "{change.name}", '
                    "so all devices would draw the same numbers.\nFix: draw from the global "
                    "generators of torch, NumPy or random, which gradsum seeds for each call"
                )

    def counts(self, batch: Batch) -> dict[str, float] | None:
        with progress_set_to(batch.progress):
            counts = self._task.counts(batch.collated)
        return None if counts is None else named_numbers(counts, "counts")


def _check_dataset_seeding(samples: Samples, spec: TaskSpec, request: Request) -> None:
    """Refuse samples that depend on a random generator which gradsum doesn't seed.

    A generator that the system seeds is allowed, since each process then has other draws.
    """
    try:
        if _digest(samples, request) == _digest(samples, request):
            return
        fresh = [Loaders(spec, 1), Loaders(spec, 1)]
        try:
            if _digest(fresh[0], request) != _digest(fresh[1], request):
                return
        finally:
            for loaders in fresh:
                loaders.close()
    except Exception:
        return  # training reports a sample that can't be loaded, and needn't pickle any
    raise InputError(
        "the dataset gives other samples when it is read again with the same seeds, and every "
        "process gets the same series of them. So it has a seeded random generator of its own, or "
        "changes its samples in place.\nFix: draw from the global generators of torch, NumPy or "
        "random, which gradsum seeds for each sample. Or seed your generator from them in "
        "__getitem__, as in np.random.default_rng(random.getrandbits(64))"
    )


def _digest(source: Samples | Loaders, request: Request) -> int:
    return hash64(bytes(encode(source.fetch(request))))
