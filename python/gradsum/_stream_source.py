"""Puts the samples of a call together from the shards of a stream."""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsum._bookmarks import Bookmark
from gradsum._errors import InputError
from gradsum._loaders import Loaders
from gradsum._pipe import encode
from gradsum._sample_digest import Digest
from gradsum._samples import Request
from gradsum._stream import Stream
from gradsum._stream_reader import Answer, Ask, StreamReaders
from gradsum._task_loading import Batching

# The positions at which a batch begins and ends.
Positions = tuple[int, int]
# An ask for each shard, with the seeds of its samples.
_Asks = list[tuple[Sequence[int], Ask]]
# The checks may ask again for the samples of this batch and of the one before it.
_BATCHES_REMEMBERED = 3


@dataclass
class StreamNotes:
    """As in step.proto."""

    digests: dict[int, Digest] = field(default_factory=dict)
    bookmarks: list[Bookmark] = field(default_factory=list)
    goes_on: bool = False
    runs_short: bool = False
    size: int | None = None


@dataclass
class Reading:
    # By seed, which also tells epochs apart. Positions past the end of their shard are left out.
    samples: dict[int, Any]
    notes: StreamNotes | None = None


class StreamSource:
    """A batch's positions are cut into equal parts, each of which comes from one shard."""

    def __init__(
        self, streams: dict[str, Stream], batching: Batching, loaders: Loaders | None
    ) -> None:
        self._streams, self._batching, self._loaders = streams, batching, loaders
        self._readers = StreamReaders(streams)
        self._bookmarks: dict[int, Bookmark] = {}
        self._ahead: list[tuple[Request, Positions, Callable[[], Reading]]] = []
        self._recent: dict[str, deque[tuple[Positions, dict[int, Any]]]] = {
            split: deque(maxlen=_BATCHES_REMEMBERED) for split in streams
        }

    def add_bookmark(self, bookmark: Bookmark) -> None:
        self._bookmarks[bookmark.shard] = bookmark

    def prefetch(self, requests: Sequence[tuple[Request, Positions]]) -> None:
        if self._loaders:
            self._ahead = [(*request, self._claim(*request)) for request in requests]

    def read(self, request: Request, batch: Positions | None) -> Reading:
        """Without `batch`, the samples are some that were read just before, or the first ones."""
        split, indices, seeds, _ = request
        if batch is None:
            pairs = zip(indices, seeds, strict=True)
            return Reading({seed: self._recall(split, index, seed) for index, seed in pairs})
        reading = self._claim(request, batch)()
        recent = self._recent[split]
        if not recent or recent[-1][0] != batch:
            recent.append((batch, {}))
        recent[-1][1].update({seed: reading.samples.get(seed) for seed in seeds})
        return reading

    def _recall(self, split: str, index: int, seed: int) -> Any:
        for _, by_seed in reversed(self._recent[split]):
            if seed in by_seed:
                return by_seed[seed]
        return self._streams[split][index]

    def _claim(self, request: Request, batch: Positions) -> Callable[[], Reading]:
        """Take the request from those that were prefetched, or start on it."""
        for place, (started, its_batch, _) in enumerate(self._ahead):
            if (started, its_batch) == (request, batch):
                return self._ahead.pop(place)[2]
        asks = self._cut(request, batch)
        if loaders := self._loaders:
            # Training and evaluation each keep to their own loaders, as far as there are enough.
            pending = [loaders.ask(ask.shard + (ask.split == "eval"), ask) for _, ask in asks]
            return lambda: self._join(asks, loaders.wait_for(pending))
        return lambda: self._join(asks, [self._readers.answer(ask) for _, ask in asks])

    def _cut(self, request: Request, batch: Positions) -> _Asks:
        split, indices, seeds, progress = request
        shards = max(self._streams[split].shards, 1)
        part = self._batching.batch_size // shards if shards > 1 else batch[1] - batch[0]
        offsets = range(batch[0] // shards, batch[0] // shards + part)
        beyond = self._batching.batch_size // shards if self._batching.drop_last else 1
        asks = []
        for shard, group in itertools.groupby(indices, lambda i: (i - batch[0]) // part):
            positions = list(group)
            wanted = offsets[(positions[0] - batch[0]) % part :][: len(positions)]
            bookmark = self._bookmarks.pop(shard, None) if split == "train" else None
            ask = Ask(split, shard, progress, offsets, wanted, offsets.stop + beyond, bookmark)
            asks.append((seeds[positions[0] - indices[0] :][: len(positions)], ask))
        return asks

    def _join(self, asks: _Asks, answers: list[Answer]) -> Reading:
        samples: dict[int, Any] = {}
        notes = StreamNotes()
        for (seeds, ask), answer in zip(asks, answers, strict=True):
            samples.update(zip(seeds, answer.samples, strict=False))
            if ask.split == "eval":
                if len(answer.samples) == len(ask.wanted):
                    return Reading(samples)
                raise InputError(
                    f"the evaluation stream now ends after {answer.size} samples, though it had "
                    "more when the job began; it must give the same number each time"
                )
            if answer.digest:
                notes.digests[ask.shard] = answer.digest
            if answer.bookmark:
                notes.bookmarks.append(answer.bookmark)
            if self._batching.shards:
                self._note_shard(ask, answer.size, notes)
            else:
                notes.size = answer.size
        return Reading(samples, notes)

    def _note_shard(self, ask: Ask, size: int | None, notes: StreamNotes) -> None:
        notes.goes_on |= size is None or size > ask.batch.stop
        notes.runs_short |= size is not None
        fewest = len(ask.batch) if self._batching.drop_last else 1
        if size is not None and size < fewest:
            raise InputError(
                f"shard {ask.shard} of the training stream has {size} samples in epoch "
                f"{ask.progress[1] + 1}, too few for a batch; lower stream_shards, and have the "
                "stream's __iter__ start over each time that it is called"
            )


def copied(samples: list[Any]) -> list[Any]:
    """For a task that may change its samples in place, since a stream's can't be made again."""
    # One by one, as a call may have one sample twice.
    return [pickle.loads(encode(sample)) for sample in samples]
