"""The functions that a task calls. A process has one task, so their state is global."""

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from gradsum._errors import InputError

# The fields of worker/task/progress.h, in order.
ProgressFields = tuple[int, int, int | None, int | None, str, bool, bool, bool]
AT_START: ProgressFields = (0, 0, None, None, "", False, False, False)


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
    evaluation_is_next: bool = False
    """In after_update: an evaluation follows this step."""
    training_is_done: bool = False
    """In after_update and after_evaluation: no step follows."""
    total_epochs: int | None = None
    """None if the job gives its length in steps."""
    samples: int | None = None
    """In step: the number of samples in this call."""
    eval_batch: int | None = None
    """In step, in evaluation: the batch's number, from 0."""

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
    total_epochs: int | None = None
    # The last two fields of Progress.
    call: tuple[int | None, int | None] = (None, None)
    collected: list[dict[str, Any]] | None = None
    logged: dict[str, float] = field(default_factory=dict)


current = _Current()


def progress() -> Progress:
    """Say how far training has come. In a dataset, describe the step that the sample is for."""
    fields = current.fields
    is_leader = fields[5] and not current.probing
    return Progress(*fields[:5], is_leader, *fields[6:], current.total_epochs, *current.call)


def stop() -> None:
    """End the job as finished, after this step. Only a hook may call this."""
    if not current.in_hook:
        raise InputError(
            "gradsum.stop() was called outside a hook; "
            "call it in before_update, after_update or after_evaluation"
        )
    current.wants_stop = True


def log(name: str, value: SupportsFloat) -> None:
    """Add a metric to the record of the step or the evaluation. Only a hook may call this."""
    # Imported late, so that Ctrl-C is set up before torch's slow import.
    from gradsum._terms import named_numbers

    if not current.in_hook:
        raise InputError(
            "gradsum.log() was called outside a hook; call it in before_update, after_update or "
            "after_evaluation. The step and evaluate return their metrics"
        )
    current.logged |= named_numbers({name: value}, "gradsum.log")


def collected() -> list[dict[str, Any]]:
    """What the step gave as Output(collect=...), as one dict for each whole batch.

    In before_update and after_update that is one batch, and in evaluate all of the set's batches.
    """
    if current.collected is None:
        raise InputError(
            "gradsum.collected() works only in before_update, after_update and evaluate"
        )
    return current.collected


@contextlib.contextmanager
def offering(batches: list[dict[str, Any]] | None) -> Iterator[None]:
    current.collected = batches
    try:
        yield
    finally:
        current.collected = None


def as_of_first_step() -> ProgressFields:
    return (0, 0, *current.fields[2:4], *AT_START[4:])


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
