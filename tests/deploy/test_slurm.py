"""deploy/slurm/gradsum.sbatch under a real Slurm."""

import json
import os
import re
import shlex
import signal

import pytest

from plain_loop import assert_equals_plain_loop
from processes import wait_until
from programs import CHECKOUT, run
from slurm_cluster import slurm_cluster
from watched_job import WatchedJob


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as slurm:
        yield slurm


class Batch(WatchedJob):
    def __init__(self, slurm, folder):
        super().__init__(folder / "a b's $HOME")
        self.slurm, self.id = slurm, None

    def submit(self, *slurm_flags, arguments=(), **environment):
        script = [CHECKOUT / "deploy/slurm/gradsum.sbatch", "job.yaml", self.out, *arguments]
        flags = ["--parsable", "--output=slurm.log", *slurm_flags]
        environment = {"GRADSUM_WORKER_FLAGS": "--threads 1"} | environment
        self.id = self.slurm.run(
            "sbatch", *flags, *script, cwd=self.folder, env=environment
        ).strip()

    @property
    def log(self):
        file = self.folder / "slurm.log"
        return file.read_text() if file.exists() else ""

    def ask(self, *flags):
        wait_until(lambda: "watch it with" in self.log, "the script says how to watch")
        command = shlex.split(re.findall(r"watch it with: (.*)", self.log)[-1])
        return self.slurm.run(*command, *flags)

    def wait_for_training(self, workers):
        def is_training(status):
            busy = [worker for worker in status["workers"] if worker["devices"][0]["samples"]]
            return status["state"] == "training" and len(busy) == workers

        return self.wait_for_status(is_training, "it trains")

    def end(self):
        job = self.slurm.wait_for_end(self.id)
        return job["JobState"], job["ExitCode"], int(job["Restarts"])


@pytest.fixture
def batch(slurm, tmp_path):
    batch = Batch(slurm, tmp_path)
    yield batch
    print(batch.log)
    slurm.run("scancel", "--quiet", batch.id)
    batch.end()


def test_at_the_time_limit_it_saves_requeues_and_ends_with_the_one_device_result(batch):
    # Slurm's own timer sends the signal, 30 to 60 s into the job.
    batch.submit("--nodes=1", "--time=3", "--signal=B:USR1@90", GRADSUM_SHARDS="2")
    assert batch.wait_for_training(workers=1)["shards"] == 2
    assert (batch.out / "token").stat().st_mode & 0o077 == 0
    wait_until(lambda: "requeueing" in batch.log, "the time is up")
    stopped_at = len(batch.records("train"))
    batch.brake.unlink()
    assert batch.end() == ("COMPLETED", "0:0", 1)
    assert re.search(rf"resuming from .*step-0*{stopped_at}\b", batch.log)
    assert_equals_plain_loop(batch)


def test_on_two_nodes_a_killed_worker_and_shard_come_back(batch, slurm):
    batch.submit("--nodes=2", arguments=["checkpoint.every_steps=10"])
    assert batch.wait_for_training(workers=2)["shards"] == 2
    os.kill(slurm.processes("node2", "--server")[0], signal.SIGKILL)
    batch.wait_for_status(lambda s: 3 in [w["number"] for w in s["workers"]], "a new worker joins")
    (shard,) = slurm.processes("node2", "--join")
    os.kill(shard, signal.SIGKILL)
    batch.wait_for_status(lambda status: status["rollbacks"] == 1, "it rolls back")
    batch.wait_for_training(workers=2)
    batch.brake.unlink()
    assert batch.end() == ("COMPLETED", "0:0", 0)
    assert_equals_plain_loop(batch)


def test_scancel_saves_the_last_step(batch, slurm):
    batch.submit("--nodes=2")
    batch.wait_for_training(workers=2)
    slurm.run("scancel", batch.id)
    assert batch.end()[::2] == ("CANCELLED", 0)
    assert (batch.out / f"checkpoints/step-{len(batch.records('train')):08}").is_dir()


