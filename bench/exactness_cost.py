#!/usr/bin/env python3
"""Measures what noting divisors and watching state add to a step, and what the check costs.

Each job runs on two CPU devices, by turns with this build and with one that does neither.
"""

import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

from processes import Processes, run_benchmark
from training_run import CHECKOUT, TrainingRun, make_parser, positive_int, python_job

MOST_ADDED = 0.02
MOST_STEPS_OF_CHECKING = 20
WARM_UP = 10


def frozen_job(layers: int, width: int) -> dict[str, Any]:
    task = f"{CHECKOUT}/bench/frozen_task.py:FrozenBackbone"
    return {"task": task, "args": {"layers": layers, "width": width}, "batch_size": 8, "steps": 600}


MODELS = {
    "ResNet-18": python_job("resnet18", [], batch_size=64, group_size=32, steps=25),
    "20M MLP": python_job("mlp", [4096, 4096], batch_size=64, steps=50),
}
BACKBONES = {
    "frozen, 60 layers, 0.25M": frozen_job(60, 64),
    "frozen, 60 layers, 63M": frozen_job(60, 1024),
    "frozen, 600 layers, 2.5M": frozen_job(600, 64),
}


def time_run(programs: Path, job: dict[str, Any]) -> tuple[float, float]:
    """Returns the median seconds of a step, and those that the first one took."""
    run = TrainingRun("exactness", programs, job)
    with Processes(run.folder) as processes:
        processes.start("train", run.train_command("--cpus=2"))
        processes.wait_all(600)
    steps = [end - begin for begin, end in pairwise(run.commit_times()[WARM_UP:])]
    return statistics.median(steps), run.first_step_seconds()


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="the other build's programs")
    parser.add_argument("--runs", type=positive_int, default=5, help="of each job with each build")
    flags = parser.parse_args()
    passes = True
    for name, job in (MODELS | BACKBONES).items():
        pairs = [
            (time_run(flags.bin, job), time_run(flags.baseline, job)) for _ in range(flags.runs)
        ]
        added = [own - other for (own, _), (other, _) in pairs]
        step = statistics.median(other for _, (other, _) in pairs)
        line = (
            f"{name:26} step {step * 1e3:6.2f} ms  added {statistics.median(added) * 1e3:+6.2f} ms "
            f"({min(added) * 1e3:+.2f} to {max(added) * 1e3:+.2f})"
        )
        if name in MODELS:
            checking = statistics.median(first / own - 1 for (own, first), _ in pairs)
            line += f", {statistics.median(added) / step:+.1%}  check {checking:.1f} steps"
            passes &= statistics.median(added) < MOST_ADDED * step
            passes &= checking <= MOST_STEPS_OF_CHECKING
        print(line, flush=True)
    print("PASS" if passes else "FAIL")
    return passes


if __name__ == "__main__":
    run_benchmark(main)
