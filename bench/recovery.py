#!/usr/bin/env python3
"""Times what the loss of one of three workers costs, beside torchrun's elastic restart.

Then it kills servers and starts them again, with the optimizer on the devices and no checkpoint.
"""

import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from processes import Processes, run_benchmark
from training_run import (
    HIDDEN_1M_PARAMETERS,
    TrainingRun,
    make_parser,
    native_job,
    new_run_folder,
    positive_int,
)

WORKERS = 3
BATCH_SIZE = 384
STEPS_AROUND = 30
WAIT_SECONDS = 300
MOST_KILL_SECONDS = 1
MOST_FREEZE_SECONDS = 15
MOST_RESTART_SECONDS = 5
SHARDS = 2


class Trial(NamedTuple):
    # From the signal to the end of the first step after it.
    pause: float
    # An ordinary step from then on.
    step: float


class Restart(NamedTuple):
    # From starting the server again to the end of the next step.
    pause: float
    steps_redone: int


def trial_from(signalled: float, later_commits: Sequence[float]) -> Trial:
    step = statistics.median(end - begin for begin, end in pairwise(later_commits))
    return Trial(later_commits[0] - signalled, step)


def pick_a_moment() -> None:
    time.sleep(random.uniform(0, 0.1))


def gradsum_trial(programs: Path, how: signal.Signals) -> Trial:
    run = TrainingRun(
        "recovery", programs, native_job(HIDDEN_1M_PARAMETERS, batch_size=BATCH_SIZE, steps=100_000)
    )
    with Processes(run.folder) as processes:
        run.start_on_loopback(processes, WORKERS)
        processes.wait_until(lambda: len(run.commit_times()) > STEPS_AROUND, "steps", WAIT_SECONDS)
        pick_a_moment()
        signalled = time.time()
        processes.disable("worker1", how)
        processes.wait_until(
            lambda: run.worker_counts().count(WORKERS - 1) > STEPS_AROUND, "recovery", WAIT_SECONDS
        )
    return trial_from(signalled, run.commit_times()[run.worker_counts().index(WORKERS - 1) :])


def restart_trial(programs: Path, victim: str) -> Restart:
    job = native_job(HIDDEN_1M_PARAMETERS, batch_size=BATCH_SIZE, steps=100_000, update="devices")
    run = TrainingRun("restart", programs, job)
    with Processes(run.folder) as processes:
        run.start_on_loopback(processes, WORKERS, SHARDS)
        processes.wait_until(lambda: len(run.commit_times()) > STEPS_AROUND, "steps", WAIT_SECONDS)
        if victim == "server":
            command = run.coordinator_command(run.address(), shards=SHARDS, workers=WORKERS)
        else:
            command = run.shard_command(run.address(), listen="127.0.0.1:0")
        pick_a_moment()
        logged = len(run.commit_times())
        processes.disable(victim, signal.SIGKILL)
        # So that the restart falls anywhere between the others' attempts to reconnect.
        time.sleep(random.uniform(1, 3))
        started = time.time()
        processes.start(f"{victim}-again", command)

        def later_commits() -> list[tuple[int, float]]:
            return [each for each in enumerate(run.reread_commit_times()) if each[1] > started]

        processes.wait_until(lambda: bool(later_commits()), "a step", WAIT_SECONDS)
        steps_kept, committed = later_commits()[0]
    return Restart(committed - started, max(logged - steps_kept, 0))


def torchrun_trial() -> Trial:
    """One agent restarts all three, which is its best case: no host is missed or waited for."""
    folder = new_run_folder("torchrun")
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}"]
    command += ["--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", str(Path(__file__).parent / "elastic_ddp.py")]
    command += [str(folder), str(BATCH_SIZE), *map(str, HIDDEN_1M_PARAMETERS)]

    def commits(restarted: bool) -> list[float]:
        log = folder / ("restarted.times" if restarted else "first.times")
        return [float(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    with Processes(folder) as processes:
        processes.start("torchrun", ["env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", *command])
        processes.wait_until(lambda: len(commits(False)) > STEPS_AROUND, "steps", WAIT_SECONDS)
        victim = int((folder / "rank1.pid").read_text())
        pick_a_moment()
        signalled = time.time()
        os.kill(victim, signal.SIGKILL)
        processes.wait_until(lambda: len(commits(True)) > STEPS_AROUND, "a restart", WAIT_SECONDS)
        (folder / "stop").touch()
        processes.wait_all(WAIT_SECONDS)
    return trial_from(signalled, commits(True))


def report(name: str, trials: Sequence[Trial]) -> float:
    """Returns the worst cost."""
    costs = [trial.pause - trial.step for trial in trials]
    step = statistics.median(trial.step for trial in trials)
    print(
        f"{name:18} {statistics.median(costs):7.3f} s, from {min(costs):.3f} to {max(costs):.3f}; "
        f"a step takes {step:.3f} s"
    )
    return max(costs)


def check_workers(programs: Path, trials: int) -> bool:
    pairs = [(gradsum_trial(programs, signal.SIGKILL), torchrun_trial()) for _ in range(trials)]
    frozen = [gradsum_trial(programs, signal.SIGSTOP) for _ in range(2)]
    print("From the signal to the next commit, less one step:")
    kill_cost = report("gradsum, SIGKILL", [ours for ours, _ in pairs])
    report("torchrun, SIGKILL", [theirs for _, theirs in pairs])
    freeze_cost = report("gradsum, SIGSTOP", frozen)
    passed = kill_cost < MOST_KILL_SECONDS and freeze_cost < MOST_FREEZE_SECONDS
    limits = f"{MOST_KILL_SECONDS} s for a kill and {MOST_FREEZE_SECONDS} s for a freeze"
    print(f"{'PASS: within' if passed else 'FAIL: over'} {limits}")
    return passed


def check_servers(programs: Path, trials: int) -> bool:
    print("From starting a killed server again to the next commit:", flush=True)
    passed = True
    for name, victim in (("the coordinator", "server"), ("a shard", "shard1")):
        restarts = [restart_trial(programs, victim) for _ in range(trials)]
        pauses = [restart.pause for restart in restarts]
        redone = sum(restart.steps_redone for restart in restarts)
        print(
            f"{name:18} {statistics.median(pauses):7.3f} s, from {min(pauses):.3f} to "
            f"{max(pauses):.3f}; {redone} steps redone"
        )
        passed &= max(pauses) < MOST_RESTART_SECONDS and redone == 0
    print(f"{'PASS: within' if passed else 'FAIL: over'} {MOST_RESTART_SECONDS} s and 0 steps")
    return passed


def main() -> bool:
    checks = {"workers": check_workers, "servers": check_servers}
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=checks, help="lose only these")
    parser.add_argument("--trials", type=positive_int, default=5, help="kills of each kind")
    flags = parser.parse_args()
    chosen = [check for name, check in checks.items() if flags.only in (None, name)]
    results = [check(flags.bin, flags.trials) for check in chosen]
    return all(results)


if __name__ == "__main__":
    run_benchmark(main)
