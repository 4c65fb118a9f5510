"""Shows a job's progress and its messages to the caller of gradsum.train."""

import re
import sys
import warnings
from typing import Any

with warnings.catch_warnings():
    # Without ipywidgets, a notebook gets the text bar, which needs no warning.
    warnings.simplefilter("ignore")
    from tqdm.auto import tqdm

# The lines that the server prints for a step and for an evaluation, in server/metrics/progress.cc.
_STEP_LINE = re.compile(r"epoch \S+  step \d+(?:/(\d+))?  loss ")
_EVALUATION_LINE = re.compile(r"epoch \S+  (step \S+  )?eval  ")


class ProgressBar:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._bar: Any = None
        self._total: int | None = None
        self._in_error = False

    def on_line(self, line: str, is_stderr: bool) -> None:
        if is_stderr:
            # The error becomes an exception.
            self._in_error = line.startswith("error: ") or (self._in_error and line[:2] == "  ")
            if self._in_error:
                return
        elif step := _STEP_LINE.match(line):
            self._total = int(step[1]) if step[1] else None
            return
        elif not self._is_shown and _EVALUATION_LINE.match(line):
            return
        tqdm.write(line, file=sys.stderr if is_stderr else sys.stdout)

    def on_record(self, record: dict[str, Any]) -> None:
        if not self._is_shown or record["split"] != "train":
            return
        if self._bar is None:
            self._bar = tqdm(total=self._total, initial=record["step"] - 1, unit="step")
        self._bar.total = self._total
        self._bar.set_postfix(epoch=record["epoch"], loss=record["loss"], refresh=False)
        self._bar.update(record["step"] - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.close()
