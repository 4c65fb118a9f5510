#!/usr/bin/env python3
"""Checks that time and memory are linear in the model, and the server's work in the workers.

The largest model needs about 17 GB, and 64 workers about 10 GB.
"""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from machine_load import process_seconds
from processes import BenchmarkError, Processes, run_benchmark
from resident_memory import peak_bytes
from training_run import TrainingRun, make_parser, native_job

WIDTH = 2048
# They give 10, 102 and 501 million parameters.
DEPTHS = (3, 25, 120)
WORKERS = (2, 4, 8, 16, 32, 64)
# How much the cost for each parameter or worker may rise from the smallest case.
SLACK = 1.25
WARM_UP = 5
WAIT_SECONDS = 900


def await_steps(run: TrainingRun, processes: Processes, steps: int) -> int:
    processes.wait_until(lambda: len(run.commit_times()) >= steps, f"step {steps}", WAIT_SECONDS)
    return len(run.commit_times())


def is_linear(costs: Sequence[float], sizes: Sequence[int]) -> bool:
    return all(c / n <= SLACK * costs[0] / sizes[0] for c, n in zip(costs, sizes, strict=True))


def grow_model(programs: Path) -> bool:
    print("One worker and one server, SGD with momentum")
    print("parameters   step ms   ns each   peak MB: server  worker   bytes each")
    sizes, seconds, memory = [], [], []
    for depth in DEPTHS:
        optimizer = {"name": "sgd", "lr": 1e-4, "momentum": 0.9}
        job = native_job([WIDTH] * depth, batch_size=32, steps=10**9, optimizer=optimizer)
        run = TrainingRun("growth", programs, job)
        with Processes(run.folder) as processes:
            run.start_on_loopback(processes, 1)
            await_steps(run, processes, WARM_UP + max(500 // depth, 6))
            server, worker = (peak_bytes(pid) for pid in processes.pids.values())
        sizes.append(sum((a + 1) * b for a, b in pairwise([784, *[WIDTH] * depth, 10])))
        seconds.append(statistics.median(b - a for a, b in pairwise(run.commit_times()[WARM_UP:])))
        memory.append(server + worker)
        print(
            f"{sizes[-1] / 1e6:8.0f} M{seconds[-1] * 1e3:10.0f}"
            f"{seconds[-1] / sizes[-1] * 1e9:10.1f}"
            f"{server / 1e6:18.0f}{worker / 1e6:8.0f}{memory[-1] / sizes[-1]:13.1f}",
            flush=True,
        )
    return is_linear(seconds, sizes) and is_linear(memory, sizes)


def grow_workers(programs: Path) -> bool:
    print("A tiny model. The server's processor time includes its shard's and gRPC's")
    print("workers   server ms a step   for each worker")
    costs = []
    for workers in WORKERS:
        job = native_job([16], batch_size=workers, steps=10**9)
        run = TrainingRun("growth", programs, job)
        with Processes(run.folder) as processes:
            run.start_on_loopback(processes, workers)
            first = await_steps(run, processes, WARM_UP)
            before = process_seconds(processes.pids["server"])
            last = await_steps(run, processes, first + 4000 // workers)
            costs.append((process_seconds(processes.pids["server"]) - before) / (last - first))
        if set(run.worker_counts()) != {workers}:
            raise BenchmarkError(f"some steps in {run.folder} lacked a worker")
        print(f"{workers:7}{costs[-1] * 1e3:19.2f}{costs[-1] / workers * 1e3:18.3f}", flush=True)
    return is_linear(costs, WORKERS)


def main() -> bool:
    parts = {"model": grow_model, "workers": grow_workers}
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    failed = [name for name in flags.only if not parts[name](flags.bin)]
    print(f"FAIL: worse than linear in the {' and the '.join(failed)}" if failed else "PASS")
    return not failed


if __name__ == "__main__":
    run_benchmark(main)
