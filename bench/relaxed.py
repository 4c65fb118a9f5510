#!/usr/bin/env python3
"""Times async and local mode against sync, to an accuracy of 0.87 on Fashion-MNIST.

`stalls` compares async on workers that stall at random, and `slow-links`, which needs root, local
mode. The clock runs from the start of the first step to the first evaluation that reaches 0.87, and
there is one after each epoch. Seed 0 trains on, for the final accuracy. Later seeds stop there.
"""

import argparse
import math
import os
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from network import Network
from processes import Processes, run_benchmark
from training_run import CHECKOUT, TrainingRun, make_parser, positive_int

ACCURACY = 0.87
ASYNC_TARGET, LOCAL_TARGET = 1.3, 5.0
WORKERS = 4
HIDDEN = (256, 128)
RUN_SECONDS = 1800

Job = dict[str, Any]
Launch = Callable[[TrainingRun, Processes], None]


@dataclass(frozen=True)
class Outcome:
    # Infinite if the accuracy was never reached.
    seconds: float
    # After each epoch that was run.
    accuracies: list[float]
    epoch_seconds: float


def parse_flags(parts: list[str]) -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--epochs", type=positive_int, default=6, help="of a cosine schedule")

    add = parser.add_argument_group("stalls").add_argument
    add("--seeds", type=positive_int, default=2, help="runs of each side")
    add("--stall-chance", type=float, default=0.05, help="for each call of the task's step")
    add("--stall-seconds", type=float, default=0.2, help="a stall's length")
    add("--batch", type=positive_int, default=128, help="async's, and the smaller of sync's")
    add("--sync-lr", type=float, default=1e-3, help="at that batch; doubled at 4 times the batch")
    add("--async-lr", type=float, default=5e-4, help="stale gradients need a lower one")
    add("--async-beta1", type=float, default=0.5, help="staleness acts as momentum of its own")
    add("--max-staleness", type=int, default=6, help="async's")

    add = parser.add_argument_group("slow-links").add_argument
    add("--link-seeds", type=positive_int, default=1, help="runs of each side")
    add("--rate", type=positive_int, default=50, help="Mbit/s in each direction")
    add("--link-batch", type=positive_int, default=512, help="for both sides")
    add("--link-lr", type=float, default=2e-3, help="for both sides")
    add("--local-steps", type=positive_int, default=30, help="batches in a round")
    add("--outer-lr", type=float, default=0.7, help="local mode's")
    add("--outer-momentum", type=float, default=0.9, help="local mode's")
    return parser.parse_args()


def make_job(
    batch: int,
    lr: float,
    *,
    beta1: float = 0.9,
    stalls: tuple[float, float] = (0, 0),
    consistency: object = "sync",
) -> Job:
    return {
        "task": f"{CHECKOUT}/bench/stalling_task.py:StallingClassifier",
        "args": {"hidden": HIDDEN, "stall_chance": stalls[0], "stall_seconds": stalls[1]},
        "batch_size": batch,
        "optimizer": {"name": "adamw", "lr": lr, "betas": [beta1, 0.999]},
        "schedule": "cosine",
        "consistency": consistency,
    }


def train(
    job: Job, seed: int, launch: Launch, flags: argparse.Namespace, *server_flags: str
) -> Outcome:
    job = job | {"epochs": flags.epochs, "seed": seed}
    run = TrainingRun("relaxed", flags.bin, job, *server_flags)

    def reached_at() -> float:
        good = (each["time"] for each in run.evaluations() if each["metric/accuracy"] >= ACCURACY)
        return float(next(good, math.inf))

    def done() -> bool:
        return len(run.evaluations()) >= flags.epochs or (seed > 0 and reached_at() < math.inf)

    with Processes(run.folder) as processes:
        launch(run, processes)
        processes.wait_until(done, "the last evaluation", RUN_SECONDS)
    start = min(float(note.read_text()) for note in run.folder.glob("first-step-*"))
    evaluations = run.evaluations()
    return Outcome(
        seconds=reached_at() - start,
        accuracies=[each["metric/accuracy"] for each in evaluations],
        epoch_seconds=(evaluations[-1]["time"] - start) / len(evaluations),
    )


