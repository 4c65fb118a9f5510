"""Runs gradsum and its baselines in one setting, on the same hosts and cores."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Self

from contender import Contender
from network import Host, Network
from processes import BenchmarkError, Processes
from settings import Ddp, Gradsum, Placement, Setting
from training_run import (
    LEARNING_RATE,
    RECOMMENDER_LEARNING_RATE,
    TrainingRun,
    native_job,
    new_run_folder,
    python_job,
    recommender_job,
)

BUCKETS_MIB = (1, 4, 25, 100)
# gradsum's processes tell malloc this, so that each step doesn't fault its memory in again.
_MALLOC = ["MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={256 << 20}"]

Command = list[str | Path]


class Arena:
    def __init__(self, setting: Setting, programs: Path) -> None:
        self._setting, self._programs = setting, programs
        self._cleanup = ExitStack()
        self._workers: list[Host] = []
        self._shards: list[Host] = []
        self._ddp_folders: dict[Ddp, Path] = {}

    def __enter__(self) -> Self:
        setting = self._setting
        with self._cleanup:
            if setting.megabits:
                network = self._cleanup.enter_context(Network(setting.megabits * 1e6, "cubic"))
                hosts = range(setting.workers)
                self._shards = self._workers = [network.add_host(f"worker{i}") for i in hosts]
                if setting.placement is Placement.OWN_HOSTS:
                    self._shards = [network.add_host(f"shard{i}") for i in hosts]
            if setting.placement is not Placement.OWN_HOSTS and not setting.on_gpu:
                # Shards that have no host of their own get no spare cores either.
                cores = os.sched_getaffinity(0)
                self._cleanup.callback(os.sched_setaffinity, 0, cores)
                os.sched_setaffinity(0, sorted(cores)[: setting.workers])
            if setting.placement is Placement.SLOW_WORKER:
                if len(os.sched_getaffinity(0)) < setting.workers:
                    raise BenchmarkError("a slow worker needs a core for each worker")
                rival = self._cleanup.enter_context(Processes(new_run_folder("rival")))
                rival.start("rival", self._as_worker(0, ["sh", "-c", "while :; do :; done"]))
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._cleanup.close()

    def hosts(self, side: Ddp | Gradsum) -> int:
        shards = self._shards[: side.shards] if isinstance(side, Gradsum) else []
        return len({*self._workers, *shards}) or 1

    def tuning(self, ddp: Ddp) -> str:
        """The bucket size and scheduling that it has found fastest."""
        return (self._ddp_folders[ddp] / "choice0").read_text()

    def start(self, side: Ddp | Gradsum) -> Contender:
        """Returns once it has warmed up. It runs until the `with` block is left."""
        contender = self._start_ddp(side) if isinstance(side, Ddp) else self._start_gradsum(side)
        contender.warm_up(self._setting.warm_up)
        return contender

    def _as_worker(self, rank: int, command: Sequence[str | Path]) -> Command:
        if self._workers:
            return self._workers[rank].command(*command)
        if self._setting.placement is Placement.SLOW_WORKER:
            return ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[rank]), *command]
        return list(command)

    def _start_ddp(self, ddp: Ddp) -> Contender:
        setting, folder = self._setting, new_run_folder("ddp")
        self._ddp_folders[ddp] = folder
        # With several buckets, PowerSGD's collectives come in any order, which Gloo can't take.
        one_bucket = ddp.hook == "powersgd"
        # Sizes make no difference to the recommender: its MLPs fit in the smallest bucket.
        one_bucket |= ddp.table is not None
        plan = {
            "model": setting.model,
            "hidden": setting.hidden,
            "table": asdict(ddp.table) if ddp.table else None,
            "device": "cuda" if setting.on_gpu else "cpu",
            "bf16": setting.on_gpu,
            "ranks": setting.workers,
            "share": setting.share,
            "lr": RECOMMENDER_LEARNING_RATE if ddp.table else LEARNING_RATE,
            "clip": setting.clip,
            "trial_steps": setting.warm_up,
            "hook": ddp.hook,
            "whole_batch_norm": ddp.whole_batch_norm,
            "compiled": setting.compiled,
            "buckets_mib": BUCKETS_MIB[-1:] if one_bucket else BUCKETS_MIB,
        }
        (folder / "plan.json").write_text(json.dumps(plan))
        interface = f"GLOO_SOCKET_IFNAME={'eth0' if self._workers else 'lo'}"
        script = Path(__file__).with_name("ddp_rank.py")
        command: Command = ["env", interface, *_MALLOC, sys.executable, script]
        processes = self._cleanup.enter_context(Processes(folder))
        ends = folder / "ends0"
        ends.touch()
        for rank in range(setting.workers):
            words = [*command, folder / "plan.json", str(rank)]
            processes.start(f"rank{rank}", self._as_worker(rank, words))
        return Contender(processes, lambda: list(map(float, ends.read_text().split("\n")[:-1])))

    def _start_gradsum(self, ours: Gradsum) -> Contender:
        setting = self._setting
        if ours.table:
            job = recommender_job(ours.table)
        elif ours.native:
            job = native_job(setting.hidden)
        else:
            job = python_job(setting.model, setting.hidden)
            job["args"]["compiled"] = setting.compiled
        job |= {"batch_size": setting.share * setting.workers, "steps": 10**9}
        if ours.wire != "fp32":
            job["wire"] = ours.wire
        if setting.clip:
            job["clip_grad_norm"] = setting.clip
        if setting.model.startswith("resnet") and setting.workers > 1:
            job["group_size"] = setting.share  # DDP's BatchNorm sees one rank's share.
        if setting.on_gpu:
            job["precision"] = "bf16"
        run = TrainingRun(
            "gradsum", self._programs, job, "--peer-timeout=3600", encrypted=ours.encrypted
        )
        processes = self._cleanup.enter_context(Processes(run.folder))
        self._place(run, processes, ours.shards)

        def step_ends() -> Sequence[float]:
            if setting.clip and run.least_grad_norm() <= setting.clip:
                raise BenchmarkError(f"a step was not clipped; see {run.folder}")
            return run.commit_times()

        return Contender(processes, step_ends)

    def _place(self, run: TrainingRun, processes: Processes, shards: int | None) -> None:
        setting = self._setting
        device = "--gpus=0" if setting.on_gpu else "--cpus=1"
        if setting.placement is Placement.ONE_HOST:
            return processes.start("train", run.train_command(f"--cpus={setting.workers}"))
        if setting.placement is Placement.GPU_EMBEDDED:
            return processes.start("train", run.train_command(device))
        if self._shards:
            address = run.start_shards(processes, self._shards[:shards], setting.workers)
        else:
            address = run.start_server_on_loopback(processes, setting.workers, shards or 1)
        for rank in range(setting.workers):
            command = run.worker_command(address, device)
            processes.start(f"worker{rank}", self._as_worker(rank, command))
        return None
