#!/usr/bin/env python3
"""Measures the time that checkpoints add to training, when written far more often than by default.

Steps that overlap a checkpoint are compared with the other steps of the same run.
"""

import statistics
from itertools import pairwise

from processes import BenchmarkError, Processes, run_benchmark
from training_run import HIDDEN_10M_PARAMETERS, TrainingRun, make_parser, native_job, positive_int

MOST_ADDED = 0.05
# The run stays within one epoch, so that it has no evaluation.
BATCH_SIZE = 64


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument("--every", type=positive_int, default=100, help="steps between checkpoints")
    parser.add_argument("--checkpoints", type=positive_int, default=7, help="how many to time")
    parser.add_argument(
        "--update", choices=["shards", "devices"], default="shards", help="where the optimizer runs"
    )
    flags = parser.parse_args()
    every: int = flags.every
    job = native_job(
        HIDDEN_10M_PARAMETERS,
        batch_size=BATCH_SIZE,
        steps=every * (flags.checkpoints + 1),
        update=flags.update,
        checkpoint={"every_steps": every, "keep": 1},
    )
    run = TrainingRun("checkpoint", flags.bin, job)
    saved_by_step: list[int] = []
    with Processes(run.folder) as processes:

        def note_checkpoints() -> None:
            if processes.log("server").read_text().count("saved ") > len(saved_by_step):
                saved_by_step.append(len(run.commit_times()))

        run.start_on_loopback(processes, workers=1)
        processes.wait_all(3600, on_poll=note_checkpoints)

    added, intervals = [], []
    for first, saved in zip(
        range(every, len(run.commit_times()), every), saved_by_step, strict=False
    ):
        times = run.commit_times()[first - 1 : first + every]
        steps = [end - begin for begin, end in pairwise(times)]
        overlapped = saved - first + 2
        if overlapped > every / 2:
            raise BenchmarkError(f"a checkpoint lasted {overlapped} steps; raise --every")
        quiet = statistics.mean(steps[overlapped:])
        added.append(sum(steps[:overlapped]) - quiet * overlapped)
        intervals.append(quiet * every)

    share = sum(added) / sum(intervals)
    print(f"checkpoint   {3 * run.model_bytes() / 1e6:.0f} MB, every {every} steps")
    print(f"step         {statistics.mean(intervals) / every * 1e3:.0f} ms with none under way")
    print(
        f"added        {statistics.mean(added) * 1e3:.0f} ms a checkpoint, from "
        f"{min(added) * 1e3:.0f} to {max(added) * 1e3:.0f}: {share:.1%} of the time"
    )
    print(f"{'PASS: under' if share < MOST_ADDED else 'FAIL: over'} {MOST_ADDED:.0%}")
    return share < MOST_ADDED


if __name__ == "__main__":
    run_benchmark(main)
