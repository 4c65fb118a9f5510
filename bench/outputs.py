#!/usr/bin/env python3
"""Measures how time grows with a task's metrics and predictions."""

import statistics
from itertools import pairwise
from pathlib import Path

from processes import Processes, run_benchmark
from training_run import CHECKOUT, TrainingRun, make_parser


def train(programs: Path, task: str, size: int, epochs: int) -> TrainingRun:
    job = {"task": f"{CHECKOUT}/bench/outputs_task.py:{task}", "args": {"size": size}}
    run = TrainingRun("outputs", programs, job | {"batch_size": 8, "epochs": epochs})
    with Processes(run.folder) as processes:
        run.start_on_loopback(processes, workers=2)
        processes.wait_all(600)
    return run


def step_seconds(programs: Path, metrics: int) -> float:
    ends = train(programs, "ManyMetrics", metrics, epochs=2).commit_times()
    return statistics.median(end - begin for begin, end in pairwise(ends))


def evaluation_seconds(programs: Path, megabytes: int) -> float:
    run = train(programs, "LargePredictions", megabytes, epochs=5)
    pairs = zip(run.commit_times(), run.evaluations(), strict=True)
    return statistics.median(float(evaluation["time"]) - step for step, evaluation in pairs)


def main() -> bool:
    programs = make_parser(__doc__).parse_args().bin
    for what, measure, sizes in (
        ("a step with {} metrics", step_seconds, (200, 2000, 4000)),
        ("an evaluation with {} MB of predictions", evaluation_seconds, (50, 500, 1000)),
    ):
        for size in sizes:
            seconds = measure(programs, size)
            print(f"{what.format(size)}: {seconds * 1e3:.1f} ms", flush=True)
    return True


if __name__ == "__main__":
    run_benchmark(main)
