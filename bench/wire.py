#!/usr/bin/env python3
"""Times a step on rate-limited links against M/B, the time that one gradient takes on one link.

Push and pull each take M/B, so a step comes near M/B only if they overlap. Needs root.
"""

import argparse
import os
import statistics
from collections.abc import Sequence
from itertools import pairwise

from network import Host, Network
from processes import BenchmarkError, Processes, run_benchmark
from tcp_goodput import measure_goodput
from training_run import HIDDEN_10M_PARAMETERS, TrainingRun, make_parser, native_job, positive_int

MAX_RATIO = 1.35
# Small, because all the hosts share this machine's cores and the wire is what is measured.
BATCH_SIZE = 32


def parse_flags() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--workers", type=positive_int, default=4, help="worker hosts")
    parser.add_argument("--shards", type=positive_int, default=4, help="server hosts")
    parser.add_argument("--rate", type=positive_int, default=500, help="Mbit/s in each direction")
    parser.add_argument("--tcp", default="cubic", help="congestion control, such as bbr")
    parser.add_argument("--steps", type=positive_int, default=30, help="steps to time")
    parser.add_argument("--warm-up", type=positive_int, default=5, help="steps before those")
    parser.add_argument("--timeout", type=positive_int, default=600, help="seconds for the run")
    return parser.parse_args()


def train(run: TrainingRun, shards: Sequence[Host], workers: Sequence[Host], timeout: int) -> None:
    with Processes(run.folder) as processes:
        coordinator = run.start_shards(processes, shards, len(workers))
        for host in workers:
            processes.start(host.name, host.command(*run.worker_command(coordinator)))
        processes.wait_all(timeout)


def step_seconds(run: TrainingRun, *, warm_up: int, steps: int) -> list[float]:
    times = run.commit_times()
    if len(times) != warm_up + steps:
        raise BenchmarkError(f"{run.folder} has {len(times)} steps, not {warm_up + steps}")
    return [end - begin for begin, end in pairwise(times[warm_up - 1 :])]


def main() -> bool:
    flags = parse_flags()
    link_bytes_per_second: float = flags.rate * 1e6 / 8
    with Network(bits_per_second=flags.rate * 1e6, congestion_control=flags.tcp) as network:
        steps = flags.warm_up + flags.steps
        job = native_job(HIDDEN_10M_PARAMETERS, batch_size=BATCH_SIZE, steps=steps)
        run = TrainingRun("wire", flags.bin, job)
        shards = [network.add_host(f"shard{i}") for i in range(flags.shards)]
        workers = [network.add_host(f"worker{i}") for i in range(flags.workers)]
        print(
            f"{flags.workers} workers and {flags.shards} shards on {flags.rate} Mbit/s links, "
            f"sharing {len(os.sched_getaffinity(0))} cores; logs in {run.folder}"
        )
        goodput = measure_goodput(workers[0], shards[0], run.folder)
        print(
            f"TCP goodput  {goodput * 8 / 1e6:.0f} Mbit/s, "
            f"{goodput / link_bytes_per_second:.1%} of B ({flags.tcp})",
            flush=True,
        )
        dropped_before = network.dropped_packets()
        train(run, shards, workers, flags.timeout)
        dropped = network.dropped_packets() - dropped_before

    seconds = step_seconds(run, warm_up=flags.warm_up, steps=flags.steps)
    median = statistics.median(seconds)
    model_bytes = run.model_bytes()
    wire_seconds = model_bytes / link_bytes_per_second
    ratio = median / wire_seconds
    print(f"dropped      {dropped} packets at the switch")
    print(f"M            {model_bytes / 1e6:.1f} MB")
    print(f"M/B          {wire_seconds * 1e3:.0f} ms")
    print(
        f"step         median {median * 1e3:.0f} ms, mean {statistics.mean(seconds) * 1e3:.0f}, "
        f"from {min(seconds) * 1e3:.0f} to {max(seconds) * 1e3:.0f}, over {len(seconds)} steps"
    )
    print(f"ratio        {ratio:.2f} x M/B ({median * goodput / model_bytes:.2f} x M/goodput)")

    if flags.workers != flags.shards:
        floor = max(1, flags.workers / flags.shards)
        print(f"The links allow {floor:.2f} x M/B. The limit applies only when workers = shards.")
        return True
    passed = ratio <= MAX_RATIO
    print(f"{'PASS: within' if passed else 'FAIL: over'} {MAX_RATIO} x M/B")
    return passed


if __name__ == "__main__":
    run_benchmark(main)
