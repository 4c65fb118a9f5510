#!/usr/bin/env python3
"""Times a job that resumes a stream for one step, after a thousand samples and after a million."""

import statistics
import subprocess
import time

from processes import run_benchmark
from training_run import CHECKOUT, TrainingRun, make_parser, positive_int

BATCH_SIZE = 1000
WAIT_SECONDS = 600


def seconds_to_train(run: TrainingRun, steps: int) -> float:
    began = time.monotonic()
    command = run.train_command("--cpus=1", f"steps={steps}")
    subprocess.run(command, check=True, capture_output=True, timeout=WAIT_SECONDS)
    return time.monotonic() - began


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument("--trials", type=positive_int, default=5)
    flags = parser.parse_args()
    times: dict[tuple[bool, int], list[float]] = {}
    for has_state, steps in ((True, 1), (True, 1000), (False, 1000)):
        task = f"{CHECKOUT}/bench/stream_task.py:Streaming"
        job = {"task": task, "args": {"has_state": has_state}, "batch_size": BATCH_SIZE}
        run = TrainingRun("stream", flags.bin, job | {"steps": 1, "checkpoint": {"keep": 2}})
        seconds_to_train(run, steps)
        own = [seconds_to_train(run, steps + 1 + trial) for trial in range(flags.trials)]
        times[has_state, steps] = own
        print(
            f"{steps * BATCH_SIZE:>9,} samples, {'with' if has_state else 'no'} state_dict: "
            f"{statistics.median(own):.2f} s ({min(own):.2f}-{max(own):.2f})"
        )
    return statistics.median(times[True, 1000]) <= max(times[True, 1])


if __name__ == "__main__":
    run_benchmark(main)
