"""A running trainer that takes turns with others on the same cores."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from machine_load import cpu_seconds
from processes import Processes

_WAIT_SECONDS = 600


@dataclass(frozen=True)
class Turn:
    steps: list[float]
    busy_cores: float
    stolen_cores: float


class Contender:
    """It is frozen between its turns, which are short, so that drift hits all sides alike."""

    def __init__(self, processes: Processes, step_ends: Callable[[], Sequence[float]]) -> None:
        self._processes, self._step_ends = processes, step_ends

    def warm_up(self, steps: int) -> None:
        self._await_steps(steps)
        self._processes.signal_all(signal.SIGSTOP)

    def take_turn(self, seconds: float) -> Turn:
        resumed = time.time()
        self._processes.signal_all(signal.SIGCONT)
        # The step that was interrupted doesn't count.
        self._processes.wait_until(lambda: self._step_ends()[-1] > resumed, "a step", _WAIT_SECONDS)
        begin, before = time.time(), cpu_seconds()
        first = len(self._step_ends())
        time.sleep(seconds)
        self._await_steps(first + 3)
        elapsed, after = time.time() - begin, cpu_seconds()
        self._processes.signal_all(signal.SIGSTOP)
        steps = [b - a for a, b in pairwise(self._step_ends()[first - 1 :])]
        busy, stolen = after.busy - before.busy, after.stolen - before.stolen
        return Turn(steps, busy / elapsed, stolen / elapsed)

    def _await_steps(self, count: int) -> None:
        self._processes.wait_until(
            lambda: len(self._step_ends()) >= count, f"step {count}", _WAIT_SECONDS
        )
