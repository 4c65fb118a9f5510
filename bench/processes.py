"""Child processes that are logged, checked, and never outlive the benchmark."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

_POLL_SECONDS = 0.01
_LOG_TAIL_LINES = 20


class BenchmarkError(Exception):
    """The benchmark could not measure. The message says why."""


def run_benchmark(main: Callable[[], bool]) -> NoReturn:
    """Exits 0 if `main` returns True. Signals unwind the stack, so that clean-up runs."""
    stop_signals = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

    def stop(number: int, _frame: object) -> NoReturn:
        for stop_signal in stop_signals:  # A second Ctrl-C must not cut the clean-up short.
            signal.signal(stop_signal, signal.SIG_IGN)
        sys.exit(128 + number)

    for stop_signal in stop_signals:
        signal.signal(stop_signal, stop)
    try:
        sys.exit(0 if main() else 1)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


class Processes:
    """Named children, each leading a session of its own. Leaving the `with` block kills them."""

    def __init__(self, log_dir: Path) -> None:
        self._log_dir = log_dir
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._disabled: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        running = [child for child in self._children.values() if child.poll() is None]
        for child in running:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        for child in running:
            child.wait(timeout=30)

    @property
    def pids(self) -> dict[str, int]:
        return {name: child.pid for name, child in self._children.items()}

    def log(self, name: str) -> Path:
        return self._log_dir / f"{name}.log"

    def start(self, name: str, command: Sequence[str | Path]) -> None:
        with self.log(name).open("wb") as log:
            self._children[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],  # in case we are killed outright
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def signal_all(self, number: signal.Signals) -> None:
        """Signals each child and the processes that it has started."""
        for name in self._check_running():
            os.killpg(self._children[name].pid, number)

    def disable(self, name: str, how: signal.Signals) -> None:
        """Kills or freezes a child, whose exit is then no failure."""
        self._disabled.add(name)
        self._children[name].send_signal(how)

    def wait_until(self, condition: Callable[[], bool], what: str, seconds: float) -> None:
        """Polls `condition`. Raises if a child fails, or all have exited, before it holds."""
        deadline = time.monotonic() + seconds
        while True:
            running = self._check_running()
            if condition():
                return
            if not running:
                raise BenchmarkError(f"every process exited before {what}; see {self._log_dir}")
            if time.monotonic() > deadline:
                raise BenchmarkError(
                    f"waited {seconds:.0f} s for {what}; still running: {', '.join(running)}; "
                    f"see {self._log_dir}"
                )
            time.sleep(_POLL_SECONDS)

    def wait_all(self, seconds: float, on_poll: Callable[[], None] = lambda: None) -> None:
        """Waits for every child to exit 0."""

        def finished() -> bool:
            on_poll()
            return not self._check_running()

        self.wait_until(finished, "the end of the run", seconds)

    def _check_running(self) -> list[str]:
        codes = {
            name: child.poll()
            for name, child in self._children.items()
            if name not in self._disabled
        }
        for name, code in codes.items():
            if code:
                tail = self.log(name).read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
                heading = f"{name} exited with code {code}. The end of {self.log(name)}:"
                raise BenchmarkError("\n  ".join([heading, *tail]))
        return [name for name, code in codes.items() if code is None]
