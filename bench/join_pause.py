#!/usr/bin/env python3
"""Times the pause when a second worker joins a job that runs Adam on the devices."""

import statistics
from itertools import pairwise

from processes import Processes, run_benchmark
from training_run import (
    HIDDEN_100M_PARAMETERS,
    LEARNING_RATE,
    TrainingRun,
    make_parser,
    native_job,
    positive_int,
)

# The run stays within one epoch, so that it has no evaluation.
BATCH_SIZE = 32
STEPS_AROUND = 12
WAIT_SECONDS = 600
# A gap of this many usual steps counts as a pause.
PAUSE_STEPS = 2


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--hidden", nargs="+", type=positive_int, default=HIDDEN_100M_PARAMETERS, help="MLP widths"
    )
    parser.add_argument("--no-shared-memory", action="store_true", help="as on several hosts")
    flags = parser.parse_args()
    optimizer = {"name": "adam", "lr": LEARNING_RATE}
    job = native_job(
        flags.hidden, batch_size=BATCH_SIZE, epochs=1, optimizer=optimizer, update="devices"
    )
    run = TrainingRun("join", flags.bin, job)
    with Processes(run.folder) as processes:
        command = run.worker_command(run.start_server_on_loopback(processes, workers=1))
        command += ["--no-shared-memory"] if flags.no_shared_memory else []
        processes.start("first", command)
        processes.wait_until(lambda: len(run.commit_times()) > STEPS_AROUND, "steps", WAIT_SECONDS)
        started = len(run.commit_times())
        processes.start("joiner", command)
        processes.wait_until(
            lambda: run.worker_counts().count(2) > STEPS_AROUND, "the join", WAIT_SECONDS
        )
        log = processes.log("server").read_text().splitlines()

    gaps = [end - begin for begin, end in pairwise(run.commit_times())]
    before = statistics.median(gaps[: started - 1])
    after = statistics.median(gaps[run.worker_counts().index(2) :])
    pauses = [gap for gap in gaps[started - 1 :] if gap > PAUSE_STEPS * max(before, after)]
    parameters = sum((inputs + 1) * width for inputs, width in pairwise([784, *flags.hidden, 10]))
    print(
        f"model        {parameters / 1e6:.0f}M parameters, {12 * parameters / 1e6:.0f} MB of state"
    )
    print(f"usual step   {before:.3f} s with one worker, {after:.3f} s with two")
    print(f"longest gap  {max(gaps[started - 1 :]):.3f} s")
    print(f"pauses       {len(pauses)} of over {PAUSE_STEPS} usual steps")
    for line in log:
        if "copied the state" in line:
            print(f"server       {line}")
    print("PASS: at most one pause" if len(pauses) <= 1 else "FAIL: several pauses")
    return len(pauses) <= 1


if __name__ == "__main__":
    run_benchmark(main)
