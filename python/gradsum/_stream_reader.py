"""Answers requests for a stream's samples, in a device's process or in one of its loaders."""

from collections import deque
from typing import Any, NamedTuple

from gradsum._bookmarks import SAMPLES_COMPARED, Bookmark, Navigator
from gradsum._progress import ProgressFields, progress_set_to
from gradsum._sample_digest import Digest, digest_of
from gradsum._stream import Stream
from gradsum._stream_cursor import Cursor, heartbeat

_SAMPLES_BETWEEN_BOOKMARKS = 256
# A large state is saved less often.
_STATE_BYTES_FOR_EACH_SAMPLE = 64
_BOOKMARKS_KEPT = 4
_SAMPLES_IN_A_DIGEST = 4


class Ask(NamedTuple):
    """The ranges hold offsets in one shard's epoch."""

    split: str
    shard: int
    progress: ProgressFields
    # The shard's part of the batch, and the samples of it that are wanted.
    batch: range
    wanted: range
    # Where the epoch ends is to be found out, if that is before this offset.
    looks_to: int
    # One that the coordinator has sent since the last ask.
    bookmark: Bookmark | None


class Answer(NamedTuple):
    # Fewer than were wanted if the epoch ends before.
    samples: list[Any]
    size: int | None
    digest: Digest | None
    bookmark: Bookmark | None


class StreamReaders:
    def __init__(self, streams: dict[str, Stream]) -> None:
        self._streams = streams
        self._readers: dict[tuple[str, int], _TrainingReader | _EvaluationReader] = {}

    def answer(self, ask: Ask) -> Answer:
        """It reseeds the CPU's generators."""
        heartbeat.reset()
        key = ask.split, ask.shard
        if key not in self._readers:
            kind = _TrainingReader if ask.split == "train" else _EvaluationReader
            self._readers[key] = kind(self._streams[ask.split], ask.shard)
        try:
            with progress_set_to(ask.progress):
                return self._readers[key].answer(ask)
        except BaseException:
            self._readers[key].close()  # an iterator that has raised gives nothing more
            raise


class _EvaluationReader:
    """Each evaluation reads a new object, so that all see the same samples."""

    def __init__(self, stream: Stream, shard: int) -> None:
        self._stream, self._shard = stream, shard
        self._cursor: Cursor | None = None

    def answer(self, ask: Ask) -> Answer:
        steps, epochs = ask.progress[:2]
        cursor = self._cursor
        if cursor is None or cursor.first > ask.wanted.start or cursor.pace.steps != steps:
            cursor = self._cursor = self._stream.open(self._shard)
            cursor.pace = cursor.pace._replace(steps=steps)
            cursor.epochs_done = epochs
        # The pass before this one may be asked for again.
        cursor.forget_before(ask.wanted.start - len(ask.wanted) - 1)
        return Answer(cursor.samples(ask.wanted), cursor.size, None, None)

    def close(self) -> None:
        self._cursor = None


class _TrainingReader:
    def __init__(self, stream: Stream, shard: int) -> None:
        self._navigator = Navigator(stream, shard)
        self._cursor: Cursor | None = None
        self._given: Bookmark | None = None
        self._own: deque[Bookmark] = deque(maxlen=_BOOKMARKS_KEPT)
        # The place of the next bookmark.
        self._due = (0, 0)

    def answer(self, ask: Ask) -> Answer:
        self._given = ask.bookmark or self._given
        steps, epoch, steps_per_epoch, total_steps = ask.progress[:4]
        batch = ask.batch
        cursor = self._cursor = self._reach(epoch, batch.start)
        cursor.pace = cursor.pace._replace(
            offset=batch.start,
            steps=steps,
            steps_per_epoch=steps_per_epoch,
            total_steps=total_steps,
        )
        # The batch before this one may not have been committed yet.
        cursor.forget_before(batch.start - cursor.pace.part)
        self._read_to(cursor, ask.looks_to)

        digest = bookmark = None
        if (ask.wanted != batch or batch.start == 0) and (part := cursor.samples(batch)):
            digest = digest_of(part[:: -(len(part) // _SAMPLES_IN_A_DIGEST + 1)])
        latest = self._latest(epoch, batch.start)
        # One call reports it, with the first batch that may go on from it.
        is_new = latest is not None and latest.place > (epoch, batch.start - cursor.pace.part)
        if is_new and ask.wanted.start == batch.start:
            bookmark = latest
        size = cursor.size if cursor.offset < ask.looks_to else None
        return Answer(cursor.samples(ask.wanted), size, digest, bookmark)

    def close(self) -> None:
        self._cursor = None

    def _latest(self, epoch: int, offset: int) -> Bookmark | None:
        known = (b for b in (self._given, *self._own) if b and b.place <= (epoch, offset))
        return max(known, key=lambda bookmark: bookmark.place, default=None)

    def _reach(self, epoch: int, offset: int) -> Cursor:
        """Return a cursor in that epoch which has forgotten nothing from `offset` on."""
        cursor, bookmark = self._cursor, self._latest(epoch, offset)
        if (
            cursor is None
            or (cursor.epoch, cursor.first) > (epoch, offset)
            or (bookmark and self._is_worth_a_jump(cursor, bookmark))
        ):
            cursor = self._navigator.open(bookmark)
        while cursor.epoch < epoch:
            cursor = self._navigator.next_epoch(cursor)
        return cursor

    def _is_worth_a_jump(self, cursor: Cursor, bookmark: Bookmark) -> bool:
        is_far = bookmark.place > (cursor.epoch, cursor.offset + _SAMPLES_BETWEEN_BOOKMARKS)
        return is_far and self._navigator.can_jump and hasattr(cursor.stream, "state_dict")

    def _read_to(self, cursor: Cursor, end: int) -> None:
        # Before an epoch's first sample, a stream's state is still that of the last epoch's end.
        due = max(self._due[1] if self._due[0] == cursor.epoch else 0, SAMPLES_COMPARED)
        while (due := max(due, cursor.offset)) < end and cursor.size is None:
            cursor.samples(range(cursor.offset, due))
            if cursor.size is not None or not (bookmark := self._navigator.mark(cursor)):
                break
            self._own.append(bookmark)
            by_size = len(bookmark.data) // _STATE_BYTES_FOR_EACH_SAMPLE
            due += max(_SAMPLES_BETWEEN_BOOKMARKS, cursor.pace.part, by_size)
        self._due = cursor.epoch, due
        cursor.samples(range(cursor.offset, end))
