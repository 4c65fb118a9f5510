"""Runs the gradsum command for a Python program, which gets its output and its errors."""

import codecs
import os
import re
import selectors
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gradsum._errors import InputError, TrainingError
from gradsum._launch import library_path
from gradsum._parent_death import signal_when_parent_dies

_BAD_INPUT = 2
_SECONDS_BETWEEN_LOOKS = 0.1
# A large model's checkpoint may take this long. A second Ctrl-C ends the wait.
_SECONDS_TO_STOP = 1800
_MOST_LINES_KEPT = 200

# Gets a line, and whether it is from standard error.
OnLine = Callable[[str, bool], None]


def run_command(
    arguments: Sequence[str],
    on_line: OnLine,
    look: Callable[[], None] = lambda: None,
    reword: Callable[[str], str] = str,
) -> None:
    """Calls `look` often. An exception from it, or Ctrl-C, first lets the job save a checkpoint."""
    with _Command(arguments, on_line) as command:
        try:
            while command.pass_on_output():
                look()
        except BaseException:
            command.stop()
            raise
    look()
    if code := command.process.returncode:
        message = reword(command.error() or f"gradsum ended with the code {code}")
        raise (InputError if code == _BAD_INPUT else TrainingError)(message)


class _Command:
    def __init__(self, arguments: Sequence[str], on_line: OnLine) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gradsum", *arguments],
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # A terminal's Ctrl-C would otherwise reach the job twice, which ends it unsaved.
            start_new_session=True,
            # A notebook's kernel may be killed, and must not leave the job behind.
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),
        )
        self._on_line = on_line
        self._last_lines: list[str] = []
        self._selector = selectors.DefaultSelector()
        for pipe in (self.process.stdout, self.process.stderr):
            assert pipe is not None
            self._selector.register(pipe, selectors.EVENT_READ, _Lines())

    def __enter__(self) -> "_Command":
        return self

    def __exit__(self, *error: object) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self._selector.close()
        self.process.__exit__(None, None, None)

    def pass_on_output(self) -> bool:
        """Waits for a moment. Returns False once the command has ended and has no more to say."""
        has_ended = self.process.poll() is not None
        ready = self._selector.select(0 if has_ended else _SECONDS_BETWEEN_LOOKS)
        for key, _ in ready:
            data = os.read(key.fd, 1 << 16)
            if not data:
                self._selector.unregister(key.fileobj)
            is_stderr = key.fileobj is self.process.stderr
            for line in key.data.add(data):
                if is_stderr:
                    self._last_lines = [*self._last_lines[-_MOST_LINES_KEPT:], line]
                self._on_line(line, is_stderr)
        return bool(ready) or not has_ended

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while self.pass_on_output() and time.monotonic() < deadline:
            pass

    def error(self) -> str:
        """A message's further lines are indented."""
        text = "\n".join(self._last_lines)
        if messages := re.findall(r"^error: (.*(?:\n  .*)*)", text, re.MULTILINE):
            return str(messages[-1]).replace("\n  ", "\n")
        return "\n".join(self._last_lines[-20:])


class _Lines:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        self._rest = ""

    def add(self, data: bytes) -> list[str]:
        """Empty `data` is the end. Only the last state of a redrawn line stays."""
        *lines, self._rest = (self._rest + self._decoder.decode(data, not data)).split("\n")
        if not data and self._rest:
            lines.append(self._rest)
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines]


def _environment() -> dict[str, str]:
    environment = {"PYTHONHASHSEED": "0", **os.environ, "LD_LIBRARY_PATH": library_path()}
    # The job must import this very package, however the caller has found it.
    if (folder := str(Path(__file__).absolute().parents[1])) != sysconfig.get_path("platlib"):
        search_path = filter(None, [folder, os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(search_path)
    return environment
