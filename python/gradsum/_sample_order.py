"""Calls the task's sample_order, and checks what it gives."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gradsum._errors import InputError, type_name
from gradsum._progress import progress_set_to
from gradsum._seeds import seed_cpu
from gradsum._task import Task

# Without a length, only counting can tell a long order from an endless one.
_MOST_WITHOUT_LENGTH = 1 << 24


def draw_order(task: Task, dataset: Any, steps: int, epoch: int, seed: int) -> torch.Tensor:
    """The indices of the epoch that follows `epoch` others, and `steps` steps."""
    what = f"the task's sample_order for epoch {epoch + 1}"
    with progress_set_to((steps, epoch, None, None, "", False, False, False)):
        seed_cpu(seed)
        indices = _as_array(task.sample_order(dataset, epoch), what)
    if len(indices) == 0:
        raise InputError(f"{what} gives no index; return a new sampler or list in each call")
    if (outside := (indices < 0) | (indices >= len(dataset))).any():
        position = int(outside.argmax())
        raise InputError(
            f"{what} gives the index {indices[position]} at position {position}, but the "
            f"training set's indices go from 0 to {len(dataset) - 1}"
        )
    return torch.from_numpy(indices)


def order_size(task: Task, dataset: Any, steps: int, epoch: int, seed: int) -> int:
    """The length of `draw_order`, from the sampler's own word where it has one."""
    with progress_set_to((steps, epoch, None, None, "", False, False, False)):
        seed_cpu(seed)
        order = task.sample_order(dataset, epoch)
        return operator.length_hint(order) or len(_as_array(order, "sample_order"))


def _as_array(order: object, what: str) -> Any:
    if isinstance(order, torch.Tensor):
        order = order.cpu().numpy()
    if isinstance(order, np.ndarray) and order.ndim == 1 and order.dtype.kind in "iu":
        return order.astype(np.int64)
    if not isinstance(order, Iterable):
        raise InputError(f"{what} returned {type_name(order)}; return a sampler or a list")
    most = max(_MOST_WITHOUT_LENGTH, operator.length_hint(order))
    entries = itertools.islice(order, most + 1)
    indices = np.fromiter((e if type(e) is int else _index(e, what) for e in entries), np.int64)
    if len(indices) > most:
        raise InputError(
            f"{what} gives more than {most:,} indices. If it is endless, end each epoch with "
            "itertools.islice. If not, return something with a __len__"
        )
    return indices


def _index(entry: Any, what: str) -> int:
    if isinstance(entry, list | tuple) or getattr(entry, "ndim", 0) > 0:
        raise InputError(
            f"{what} gives batches of indices, but gradsum makes the batches; return "
            "itertools.chain.from_iterable(batch_sampler), and set batch_size to their size"
        )
    if isinstance(entry, bool) or not hasattr(entry, "__index__"):
        raise InputError(f"{what} gives {type_name(entry)} as an index; give whole numbers")
    return operator.index(entry)
