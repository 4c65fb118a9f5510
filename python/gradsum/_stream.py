"""A split whose samples come from an IterableDataset."""

import copy
import functools
import operator
from typing import Any

from torch.utils.data import IterableDataset

from gradsum._errors import InputError, type_name
from gradsum._progress import AT_START, current, progress_set_to
from gradsum._seeds import seed_cpu
from gradsum._stream_cursor import Cursor, Pace
from gradsum._task import Task
from gradsum._task_loading import TaskSpec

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
        # It is never iterated, since a stream may keep its place in itself.
        self.dataset = dataset
        self.shards = spec.batching.shards if split == "train" else 0
        self._task, self._spec = task, spec
        if self.shards and not callable(getattr(dataset, "shard", None)):
            raise spec.refusal(
                "stream_shards",
                "stream_shards needs the training stream to have a method shard(count, index) "
                "that returns one part of it; add that, or leave stream_shards out",
            )

    def open(self, shard: int, epoch: int = 0) -> Cursor:
        """Make a new object for the shard, which takes its next pass for that epoch's."""
        with progress_set_to(AT_START):
            seed_cpu(self._spec.seed)
            dataset = self._task.dataset(self.split)
            if dataset is self.dataset:
                dataset = self._copy()
            if self.shards:
                dataset = dataset.shard(self.shards, shard)
        if not hasattr(dataset, "__iter__"):
            raise InputError(f"the stream's shard returned {type_name(dataset)}, not a stream")
        name = f"shard {shard} of the train stream" if self.shards else f"the {self.split} stream"
        return Cursor(dataset, name, (self._spec.seed, self.split, shard), epoch, self._pace())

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
        size = min(max(self._spec.batching.batch_size, _FEWEST_IN_HEAD), _MOST_IN_HEAD)
        head = self.open(0).samples(range(size))
        if not head and self.split == "train":
            raise InputError("the task's training stream is empty")
        return head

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
