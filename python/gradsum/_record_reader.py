"""Follows a run's metrics.jsonl while the server writes it."""

import contextlib
from pathlib import Path
from typing import Any

from gradsum._progress import parse_record


class RecordReader:
    """The server cuts the file back when it resumes, so a place in it may stop being valid."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._end, self._last_line = 0, b""
        # Lines hold their times, so a step that is done again gives a new line.
        self._seen: set[int] = set()
        self._new_lines()

    def read_new(self) -> list[dict[str, Any]]:
        """The records that were not there when this object was made, nor at an earlier call."""
        return _parsed(self._new_lines())

    def read_all(self) -> list[dict[str, Any]]:
        return _parsed(self._path.read_bytes().splitlines())

    def _new_lines(self) -> list[bytes]:
        if not self._path.is_file():
            return []
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._end, self._last_line = file.seek(0), b""
            lines = [line for line in file.read().splitlines(True) if line.endswith(b"\n")]
        if lines:
            self._end, self._last_line = self._end + sum(map(len, lines)), lines[-1]
        new = [line for line in lines if hash(line) not in self._seen]
        self._seen.update(map(hash, new))
        return new


def _parsed(lines: list[bytes]) -> list[dict[str, Any]]:
    records = []
    for line in lines:
        # A crash may have left a damaged line, which the server skips too.
        with contextlib.suppress(ValueError):
            records.append(parse_record(line.decode()))
    return records
