"""Lets one process of a host go first, so that it can download or unpack what the others read."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from gradsum._errors import HostError

_MOST_HOURS = 12


@contextlib.contextmanager
def first_goes_alone(path: Path) -> Iterator[None]:
    """Processes that come while the first is inside wait for it, and then run together.

    `path` is any file or folder that they all name. It is only locked, and nothing is written.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _MOST_HOURS * 3600
        if not _try_lock(descriptor, fcntl.LOCK_EX):
            while not _try_lock(descriptor, fcntl.LOCK_SH):
                if time.monotonic() > deadline:
                    raise HostError(
                        f"another process has been loading a task in {path} for {_MOST_HOURS} hours"
                    )
                time.sleep(0.02)
        yield
    finally:
        # Unlock explicitly, since a process that the task has forked would keep the lock.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means a file system that has no such locks to wait for.
        return not isinstance(error, BlockingIOError)
    return True
