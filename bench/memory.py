#!/usr/bin/env python3
"""Checks that memory stays flat over 2,000 steps, and that a shard's doesn't grow with workers."""

import statistics
import time
from collections import defaultdict
from pathlib import Path

from processes import BenchmarkError, Processes, run_benchmark
from resident_memory import anonymous_bytes, session_bytes
from training_run import (
    HIDDEN_1M_PARAMETERS,
    HIDDEN_10M_PARAMETERS,
    TrainingRun,
    make_parser,
    native_job,
)

MIB = 1024 * 1024
SHARDS = 2
JOINED_SHARD = "shard1"
START_SECONDS = 120
RUN_SECONDS = 900

EARLY_STEP, LATE_STEP = 200, 2000
# Memory rises and falls within a step, so a reading is the median over this many steps.
WINDOW_STEPS = 100
# About one gradient of the small model. A leak of 2.4 kB a step exceeds it.
MAX_GROWTH_BYTES = 4 * MIB

# Two versions of the weights and of AdamW's two moments, and one gradient.
SLICES_HELD = 2 * 3 + 1
BUFFER_BYTES = 32 * MIB
ALLOCATOR_SLACK_BYTES = 16 * MIB


def start_servers(processes: Processes, run: TrainingRun, workers: int) -> None:
    any_port = "127.0.0.1:0"
    processes.start("shard0", run.coordinator_command(any_port, shards=SHARDS, workers=workers))
    processes.wait_until(run.is_listening, "the server's address", START_SECONDS)
    processes.start(JOINED_SHARD, run.shard_command(run.address(), listen=any_port))


def start_workers(processes: Processes, run: TrainingRun, workers: int) -> None:
    for i in range(workers):
        # A shard needs buffers only for workers on other hosts.
        processes.start(f"worker{i}", [*run.worker_command(run.address()), "--no-shared-memory"])


def check_growth(programs: Path) -> bool:
    # The run stays within one epoch and goes on past the last window, so that no reading includes
    # an evaluation or the writing of the model.
    steps = LATE_STEP + 2 * WINDOW_STEPS
    run = TrainingRun(
        "memory", programs, native_job(HIDDEN_1M_PARAMETERS, batch_size=16, steps=steps)
    )
    print(f"Anonymous and shared memory in MiB, 1M parameters; logs in {run.folder}", flush=True)
    samples: dict[tuple[str, int], list[int]] = defaultdict(list)

    with Processes(run.folder) as processes:

        def sample() -> None:
            step = len(run.commit_times())
            for mark in (EARLY_STEP, LATE_STEP):
                if mark <= step < mark + WINDOW_STEPS:
                    for name, pid in processes.pids.items():
                        samples[name, mark].append(session_bytes(pid))

        start_servers(processes, run, workers=2)
        start_workers(processes, run, workers=2)
        processes.wait_all(RUN_SECONDS, on_poll=sample)

    print(f"{'process':8} {f'step {EARLY_STEP}':>10} {f'step {LATE_STEP}':>10} {'growth':>8}")
    passed = True
    for name in processes.pids:
        if not (samples[name, EARLY_STEP] and samples[name, LATE_STEP]):
            raise BenchmarkError(f"the run was never seen near steps {EARLY_STEP} and {LATE_STEP}")
        early = statistics.median(samples[name, EARLY_STEP])
        late = statistics.median(samples[name, LATE_STEP])
        print(f"{name:8} {early / MIB:10.1f} {late / MIB:10.1f} {(late - early) / MIB:+8.1f}")
        passed &= late - early <= MAX_GROWTH_BYTES
    print(
        f"{'PASS: no' if passed else 'FAIL: a'} process grew by over {MAX_GROWTH_BYTES // MIB} MiB"
    )
    return passed


def settled_anonymous_bytes(processes: Processes, pid: int) -> int:
    """Waits for a process to finish starting: for its memory to stay the same for two seconds."""
    reading, changed_at = 0, time.monotonic()

    def settled() -> bool:
        nonlocal reading, changed_at
        if (latest := anonymous_bytes(pid)) != reading:
            reading, changed_at = latest, time.monotonic()
        return time.monotonic() - changed_at > 2

    processes.wait_until(settled, "the idle shard's memory to settle", START_SECONDS)
    return reading


def measure_shard(run: TrainingRun, workers: int) -> tuple[int, int]:
    """Returns a joined shard's anonymous bytes before any worker starts, and at their peak."""
    with Processes(run.folder) as processes:
        start_servers(processes, run, workers)
        pid = processes.pids[JOINED_SHARD]
        idle = settled_anonymous_bytes(processes, pid)
        start_workers(processes, run, workers)
        # Sampled, because the kernel's own high-water mark includes file-backed pages.
        readings: list[int] = []
        processes.wait_all(RUN_SECONDS, on_poll=lambda: readings.append(anonymous_bytes(pid)))
    return idle, max(readings)


def check_shard_bound(programs: Path) -> bool:
    print(f"Anonymous memory of one of {SHARDS} shards in MiB, 10M parameters")
    print(f"{'workers':8} {'slice':>8} {'idle':>8} {'peak - idle':>12} {'bound':>8}", flush=True)
    passed = True
    for workers in (1, 2, 4, 8):
        run = TrainingRun(
            f"shard-{workers}", programs, native_job(HIDDEN_10M_PARAMETERS, batch_size=32, steps=10)
        )
        idle, peak = measure_shard(run, workers)
        slice_bytes = run.model_bytes() / SHARDS
        bound = SLICES_HELD * slice_bytes + BUFFER_BYTES + ALLOCATOR_SLACK_BYTES
        print(
            f"{workers:<8} {slice_bytes / MIB:8.1f} {idle / MIB:8.1f} "
            f"{(peak - idle) / MIB:12.1f} {bound / MIB:8.1f}",
            flush=True,
        )
        passed &= peak - idle <= bound
    print(
        f"{'PASS: within' if passed else 'FAIL: over'} {SLICES_HELD} slices + "
        f"{BUFFER_BYTES // MIB} MiB of buffers + {ALLOCATOR_SLACK_BYTES // MIB} MiB of slack"
    )
    return passed


def main() -> bool:
    checks = {"growth": check_growth, "shard": check_shard_bound}
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=checks, help="run one of the two checks")
    flags = parser.parse_args()
    results = [check(flags.bin) for name, check in checks.items() if flags.only in (None, name)]
    return all(results)


if __name__ == "__main__":
    run_benchmark(main)
