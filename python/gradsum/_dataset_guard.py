"""Stops a job whose hooks change its data in a way that not every reader would see."""

import contextlib
from collections.abc import Iterator

from gradsum._errors import InputError
from gradsum._pipe import encode
from gradsum._progress import as_of_first_step, current
from gradsum._samples import Samples
from gradsum._seeds import hash64

_SAMPLES = 4
_PLAIN = (bool, int, float, str)
_REMEDY = "Fix: let the dataset read gradsum.progress(), or make the change in collate or step"


class DatasetGuard:
    """A dataset's own attributes are not saved, and a loader process never runs the hooks."""

    def __init__(self, samples: Samples, has_loaders: bool) -> None:
        self._samples, self._has_loaders = samples, has_loaders
        self._datasets = [d for d in samples.datasets() if hasattr(d, "__dict__")]
        self._first_digest: int | None = None

    def start(self) -> None:
        """Call it before any hook. It reseeds the CPU's generators."""
        if self._has_loaders and (digest := self._digest()) == self._digest():
            self._first_digest = digest

    def check_samples(self, hook: str) -> None:
        """Call it after a commit's last hook. It may reseed the CPU's generators."""
        steps = current.fields[0]
        is_due = hook == "after_evaluation" or steps % 64 == 0 or steps.bit_count() == 1
        if is_due and self._first_digest is not None and self._digest() != self._first_digest:
            raise InputError(
                "the task's hooks have changed what the dataset gives, but loader processes "
                f"don't run the hooks.\n{_REMEDY}. Or use --loaders 0"
            )

    @contextlib.contextmanager
    def watching(self, hook: str) -> Iterator[None]:
        earlier = [dict(vars(dataset)) for dataset in self._datasets]
        yield
        for dataset, before in zip(self._datasets, earlier, strict=True):
            for key, value in vars(dataset).items():
                old = before.get(key, value)
                # A hook that reads samples may fill a cache.
                is_setting = isinstance(old, _PLAIN) or callable(old)
                if is_setting and old is not value and not _are_equal(old, value):
                    raise InputError(
                        f"the task's {hook} changes the dataset's \"{key}\", which checkpoints, "
                        f"loaders and workers that join don't get.\n{_REMEDY}"
                    )

    def _digest(self) -> int | None:
        """Of a few training samples, as for the first step. None if they can't be read."""
        size = self._samples.describe("train")[0]
        indices = [i * size // _SAMPLES for i in range(_SAMPLES)]
        first_step = as_of_first_step()
        with contextlib.suppress(Exception):  # training reports what fails
            return hash64(
                bytes(encode(self._samples.fetch(("train", indices, indices, first_step))))
            )
        return None


def _are_equal(old: object, new: object) -> bool:
    return isinstance(old, _PLAIN) and isinstance(new, _PLAIN) and old == new
