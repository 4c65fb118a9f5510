"""gradsum.progress() and gradsum.stop(). A process has one task, so their state is global."""

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gradsum._errors import InputError

# The fields of worker/task/progress.h, in order.
ProgressFields = tuple[int, int, int | None, int | None, str, bool]
AT_START: ProgressFields = (0, 0, None, None, "", False)


@dataclass(frozen=True)
class Progress:
    """How far training has come. The totals are None until the datasets have been built."""

    steps_done: int
    epochs_done: int
    steps_per_epoch: int | None
    total_steps: int | None
    _record: str = field(repr=False)
    is_leader: bool
    """True on one device, and never in a call that only tries the task out."""

    @functools.cached_property
    def record(self) -> dict[str, Any] | None:
        """The last step's line of metrics.jsonl. None before the first step, and in a dataset."""
        return parse_record(self._record) if self._record else None


@dataclass
class _Current:
    fields: ProgressFields = AT_START
    probing: bool = False
    in_hook: bool = False
    wants_stop: bool = False


current = _Current()


def progress() -> Progress:
    """Say how far training has come. In a dataset, describe the step that the sample is for."""
    fields = current.fields
    return Progress(*fields[:5], fields[5] and not current.probing)


def stop() -> None:
    """End the job as finished, after this step. Only a hook may call this."""
    if not current.in_hook:
        raise InputError(
            "gradsum.stop() was called outside a hook; "
            "call it in before_update, after_update or after_evaluation"
        )
    current.wants_stop = True


def parse_record(line: str) -> dict[str, Any]:
    """A record has null where a number was not finite."""
    return {key: math.nan if value is None else value for key, value in json.loads(line).items()}


@contextlib.contextmanager
def progress_set_to(fields: ProgressFields) -> Iterator[None]:
    before, current.fields = current.fields, fields
    try:
        yield
    finally:
        current.fields = before
