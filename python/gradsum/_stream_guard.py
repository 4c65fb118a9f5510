"""Stops a job that steers its stream through state which the stream's readers never get."""

import collections

import numpy as np
import torch

from gradsum._errors import InputError
from gradsum._plain_bytes import encode
from gradsum._stream import Stream
from gradsum._task import Task

_MOST_ENTRIES = 256
_REMEDY = (
    "but the stream is read ahead, and from a copy of the task that doesn't train.\n"
    "Fix: let the stream read gradsum.progress(), or make the change in collate or step"
)


class StreamGuard:
    """Watches the small, plain attributes of the task and of its streams."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._streams: dict[Stream, dict[str, bytes]] = {}
        self._of_task: dict[str, bytes] = {}
        self._changes = collections.Counter[str]()

    def read_head(self, stream: Stream) -> int:
        """Return the head's size. The watch begins after it, since reading may move a counter."""
        size = len(stream)
        if stream not in self._streams:
            self._streams[stream], self._of_task = _settings(stream.dataset), _settings(self._task)
        return size

    def check(self) -> None:
        """Call it before each step. It may reseed the CPU's generators."""
        for stream, at_first in self._streams.items():
            if changed := _changed(at_first, _settings(stream.dataset)):
                raise InputError(f'the task changes its stream\'s "{changed[0]}", {_REMEDY}')
        before, self._of_task = self._of_task, _settings(self._task)
        changed = _changed(before, self._of_task)
        self._changes.update(changed)
        # A counter changes in every step, and a trial opens the stream twice.
        if any(self._changes[name].bit_count() == 1 for name in changed):
            for stream in self._streams:
                self._try_out(stream, changed)

    def _try_out(self, stream: Stream, changed: list[str]) -> None:
        attributes = {name: getattr(self._task, name, None) for name in self._changes}
        given, as_built = stream.open(0, attributes=attributes), stream.open(0)
        if not stream.first_digest(given).matches(stream.first_digest(as_built)):
            raise InputError(
                f'{given.name} depends on the task\'s "{changed[0]}", which has changed, {_REMEDY}'
            )


def _changed(before: dict[str, bytes], now: dict[str, bytes]) -> list[str]:
    return [name for name, value in now.items() if before.get(name) != value]


def _settings(owner: object) -> dict[str, bytes]:
    attributes = getattr(owner, "__dict__", {}).items()
    return {name: encode(value) for name, value in attributes if _is_setting(value)}


def _is_setting(value: object) -> bool:
    """Whether it is plain, and so small that it can be looked at in every step."""
    if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ENTRIES:
        entries = [*value, *value.values()] if isinstance(value, dict) else value
        return type(value) in (list, tuple, dict) and all(map(_is_single, entries))
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout == torch.strided and value.numel() <= _MOST_ENTRIES
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size <= _MOST_ENTRIES
    return _is_single(value)


def _is_single(value: object) -> bool:
    if type(value) is str:
        return len(value) <= _MOST_ENTRIES
    return value is None or type(value) in (bool, int, float)
