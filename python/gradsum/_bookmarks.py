"""Places in a stream that a reader can return to, and know that it has."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradsum._errors import InputError
from gradsum._plain_bytes import PLAIN_DATA, decode, encode
from gradsum._sample_digest import Digest, digest_of
from gradsum._stream import Stream
from gradsum._stream_cursor import Cursor
from gradsum._tree import NotPlainError

# The samples after a bookmark that its digest covers.
SAMPLES_COMPARED = 16
# As kMaxBookmarkBytes in common/protocol/limits.h.
_MOST_BYTES = 16 << 20
_MOST_SOURCES = 10_000


class Bookmark(NamedTuple):
    """As in model.proto."""

    shard: int
    epoch: int
    offset: int
    data: bytes

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.offset


class Navigator:
    """Makes the bookmarks of one shard, and opens it at them.

    A state_dict need not be exact: a shuffle buffer is often left out of it. So a bookmark also has
    a digest of the next samples, and a cursor that doesn't find those takes a slower way.
    """

    def __init__(self, stream: Stream, shard: int) -> None:
        self._stream, self._shard = stream, shard
        self.can_jump = True
        self._has_shuffle_buffer: bool | None = None
        # Set while the cursor's object is one that has loaded a state in this epoch.
        self._loaded: Digest | None = None

    def mark(self, cursor: Cursor) -> Bookmark | None:
        """Mark the cursor's place, unless the epoch ends there. It reads a few samples on."""
        offset, counters, state = cursor.offset, _counters(cursor.stream), self._save(cursor)
        if not (following := cursor.samples(range(offset, offset + SAMPLES_COMPARED))):
            return None
        data = encode((tuple(digest_of(following)), tuple(cursor.pace[:2]), counters, state))
        return Bookmark(self._shard, cursor.epoch, offset, data)

    def open(self, bookmark: Bookmark | None) -> Cursor:
        self._loaded = None
        if bookmark is None:
            cursor = self._stream.open(self._shard)
            if self._shard == 0:
                self._stream.check_repeats(cursor)
            return cursor
        digest, pace, counters, state = decode(bookmark.data)
        digest = Digest(*digest)
        if state is not None and self.can_jump:
            cursor = self._open_in(bookmark.epoch, pace)
            with contextlib.suppress(Exception):  # a slower way reports what is wrong with the data
                cursor.load(bookmark.offset, decode(state))
                if digest.matches(_digest_at(cursor, bookmark.offset)):
                    self._loaded = digest
                    return cursor
            self._stop_jumping(cursor, "its load_state_dict doesn't lead back to the same samples")
        for cursor in self._read_up_to(bookmark, pace, counters):
            if digest.matches(_digest_at(cursor, bookmark.offset)):
                return cursor
        raise InputError(
            f"{cursor.name} has other samples from {bookmark.offset} on in epoch "
            f"{bookmark.epoch + 1} than it had on another device or before the job resumed.\n"
            "Fix: give every worker the same files, and draw from a generator with a fixed seed, "
            "or from the global ones. To go on with other data, resume with --allow-change data"
        )

    def next_epoch(self, cursor: Cursor) -> Cursor:
        """Many streams start every later pass at the state that they have once loaded."""
        cursor.next_epoch()
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            return cursor
        fresh = self._open_in(cursor.epoch, cursor.pace[:2])
        first = _digest_at(cursor, 0)
        if first.matches(_digest_at(fresh, 0)):
            return cursor
        return fresh if first.matches(loaded) else self._replay(cursor.epoch)

    def _read_up_to(
        self, bookmark: Bookmark, pace: tuple[int, int], counters: dict[str, Any]
    ) -> Iterator[Cursor]:
        cursor = self._open_in(bookmark.epoch, pace)
        cursor.forget_before(bookmark.offset)
        # Earlier epochs can be left out unless the stream counts them, or carries on from them.
        if bookmark.epoch == 0 or _counters(cursor.stream) == counters:
            yield cursor
        if bookmark.epoch > 0:
            cursor = self._replay(bookmark.epoch)
            cursor.pace = cursor.pace._replace(offset=pace[0], steps=pace[1])
            yield cursor

    def _open_in(self, epoch: int, pace: tuple[int, int]) -> Cursor:
        cursor = self._stream.open(self._shard, epoch)
        cursor.pace = cursor.pace._replace(offset=pace[0], steps=pace[1])
        return cursor

    def _replay(self, epoch: int) -> Cursor:
        cursor = self._stream.open(self._shard)
        while cursor.epoch < epoch:
            cursor.next_epoch()
        return cursor

    def _save(self, cursor: Cursor) -> bytes | None:
        methods = ("state_dict", "load_state_dict")
        if not self.can_jump or not all(hasattr(cursor.stream, name) for name in methods):
            return None
        if self._has_shuffle_buffer is None:
            self._has_shuffle_buffer = _holds_shuffle_buffer(cursor.stream)
        if self._has_shuffle_buffer:
            self._stop_jumping(cursor, "its state_dict leaves out the buffer of its shuffle")
            return None
        # The rest of the bookmark needs room too.
        most = _MOST_BYTES // max(self._stream.shards, 1) // 2
        try:
            state = encode(cursor.save())
        except NotPlainError as error:
            self._stop_jumping(cursor, f"its state_dict holds {error}, and not only {PLAIN_DATA}")
            return None
        if len(state) <= most:
            return state
        self._stop_jumping(cursor, f"its state_dict takes more than {most:,} bytes")
        return None

    def _stop_jumping(self, cursor: Cursor, reason: str) -> None:
        self.can_jump = False
        logging.getLogger("gradsum").warning(
            "note: to go on in %s, gradsum reads past the used samples, since %s",
            cursor.name,
            reason,
        )


def _digest_at(cursor: Cursor, offset: int) -> Digest:
    cursor.forget_before(offset)
    return digest_of(cursor.samples(range(offset, offset + SAMPLES_COMPARED)))


def _holds_shuffle_buffer(stream: object) -> bool:
    """Looks for that of a Hugging Face stream, which a digest may miss in a mix of sources."""
    unseen, seen = [stream], set()
    while unseen:
        part = unseen.pop()
        if type(part).__name__ == "BufferShuffledExamplesIterable":
            return True
        for value in getattr(part, "__dict__", {}).values():
            for entry in value[:_MOST_SOURCES] if isinstance(value, list | tuple) else [value]:
                if hasattr(type(entry), "state_dict") and id(entry) not in seen:
                    seen.add(id(entry))
                    unseen.append(entry)
    return False


def _counters(stream: object) -> dict[str, int]:
    attributes = getattr(stream, "__dict__", {})
    return {name: value for name, value in attributes.items() if type(value) is int}