def test_a_preempted_job_saves_its_last_step_and_is_requeued(batch, slurm):
    batch.submit("--nodes=2", "--cpus-per-task=4")
    batch.wait_for_training(workers=2)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: "resumes from its checkpoint" in batch.log, "it has stopped")
    stopped_at = len(batch.records("train"))
    batch.brake.unlink()
    assert batch.end() == ("COMPLETED", "0:0", 1)
    assert "kept failing" not in batch.log
    assert re.search(rf"resuming from .*step-0*{stopped_at}\b", batch.log)
    assert_equals_plain_loop(batch)


def test_each_task_of_an_array_keeps_to_its_own_node_and_folder(batch, slurm):
    batch.out = batch.folder / "run-%a"
    batch.submit("--array=1-2", "--nodes=1", "--cpus-per-task=4", arguments=["seed=%a"])
    logs = [batch.folder / f"run-{task}/metrics.jsonl" for task in (1, 2)]
    wait_until(lambda: all(log.exists() and log.read_text() for log in logs), "both tasks train")
    assert [len(slurm.processes(node, "--server")) for node in ("node1", "node2")] == [1, 1]
    batch.brake.unlink()
    for task in (1, 2):
        assert slurm.wait_for_end(f"{batch.id}_{task}")["JobState"] == "COMPLETED"
        batch.out, batch.settings["seed"] = batch.folder / f"run-{task}", task
        assert_equals_plain_loop(batch)
    assert "srun: error" not in batch.log


def test_all_traffic_takes_the_chosen_network(batch, slurm):
    batch.submit("--nodes=2", GRADSUM_INTERFACE="fast0")
    batch.wait_for_training(workers=2)
    connections = run(*slurm.on("node2"), "ss", "--tcp", "--numeric", "--processes").splitlines()
    ours = [line for line in connections if re.search(r'"(server|python[\d.]*)"', line)]
    assert ours
    assert all("10.79.1." in line and "10.79.0." not in line for line in ours), ours


@pytest.mark.parametrize(
    ("slurm_flags", "expected"),
    [
        (["--gpus-per-node=2"], [["0,1", "--gpus", "all"]]),
        (["--gres=gpu:1"], [["0", "--gpus", "all"]]),
        (["--nodes=2", "--gpus=4"], [["0,1", "--gpus", "all"]] * 2),
        (["--nodes=2", "--gpus=3"], [["0", "--gpus", "all"], ["0,1", "--gpus", "all"]]),
        (["--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1"], [["0,1", "--gpus", "all"]] * 2),
        (["--nodes=1", "--gpus=2", "--ntasks-per-gpu=1"], [["0,1", "--gpus", "all"]]),
        (["--gpus=2", "--cpus-per-gpu=1"], [["0,1", "--gpus", "all"]]),
        ([], [["", "--server"]]),
    ],
)
def test_workers_see_only_the_gpus_that_slurm_grants(batch, slurm, slurm_flags, expected):
    """These GPUs don't exist, so a script takes the worker's place and gives up."""
    worker = batch.folder / "bin/worker"
    worker.parent.mkdir()
    worker.write_text(
        "#!/usr/bin/python3\nimport json, os, sys\n"
        "print('given', json.dumps([os.environ['CUDA_VISIBLE_DEVICES'], *sys.argv[1:]]))\n"
        "sys.exit(2)\n"
    )
    worker.chmod(0o755)
    path = f"{worker.parent}:{slurm.environment['PATH']}"
    batch.submit(*slurm_flags, PATH=path, CUDA_VISIBLE_DEVICES="5")
    assert batch.end() == ("FAILED", "2:0", 0)
    given = [json.loads(words) for words in re.findall(r"given (.*)", batch.log)]
    assert sorted(words[: len(expected[0])] for words in given) == expected


def test_a_start_that_gets_nowhere_does_not_requeue(batch, slurm):
    batch.brake.unlink()
    batch.train("--cpus 1 --threads 1 epochs=1")
    batch.submit(arguments=["--min-workers=2"])
    batch.wait_for_status(lambda status: status["workers"], "its one worker has joined")
    slurm.run("scancel", "--batch", "--signal=USR1", batch.id)
    assert batch.end() == ("FAILED", "3:0", 0)
    assert "not requeueing" in batch.log


def test_a_mistake_in_the_job_ends_it_with_code_2(batch):
    batch.submit(arguments=["optimiser.lr=1"])
    assert batch.end() == ("FAILED", "2:0", 0)
    assert 'did you mean "optimizer"' in batch.log
