"""A Python task's data as the C++ step loop sees it. worker/task/workload.h has the contracts."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gradsum._attributes import Attributes, Obstacle
from gradsum._batch import pinned
from gradsum._bookmarks import Bookmark
from gradsum._dataset_guard import DatasetGuard
from gradsum._errors import InputError
from gradsum._loaders import Loaders
from gradsum._pipe import encode
from gradsum._progress import as_of_first_step, progress_set_to
from gradsum._sample_fields import sample_fields
from gradsum._sample_order import draw_order, order_size
from gradsum._samples import Batch, Request, Samples
from gradsum._seeds import hash64
from gradsum._stream_cursor import heartbeat
from gradsum._stream_guard import StreamGuard
from gradsum._stream_source import Positions, StreamNotes, StreamSource, copied
from gradsum._task import Task
from gradsum._task_loading import TaskSpec
from gradsum._task_members import overrides
from gradsum._terms import named_numbers


class _Fetched(NamedTuple):
    # Without the positions that lie past the end of a stream.
    request: Request
    samples: list[Any]
    notes: StreamNotes | None = None


class DataSource:
    def __init__(
        self,
        spec: TaskSpec,
        task: Task,
        samples: Samples,
        loaders: Loaders | None,
        attributes: Attributes,
        device: torch.device,
    ) -> None:
        self._spec, self._task, self._samples, self._loaders = spec, task, samples, loaders
        self._attributes, self._device = attributes, device
        self._streams = StreamSource(samples.streams, spec.batching, loaders)
        self.guard = DatasetGuard(samples, has_loaders=loaders is not None)
        self._stream_guard = StreamGuard(task)
        self._fetched: tuple[Request, _Fetched] | None = None
        if self.has_order() and self.is_stream("train"):
            raise InputError(
                "the task has sample_order, but its training set is an IterableDataset, which has "
                "no indices; let the stream give its samples in that order"
            )

    def describe(self, split: str) -> tuple[int, int]:
        return self._samples.describe(split)

    def is_stream(self, split: str) -> bool:
        return split in self._samples.streams

    def head_size(self, split: str) -> int:
        return self._stream_guard.read_head(self._samples.streams[split])

    def add_bookmark(self, shard: int, epoch: int, offset: int, data: bytes) -> None:
        self._streams.add_bookmark(Bookmark(shard, epoch, offset, data))

    def on_reading_past(self, callback: Callable[[], None]) -> None:
        heartbeat.callback = callback

    def has_order(self) -> bool:
        return overrides(self._task, "sample_order") and self._samples.datasets()[0] is not None

    def order(self, steps: int, epoch: int, seed: int) -> torch.Tensor:
        with self.guard.watching("sample_order"):
            return draw_order(self._task, self._samples.datasets()[0], steps, epoch, seed)

    def order_size(self, steps: int, epoch: int, seed: int) -> int:
        return order_size(self._task, self._samples.datasets()[0], steps, epoch, seed)

    def read_sample(self, split: str, index: int, seed: int) -> list[tuple[str, torch.Tensor]]:
        # Workers compare these samples, so each reads them as for the first step.
        first_step = as_of_first_step()
        return sample_fields(self._samples.fetch((split, [index], [seed], first_step))[0])

    def prefetch(
        self, requests: Sequence[Request], batches: Sequence[Positions | None] = ()
    ) -> None:
        self._streams.prefetch([(r, b) for r, b in zip(requests, batches, strict=False) if b])
        if self._loaders:
            self._loaders.prefetch([r for r in requests if not self.is_stream(r[0])])

    def fetch(self, request: Request, batch: Positions | None = None) -> None:
        self._fetched = request, self._read(request, batch)

    def take(
        self, request: Request, collate_seed: int | None = None, batch: Positions | None = None
    ) -> Batch:
        fetched, self._fetched = self._fetched, None
        read = fetched[1] if fetched and fetched[0] == request else self._read(request, batch)
        if not read.samples:
            return Batch(request[0], [], None, {}, stream=read.notes)
        made = self._samples.collate(read.request, read.samples, collate_seed)
        collated = made.collated if self._device.type == "cpu" else pinned(made.collated)
        return made._replace(collated=collated, stream=read.notes)

    def _read(self, request: Request, batch: Positions | None) -> _Fetched:
        split, indices, seeds, progress = request
        if not self.is_stream(split):
            return _Fetched(request, list((self._loaders or self._samples).fetch(request)))
        if batch is not None:
            self._stream_guard.check()
        reading = self._streams.read(request, batch)
        kept = [(i, s) for i, s in zip(indices, seeds, strict=True) if s in reading.samples]
        samples = [reading.samples[seed] for _, seed in kept]
        if overrides(self._task, "collate") or self._task.ragged:
            samples = copied(samples)
        request = split, [index for index, _ in kept], [seed for _, seed in kept], progress
        return _Fetched(request, samples, reading.notes)

    def reads_task(self) -> bool:
        runs_here = any(overrides(self._task, name) for name in ("collate", "counts"))
        # A stream's guard must see the task as the step will.
        return runs_here or self._loaders is None or self.is_stream("train")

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
