"""A split whose samples come from an IterableDataset."""

import copy
import functools
import operator
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from gradsum._errors import InputError, type_name
from gradsum._progress import AT_START, current, progress_set_to
from gradsum._sample_digest import Digest, digest_of
from gradsum._seeds import seed_cpu
from gradsum._stream_cursor import Cursor, Pace
from gradsum._task import Task
from gradsum._task_loading import TaskSpec, construct

_FEWEST_IN_HEAD = 16
_MOST_IN_HEAD = 256
# Without a length, only counting can tell a long evaluation set from an endless one.
_MOST_TO_EVALUATE = 1_000_000


class Stream:
    """Opens the stream as often as it is needed. As a data set, it has only its first samples."""

    def __init__(
        self, task: Task, split: str, dataset: IterableDataset[Any], spec: TaskSpec
    ) -> None:
        self.split = split
        self.dataset = dataset
        self.shards = spec.batching.shards if split == "train" else 0
        self._task_class, self._spec = type(task), spec
        self._first_digest: Digest | None = None
        if self.shards:
            self._check_shards()

    def open(self, shard: int, epoch: int = 0, attributes: Mapping[str, Any] = {}) -> Cursor:
        """Make a new object for the shard, which takes its next pass for that epoch's.

        It comes from a new task, since it may share state with its task, such as a generator. That
        task is then given the `attributes`.
        """
        dataset = self._make(attributes)
        return self._cursor(self._copy() if dataset is self.dataset else dataset, shard, epoch)

    def first_digest(self, cursor: Cursor) -> Digest:
        """Of the samples for the first step, as far as they are in the head."""
        return digest_of(
            cursor.samples(range(min(cursor.pace.part or _FEWEST_IN_HEAD, _FEWEST_IN_HEAD)))
        )

    def check_repeats(self, cursor: Cursor) -> None:
        """`cursor` is a new one of shard 0."""
        if self._first_digest and not self._first_digest.matches(self.first_digest(cursor)):
            raise InputError(
                f"{cursor.name} gives other samples each time that it is made, so devices and "
                "resumed runs would not agree on it.\nFix: let it draw from the global generators "
                "of torch, NumPy or random, or from one that it makes with a fixed seed. Set up "
                "what it needs in the task's __init__ or dataset, and not in model"
            )

    @functools.cached_property
    def size(self) -> int:
        """For training, the length that the stream states, or 0."""
        stated = operator.length_hint(self.dataset)
        if self.split == "train":
            return stated
        cursor, most = self.open(0), max(stated, _MOST_TO_EVALUATE)
        cursor.forget_before(most + 1)
        if cursor.size is None:
            raise InputError(
                f"the evaluation stream has more than {most:,} samples. If it is endless, end it, "
                "as with itertools.islice or take. If not, give it a __len__"
            )
        return cursor.size

    def __len__(self) -> int:
        return len(self._head)

    def __getitem__(self, index: int) -> Any:
        return self._head[index]

    @functools.cached_property
    def _head(self) -> list[Any]:
        # From the task's own object, against which the copies are checked, unless it is shared.
        is_shared = self._make({}) is self.dataset
        cursor = self._cursor(self._copy() if is_shared else self.dataset, 0, 0)
        self._first_digest = self.first_digest(cursor)
        size = min(max(self._spec.batching.batch_size, _FEWEST_IN_HEAD), _MOST_IN_HEAD)
        if not (head := cursor.samples(range(size))) and self.split == "train":
            raise InputError("the task's training stream is empty")
        return head

    def _make(self, attributes: Mapping[str, Any]) -> Any:
        try:
            with progress_set_to(AT_START):
                task = construct(self._task_class, self._spec)
                for split in dict.fromkeys(["train", self.split]):
                    seed_cpu(self._spec.seed)
                    dataset = task.dataset(split)
        except Exception as error:
            error.add_note("in a copy of the task that makes a stream, and never calls model()")
            raise
        vars(task).update(attributes)
        return dataset

    def _cursor(self, dataset: Any, shard: int, epoch: int) -> Cursor:
        if self.shards:
            seed_cpu(self._spec.seed)
            dataset = dataset.shard(self.shards, shard)
        if not hasattr(dataset, "__iter__"):
            raise InputError(f"the stream's shard returned {type_name(dataset)}, not a stream")
        name = f"shard {shard} of the train stream" if self.shards else f"the {self.split} stream"
        # Shards that shuffle all samples and then take every K-th must draw the same numbers.
        return Cursor(dataset, name, (self._spec.seed, self.split), epoch, self._pace())

    def _check_shards(self) -> None:
        if not callable(getattr(self.dataset, "shard", None)):
            raise self._spec.refusal(
                "stream_shards",
                "stream_shards needs the training stream to have a method shard(count, index) "
                "that returns one part of it; add that, or leave stream_shards out",
            )
        # As Hugging Face's streams have it.
        if self.shards > (most := getattr(self.dataset, "num_shards", self.shards)):
            raise self._spec.refusal(
                "stream_shards",
                f"stream_shards is {self.shards}, but the training stream's num_shards is {most}; "
                "lower stream_shards, or keep the data in more files",
            )

    def _pace(self) -> Pace:
        batching = self._spec.batching
        part = batching.batch_size // max(self.shards, 1) if self.split == "train" else 0
        return Pace(0, 0, part, batching.drop_last, current.fields[2], current.fields[3])

    def _copy(self) -> Any:
        try:
            return copy.deepcopy(self.dataset)
        except Exception as error:
            raise InputError(
                f'the task\'s dataset("{self.split}") returns the same stream each time, and it '
                f"can't be copied: {error}. Make a new one in each call"
            ) from None
