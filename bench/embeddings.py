#!/usr/bin/env python3
"""Checks what a large embedding table costs in memory and time, and times it against DDP.

`memory` compares a worker's peak with a 2 GB gradsum.Embedding and a tiny one, and `rows` the
step's time at 1 and 10 million rows. The other parts run on 1 Gbit/s links, and need root and up to
18 GB. They put gradsum.Embedding beside DDP with sparse gradients (`ddp`), gradsum with a sparse
nn.Embedding (`copies`), and DDP with dense gradients and a smaller table (`dense`).
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from clicks import WIDTH, ClickLog, Dlrm
from comparison import compare, show, show_heading
from processes import Processes, run_benchmark
from resident_memory import session_bytes
from settings import Ddp, Gradsum, Placement, Setting
from training_run import Table, TrainingRun, make_parser, positive_int, recommender_job

SHARE = 512
TINY_ROWS = 1000
# A row travels with its id.
ROW_BYTES = 4 * WIDTH + 8
MEMORY_STEPS = 100
RUN_SECONDS = 600
NAME_WIDTH = 58

MAX_EXTRA_BYTES = 200e6
MAX_TIME_CHANGE = 0.2

ON_LOOPBACK = Setting("2 workers and 2 shards on one host", 0, Placement.LOOPBACK, share=SHARE)
ON_HOSTS = Setting(
    "4 workers, shards on own hosts, 1 Gbit/s",
    1.5,
    Placement.OWN_HOSTS,
    workers=4,
    share=SHARE,
    megabits=1000,
    warm_up=10,
)


def traffic(setting: Setting, side: Ddp | Gradsum) -> tuple[float, float]:
    """A step's bytes: those a worker sends and receives, and those that must cross in turn."""
    assert side.table
    log, workers = ClickLog(side.table.rows), setting.workers
    dense = 4 * sum(p.numel() for p in Dlrm(nn.Identity()).parameters())
    own_rows = log.distinct_ids(setting.share) * ROW_BYTES
    if isinstance(side, Ddp):
        ring = 2 * (workers - 1) / workers
        if side.table.kind == "dense":
            each_way = ring * (dense + 4 * WIDTH * side.table.rows)
        else:  # Gloo gathers every rank's rows on every rank.
            each_way = ring * dense + (workers - 1) * own_rows
        return 2 * each_way, each_way
    crowding = max(1, workers / (side.shards or workers))
    if side.table.kind == "sharded":
        # The last worker to get its rows has yet to push their gradients.
        return 2 * (own_rows + dense), (crowding + 1) * own_rows + dense
    all_rows = log.distinct_ids(setting.share * workers) * ROW_BYTES
    return own_rows + all_rows + 2 * dense, crowding * all_rows + dense


def wire_limit(setting: Setting, side: Ddp | Gradsum) -> float | None:
    if not setting.megabits:
        return None
    return traffic(setting, side)[1] / (setting.megabits * 1e6 / 8)


def time_sides(
    setting: Setting, flags: argparse.Namespace, *sides: Ddp | Gradsum, rounds: int | None = None
) -> list[dict[str, Any]]:
    """Prints and returns a result for each side. Ratios are of its speed to the first side's."""
    baseline, ours, *beside = sides
    assert isinstance(ours, Gradsum)
    setting = replace(setting, baseline=baseline, ours=ours, beside=tuple(beside))
    print(f"{setting.title}; {setting.share} samples a worker; times in ms")
    show_heading(NAME_WIDTH)
    results = compare(setting, flags.bin, rounds or flags.rounds, flags.seconds, wire_limit)
    for result in results:
        show(result, NAME_WIDTH)
    megabytes = ", ".join(f"{traffic(setting, side)[0] / 1e6:.1f}" for side in sides)
    print(f"  MB that a worker sends and receives in a step, computed for each row: {megabytes}")
    return results


def sharded(rows: int, shards: int) -> Gradsum:
    return Gradsum(table=Table("sharded", rows), shards=shards)


