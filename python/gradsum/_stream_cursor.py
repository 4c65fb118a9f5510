"""Reads one stream object forward, from epoch to epoch."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsum._errors import raise_with_context
from gradsum._progress import AT_START, progress_set_to
from gradsum._seeds import hash64, seed_cpu

# Bounds the memory that reading past samples takes.
_MOST_AT_ONCE = 256
_SECONDS_BETWEEN_BEATS = 1


class _Heartbeat:
    """Tells of a long read past samples, so that it is not taken for a hang."""

    def __init__(self) -> None:
        self.callback: Callable[[], None] = lambda: None
        self.reset()

    def reset(self) -> None:
        self._last = time.monotonic()

    def beat(self) -> None:
        if time.monotonic() - self._last > _SECONDS_BETWEEN_BEATS:
            self.reset()
            self.callback()


heartbeat = _Heartbeat()


class Pace(NamedTuple):
    """Tells which step a sample is for: those from `offset` on are for the step after `steps`."""

    offset: int
    steps: int
    # The samples that a step takes, or 0 if all are for the same step.
    part: int
    drop_last: bool
    steps_per_epoch: int | None
    total_steps: int | None

    def steps_before(self, offset: int) -> int:
        return max(self.steps + (offset - self.offset) // self.part, 0) if self.part else self.steps

    def left_in_step(self, offset: int) -> int:
        return self.part - (offset - self.offset) % self.part if self.part else _MOST_AT_ONCE


class Cursor:
    """Keeps the samples that it has read, until it is told to forget them.

    The stream has the global random generators to itself, so what it draws depends only on `key`
    and the epoch. Reading leaves the CPU's generators in that state.
    """

    def __init__(self, stream: Any, name: str, key: object, epoch: int, pace: Pace) -> None:
        self.stream, self.name, self._key = stream, name, key
        self.pace = pace
        self._begin(epoch)

    @property
    def offset(self) -> int:
        """How many of the epoch's samples have been read."""
        return self.first + len(self._kept)

    def samples(self, offsets: range) -> list[Any]:
        """There are fewer at the epoch's end. None of them may have been forgotten."""
        self._read_to(offsets.stop)
        return self._kept[offsets.start - self.first : max(offsets.stop - self.first, 0)]

    def forget_before(self, offset: int) -> None:
        """Read past the samples before `offset`."""
        while True:
            count = min(max(offset - self.first, 0), len(self._kept))
            del self._kept[:count]
            self.first += count
            if self.first >= offset or self.size is not None:
                return
            self._read_to(min(offset, self.first + _MOST_AT_ONCE), is_past=True)

    def next_epoch(self) -> None:
        while self.size is None:
            self.forget_before(self.offset + _MOST_AT_ONCE)
        last = self.size if self.pace.drop_last else self.size + self.pace.part - 1
        self.pace = self.pace._replace(offset=0, steps=self.pace.steps_before(last))
        self._begin(self.epoch + 1)

    def save(self) -> tuple[Any, dict[str, Any]]:
        """The stream's state_dict, and the states of the generators that it has drawn from."""
        drawn = {
            name: state
            for name, state in self._generators.items()
            if not _are_same(state, self._at_first[name])
        }
        return self.stream.state_dict(), drawn

    def load(self, offset: int, saved: tuple[Any, dict[str, Any]]) -> None:
        """Call it before anything is read."""
        self.stream.load_state_dict(saved[0])
        self._generators |= saved[1]
        self.first = offset

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        # For gradsum.progress(). In evaluation it is that of training.
        self.epochs_done = epoch
        # The offset of the first sample that is kept.
        self.first = 0
        # Known once the epoch has ended.
        self.size: int | None = None
        self._kept: list[Any] = []
        self._iterator: Iterator[Any] | None = None
        seed_cpu(hash64(repr((self._key, epoch)).encode()))
        self._at_first = _get_generators()
        self._generators: dict[str, Any] = dict(self._at_first)

    def _read_to(self, end: int, is_past: bool = False) -> None:
        if self.offset >= end or self.size is not None:
            return
        _set_generators(self._generators)
        try:
            while self.offset < end and self.size is None:
                self._read(min(end - self.offset, self.pace.left_in_step(self.offset)))
                if is_past:
                    heartbeat.beat()
        except BaseException as error:
            context = f"can't read sample {self.offset} of {self.name}, in epoch {self.epoch + 1}"
            raise_with_context(error, context)
        self._generators = _get_generators()

    def _read(self, count: int) -> None:
        end, pace = self.offset + count, self.pace
        steps = pace.steps_before(self.offset)
        totals = pace.steps_per_epoch, pace.total_steps
        with progress_set_to((steps, self.epochs_done, *totals, *AT_START[4:])):
            if self._iterator is None:
                self._iterator = iter(self.stream)
            self._kept += itertools.islice(self._iterator, count)
        if self.offset < end:
            self.size = self.offset


def _get_generators() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "random": random.getstate(),
    }


def _set_generators(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["random"])


def _are_same(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor):
        return torch.equal(state, other)
    return all(np.array_equal(part, others) for part, others in zip(state, other, strict=True))
