"""Memory use from /proc. File-backed pages are left out: they are mostly LibTorch's code."""

import os
from contextlib import suppress
from pathlib import Path


def anonymous_bytes(pid: int) -> int:
    return _status_bytes(pid, "RssAnon:")


def peak_bytes(pid: int) -> int:
    """The most that was ever resident, file-backed pages included."""
    return _status_bytes(pid, "VmHWM:")


def session_bytes(leader: int) -> int:
    """Anonymous and shared memory of a session's leader and of the processes that it started."""
    total = 0
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(int(entry.name)) == leader:
                total += _status_bytes(int(entry.name), "RssAnon:", "RssShmem:")
    return total


def _status_bytes(pid: int, *fields: str) -> int:
    """Zero for a process that has exited."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(fields))