def measure_peaks(programs: Path, rows: int) -> tuple[dict[str, int], int]:
    """Returns each process's peak from its start to its exit, and the final model's size."""
    workers = ON_LOOPBACK.workers
    job = recommender_job(Table("sharded", rows), batch_size=SHARE * workers, steps=MEMORY_STEPS)
    run = TrainingRun("table-memory", programs, job)
    with Processes(run.folder) as processes:
        run.start_on_loopback(processes, workers, shards=2)
        peaks = dict.fromkeys(processes.pids, 0)

        def sample() -> None:
            for name, pid in processes.pids.items():
                peaks[name] = max(peaks[name], session_bytes(pid))

        processes.wait_all(RUN_SECONDS, on_poll=sample)
    model_bytes = run.model_bytes()
    run.delete_model()
    return peaks, model_bytes


def check_memory(flags: argparse.Namespace) -> bool:
    print(f"{ON_LOOPBACK.title}; peak anonymous and shared memory in MB", flush=True)
    tiny, tiny_model = measure_peaks(flags.bin, TINY_ROWS)
    large, large_model = measure_peaks(flags.bin, flags.rows)
    print(f"  {'rows':12}{TINY_ROWS:12,}{flags.rows:12,}{'more':>8}")
    lines = {name: (tiny[name], large[name]) for name in tiny}
    for name, (low, high) in {**lines, "model file": (tiny_model, large_model)}.items():
        print(f"  {name:12}{low / 1e6:12.0f}{high / 1e6:12.0f}{(high - low) / 1e6:+8.0f}")
    extra = max(large[name] - tiny[name] for name in tiny if name.startswith("worker"))
    print(f"  A worker holds {extra / 1e6:+.0f} MB; target under {MAX_EXTRA_BYTES / 1e6:.0f}")
    return extra < MAX_EXTRA_BYTES


def check_rows(flags: argparse.Namespace) -> bool:
    small, large = time_sides(ON_LOOPBACK, flags, sharded(10**6, 2), sharded(10**7, 2))
    change: float = large["median"] / small["median"] - 1
    print(f"  The step's time changes by {change:+.1%}; target under {MAX_TIME_CHANGE:.0%}")
    return abs(change) < MAX_TIME_CHANGE


def check_ddp(flags: argparse.Namespace) -> bool:
    ours = [sharded(flags.rows, shards) for shards in flags.shards]
    _, *results = time_sides(ON_HOSTS, flags, Ddp(table=Table("sparse", flags.rows)), *ours)
    for side, result in zip(ours, results, strict=True):
        print(f"  {side.shards} shards: {result['ratio']:.2f} times DDP; target {ON_HOSTS.target}")
    return all(result["ratio"] >= ON_HOSTS.target for result in results)


def show_copies(flags: argparse.Namespace) -> bool:
    """DDP's copies would not fit beside these, so gradsum.Embedding links the two comparisons."""
    copies = Gradsum(table=Table("sparse", flags.rows), shards=4)
    time_sides(ON_HOSTS, flags, sharded(flags.rows, 4), copies)
    return True


def show_dense(flags: argparse.Namespace) -> bool:
    # A rank holds the table, its bucket and a fresh gradient: 24 GB in all with a 2 GB table.
    print(f"Both sides have a SMALLER table here, of {4 * WIDTH * flags.dense_rows / 1e6:.0f} MB")
    dense = Ddp(table=Table("dense", flags.dense_rows))
    # Its steps take seconds, and hardly vary.
    time_sides(replace(ON_HOSTS, warm_up=2), flags, dense, sharded(flags.dense_rows, 4), rounds=2)
    return True


def main() -> bool:
    parts = {
        "memory": check_memory,
        "rows": check_rows,
        "ddp": check_ddp,
        "copies": show_copies,
        "dense": show_dense,
    }
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=positive_int, default=8_000_000, help="of 256 bytes each")
    parser.add_argument("--dense-rows", type=positive_int, default=500_000, help="rows for dense")
    parser.add_argument(
        "--shards", type=int, nargs="+", choices=range(1, 5), default=[4, 2], help="for ddp"
    )
    parser.add_argument("--rounds", type=positive_int, default=5, help="turns for each side")
    parser.add_argument("--seconds", type=positive_int, default=2, help="the length of a turn")
    flags = parser.parse_args()
    print(f"The machine has {len(os.sched_getaffinity(0))} cores.")
    missed = []
    for name in flags.only:
        print(f"{name}: ", end="")
        if not parts[name](flags):
            missed.append(name)
    print(f"FAIL: missed the target in {', '.join(missed)}" if missed else "PASS")
    return not missed


if __name__ == "__main__":
    run_benchmark(main)
