#!/usr/bin/env python3
"""Checks that many workers finish a job on a tiny model, with every one in every step."""

import statistics
from itertools import pairwise

from processes import Processes, run_benchmark
from training_run import TrainingRun, make_parser, native_job, positive_int

STEPS = 100


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument("--workers", type=positive_int, default=64, help="about 150 MB each")
    flags = parser.parse_args()
    run = TrainingRun(
        "many", flags.bin, native_job([16], batch_size=4 * flags.workers, steps=STEPS)
    )
    with Processes(run.folder) as processes:
        run.start_on_loopback(processes, flags.workers)
        processes.wait_all(900)
    step = statistics.median(end - begin for begin, end in pairwise(run.commit_times()))
    full_steps = run.worker_counts().count(flags.workers)
    print(
        f"{full_steps} of {STEPS} steps had all {flags.workers} workers, and every process exited 0"
    )
    print(f"median step {step * 1e3:.0f} ms")
    print("PASS" if full_steps == STEPS else "FAIL")
    return full_steps == STEPS


if __name__ == "__main__":
    run_benchmark(main)
