"""Signals a job's processes in a seeded order, and starts each again as a supervisor would."""

import argparse
import collections
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from plain_loop import assert_equals_plain_loop, train_plainly
from processes import TASKS, living_processes, wait_until
from watched_job import WatchedJob

PEER_TIMEOUT = 3
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)
# Its own signal, a worker that leaves or has lost a device, and a server that has saved.
EXPECTED_ENDS = {-signal.SIGKILL, -signal.SIGTERM, 0, 1, 3}


class Soak:
    def __init__(self, job):
        self.job, self.frozen_until, self.sent = job, {}, collections.Counter()
        self.flags = ["--shards", 3, "--chunk-size", 8, "--peer-timeout", PEER_TIMEOUT]
        self.members = {("coordinator", 0): job.start_server(*self.flags)}
        for member in (("shard", 1), ("shard", 2), ("worker", 1), ("worker", 2), ("worker", 3)):
            self.start(member)

    def start(self, member):
        job, (role, number) = self.job, member
        if role == "coordinator":
            where = ["--out", job.out, "--listen", job.address]
            process = job.launch("server", job.file, *where, *self.flags)
        elif role == "shard":
            process = job.start_shard()
        else:
            transport = ["--no-shared-memory"] if number == 1 else []
            process = job.start_worker(*transport, cpus=2 if number == 2 else 1)
        self.members[member] = process

    def is_done(self):
        return self.members["coordinator", 0].popen.poll() == 0

    def supervise(self):
        for pid, until in list(self.frozen_until.items()):
            if time.monotonic() > until:
                del self.frozen_until[pid]
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
        for member, process in self.members.items():
            code = process.popen.poll()
            if code is None or (self.job.out / "model.safetensors").exists():
                continue
            assert code in EXPECTED_ENDS, process.log
            assert code != 1 or "lost cpu" in process.log, process.log
            self.start(member)

    def strike(self, draw):
        """Takes the same number of draws whatever is running, so a seed gives one series."""
        role = draw.choice(["worker"] * 4 + ["shard", "coordinator"])
        member = draw.choice([member for member in self.members if member[0] == role])
        number, which, seconds = draw.choice(SIGNALS), draw.random(), draw.uniform(0, 2)
        if pids := sorted(living_processes(self.members[member].popen.pid)):
            pid = pids[int(which * len(pids))]
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            if number == signal.SIGSTOP:
                self.frozen_until[pid] = time.monotonic() + seconds * PEER_TIMEOUT
            self.sent[role, number.name] += 1

    def steps(self):
        log = self.job.out / "metrics.jsonl"
        return log.read_text().count('"train"') if log.exists() else 0

    def run(self, seconds, seed):
        draw, end = random.Random(seed), time.monotonic() + seconds
        while time.monotonic() < end and not self.is_done():
            # Some come in bursts, so that they hit a recovery that is under way.
            pause = draw.uniform(0, 0.5) if draw.random() < 0.4 else draw.uniform(1, 8)
            until = time.monotonic() + pause
            while time.monotonic() < until:
                self.supervise()
                time.sleep(0.05)
            self.strike(draw)
        reached = self.steps()
        self.job.brake.unlink()
        wait_until(lambda: self.supervise() or self.is_done(), "the job has finished")
        return reached


def soak(folder, seconds, seed, update="shards", data="list"):
    """Return a few lines on what happened."""
    settings = {
        # The brake allows an epoch a second.
        "epochs": int(seconds) + 10,
        "optimizer": {"name": "sgd", "lr": 0.001, "momentum": 0.9},
        "checkpoint": {"every_steps": 7},
    }
    if update == "devices":
        settings |= {"task": "live.py:Live", "optimizer": None}
    if data != "list":
        # The brake allows an epoch in 25 seconds. Each shard has several bookmarks in it.
        args = {
            "kind": "Resumable",
            "size": 1188,
            "fade": "epochs_done",
            "brake": str(folder / "brake"),
        }
        settings |= {"task": "drawn.py:Streamed", "args": args, "epochs": int(seconds) // 20 + 2}
        settings |= {"update": update, "optimizer": {"name": "sgd", "lr": 0.001, "momentum": 0.9}}
        settings |= {"stream_shards": 4} if data == "shards" else {}
    with WatchedJob(folder, **settings) as job:
        run = Soak(job)
        reached = run.run(seconds, seed)
    assert_equals_plain_loop(job)
    plain, weights = train_plainly(job.settings).state, load_file(job.out / "model.safetensors")
    distance = max((plain[name] - weights[name]).abs().max().item() for name in plain)
    return [
        *(f"{count:4} x {name} to a {role}" for (role, name), count in sorted(run.sent.items())),
        f"{run.sent.total()} signals over {reached} of {len(job.records('train'))} steps",
        f"every record is a plain loop's, and the weights are within {distance:.1e} of its",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--update", choices=["shards", "devices"], default="shards")
    parser.add_argument("--data", choices=["list", "stream", "shards"], default="list")
    flags = parser.parse_args()
    # As in a job, a task file may import its neighbours.
    sys.path.append(str(TASKS))
    torch.set_num_threads(1)
    logs = Path(tempfile.mkdtemp(prefix="gradsum-soak-"))
    print(f"The run and its logs are in {logs}", flush=True)
    print(*soak(logs, flags.minutes * 60, flags.seed, flags.update, flags.data), sep="\n")