def race(
    jobs: Mapping[str, Job],
    target: float,
    seeds: int,
    launch: Launch,
    flags: argparse.Namespace,
    *server_flags: str,
) -> bool:
    """Whether the last job gets there `target` times sooner than the best of the others."""
    print(f"  {'':20}seed  s to {ACCURACY}  s an epoch  accuracy after each epoch", flush=True)
    outcomes: dict[str, list[Outcome]] = {name: [] for name in jobs}
    for seed in range(seeds):
        for name, job in jobs.items():
            outcome = train(job, seed, launch, flags, *server_flags)
            outcomes[name].append(outcome)
            print(
                f"  {name:20}{seed:4}{outcome.seconds:11.1f}{outcome.epoch_seconds:12.1f} ",
                *(f"{accuracy:.4f}" for accuracy in outcome.accuracies),
                flush=True,
            )
    means = {name: statistics.fmean(run.seconds for run in runs) for name, runs in outcomes.items()}
    print(f"  {'':20}{'mean s':>15}  final accuracy")
    for name, runs in outcomes.items():
        print(f"  {name:20}{means[name]:15.1f}{runs[0].accuracies[-1]:16.4f}")
    *baselines, ours = means.values()
    if math.inf in (ours, min(baselines)):
        print(f"  No ratio: a side never reached {ACCURACY}; raise --epochs")
        return False
    print(f"  {min(baselines) / ours:.2f} times sooner than sync; target {target}")
    return min(baselines) / ours >= target


def check_stalls(flags: argparse.Namespace) -> bool:
    print(
        f"stalls: {WORKERS} workers on one host; {flags.stall_chance:.0%} of calls stall for "
        f"{flags.stall_seconds} s; max_staleness {flags.max_staleness}"
    )
    batch, stalls = flags.batch, (flags.stall_chance, flags.stall_seconds)
    mode = {"mode": "async", "max_staleness": flags.max_staleness}
    jobs = {
        f"sync, batch {batch}": make_job(batch, flags.sync_lr, stalls=stalls),
        # Its workers make calls of the same size as async's, and so meet as many stalls.
        f"sync, batch {WORKERS * batch}": make_job(
            WORKERS * batch, math.sqrt(WORKERS) * flags.sync_lr, stalls=stalls
        ),
        f"async, batch {batch}": make_job(
            batch, flags.async_lr, beta1=flags.async_beta1, stalls=stalls, consistency=mode
        ),
    }

    def launch(run: TrainingRun, processes: Processes) -> None:
        run.start_on_loopback(processes, WORKERS)

    return race(jobs, ASYNC_TARGET, flags.seeds, launch, flags)


def check_slow_links(flags: argparse.Namespace) -> bool:
    print(
        f"slow-links: {WORKERS} workers, {WORKERS} shards on own hosts, {flags.rate} Mbit/s; "
        f"batch {flags.link_batch}"
    )
    outer = {"lr": flags.outer_lr, "momentum": flags.outer_momentum}
    mode = {"mode": "local", "steps": flags.local_steps, "outer": outer}
    jobs = {
        "sync": make_job(flags.link_batch, flags.link_lr),
        f"local, {mode['steps']} steps": make_job(
            flags.link_batch, flags.link_lr, consistency=mode
        ),
    }
    with Network(flags.rate * 1e6, "cubic") as network:
        shards = [network.add_host(f"shard{i}") for i in range(WORKERS)]
        workers = [network.add_host(f"worker{i}") for i in range(WORKERS)]

        def launch(run: TrainingRun, processes: Processes) -> None:
            coordinator = run.start_shards(processes, shards, WORKERS)
            for host in workers:
                processes.start(host.name, host.command(*run.worker_command(coordinator)))

        # By default each shard would have one chunk, and sync's pull could not overlap its push.
        return race(jobs, LOCAL_TARGET, flags.link_seeds, launch, flags, "--chunk-size=8192")


def main() -> bool:
    parts = {"stalls": check_stalls, "slow-links": check_slow_links}
    flags = parse_flags(list(parts))
    print(f"The machine has {len(os.sched_getaffinity(0))} cores.")
    missed = [name for name in flags.only if not parts[name](flags)]
    print(f"FAIL: under target in {', '.join(missed)}" if missed else "PASS")
    return not missed


if __name__ == "__main__":
    run_benchmark(main)
