#!/usr/bin/env python3
"""Measures what noting divisors and watching state add to a step, and what the check costs.

Each job runs on two CPU devices, in turns with a build that does neither.
"""

import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from contender import Contender
from processes import Processes, run_benchmark
from training_run import CHECKOUT, TrainingRun, make_parser, positive_int, python_job

MOST_ADDED = 0.02
MOST_STEPS_OF_CHECKING = 20
WARM_UP = 10
TURN_SECONDS = 0.5


def frozen_job(layers: int, width: int) -> dict[str, Any]:
    task = f"{CHECKOUT}/bench/frozen_task.py:FrozenBackbone"
    return {"task": task, "args": {"layers": layers, "width": width}, "batch_size": 8}


MODELS = {
    "ResNet-18": python_job("resnet18", [], batch_size=64, group_size=32),
    "20M MLP": python_job("mlp", [4096, 4096], batch_size=64),
}
BACKBONES = {
    "frozen, 60 layers, 0.25M": frozen_job(60, 64),
    "frozen, 60 layers, 63M": frozen_job(60, 1024),
    "frozen, 600 layers, 2.5M": frozen_job(600, 64),
}


def time_in_turns(
    builds: list[Path], job: dict[str, Any], rounds: int
) -> tuple[list[list[float]], float]:
    """Returns each build's median step in each round, and the first build's very first step."""
    runs = [
        TrainingRun("exactness", build, job | {"steps": 10**9}, "--peer-timeout=3600")
        for build in builds
    ]
    with ExitStack() as cleanup:
        contenders = []
        for run in runs:
            processes = cleanup.enter_context(Processes(run.folder))
            processes.start("train", run.train_command("--cpus=2"))
            contenders.append(Contender(processes, run.commit_times))
            contenders[-1].warm_up(WARM_UP)
        steps = [
            [statistics.median(side.take_turn(TURN_SECONDS).steps) for side in contenders]
            for _ in range(rounds)
        ]
    return steps, runs[0].first_step_seconds()


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="the other build's programs")
    parser.add_argument("--rounds", type=positive_int, default=20, help="of turns, for each job")
    flags = parser.parse_args()
    passes = True
    for name, job in (MODELS | BACKBONES).items():
        steps, first = time_in_turns([flags.bin, flags.baseline], job, flags.rounds)
        low, added, high = statistics.quantiles([own - other for own, other in steps], n=4)
        step = statistics.median(other for _, other in steps)
        line = (
            f"{name:26} step {step * 1e3:6.2f} ms  added {added * 1e3:+6.2f} ms "
            f"({low * 1e3:+.2f} to {high * 1e3:+.2f})"
        )
        if name in MODELS:
            checking = first / (step + added) - 1
            line += f", {added / step:+.1%}  check {checking:.1f} steps"
            passes &= added < MOST_ADDED * step and checking <= MOST_STEPS_OF_CHECKING
        print(line, flush=True)
    print("PASS" if passes else "FAIL")
    return passes


if __name__ == "__main__":
    run_benchmark(main)
