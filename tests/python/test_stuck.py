"""No part that is stuck holds up the job."""

import contextlib
import fcntl
import os
import resource
import signal
import socket
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from forked import Job
from plain_loop import assert_steps_equal_plain_loop
from processes import BIN, wait_until
from soak import soak

ONE = ["--cpus", 1, "--threads", 1]
SETTINGS = {"batch_size": 8, "epochs": 3}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def start_worker(stack, job, address, *flags, **environment):
    with mock.patch.dict(os.environ, environment):
        return stack.enter_context(job.start("worker", "--server", address, *flags))


@pytest.mark.long
def test_a_worker_that_hangs_is_dropped_and_the_other_goes_on(tmp_path, stack):
    job = Job(tmp_path, "operations.py:Hangs", **SETTINGS, step_timeout_minutes=0.1, verify=False)
    server, address = stack.enter_context(job.serve("--min-workers", 2))
    stuck = start_worker(stack, job, address, *ONE, HANG_IN="train")
    start_worker(stack, job, address, *ONE).finish()
    server.finish()
    assert "step_timeout_minutes" in stuck.finish(1).log
    assert_steps_equal_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize(("place", "saved"), [("train", [2]), ("collate", [])])
def test_train_saves_its_steps_and_ends_when_its_only_worker_hangs(tmp_path, place, saved):
    job = Job(tmp_path, "operations.py:Hangs", **SETTINGS, step_timeout_minutes=0.1)
    with mock.patch.dict(os.environ, HANG_IN=place):
        assert "step_timeout_minutes" in job.train("--cpus 1", exit_code=1).log
    assert job.checkpoints() == saved


@pytest.mark.long
def test_an_evaluation_may_take_longer_than_the_timeout(tmp_path):
    job = Job(tmp_path, "operations.py:Hangs", batch_size=1, steps=1, step_timeout_minutes=0.1)
    with mock.patch.dict(os.environ, SECONDS_PER_EVALUATION_PASS="1.5"):
        job.train("--cpus 1 verify=false")
    assert len(job.records("eval")) == 1


def test_a_second_sigterm_ends_a_worker_at_once(tmp_path, stack):
    job = Job(tmp_path, "operations.py:Hangs", **SETTINGS)
    _, address = stack.enter_context(job.serve())
    worker = start_worker(stack, job, address, *ONE, HANG_IN="train")
    worker.wait_for((tmp_path / "hanging").exists, "it hangs")
    worker.popen.terminate()
    worker.wait_for(lambda: "leaving the job" in worker.log, "it has had the first")
    worker.popen.terminate()
    worker.finish(-signal.SIGTERM)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "stop", "cause"),
    [
        (["--cpus", 1, "--loaders", 1], signal.SIGSTOP, "was frozen"),
        (["--cpus", 1, "--loaders", 1], signal.SIGKILL, "loader"),
        (["--cpus", 2], signal.SIGKILL, "lost cpu 1"),
    ],
)
def test_a_child_that_is_frozen_or_has_forked_and_died_costs_only_its_worker(
    tmp_path, stack, flags, stop, cause
):
    job = Job(tmp_path, "operations.py:Gated", args={"forks": True}, **SETTINGS)
    (tmp_path / "gate").touch()
    server, address = stack.enter_context(job.serve())
    worker = start_worker(stack, job, address, *flags)
    worker.wait_for((tmp_path / "waiting").exists, "it trains")
    (child,) = {int(file.name[5:]) for file in tmp_path.glob("task-*")} - {worker.popen.pid}
    os.kill(child, stop)
    (tmp_path / "gate").unlink()
    server.wait_for(lambda: "going on without" in server.log, "the only worker is dropped")
    assert cause in server.log
    start_worker(stack, job, address, *ONE)
    wait_until((job.out / "model.safetensors").exists, "another worker has finished the job")
    server.finish()
    job.settings["args"] = {}
    assert_steps_equal_plain_loop(job)


@pytest.mark.long
def test_training_goes_on_and_stops_while_nothing_reads_the_servers_output(tmp_path, stack):
    job = Job(tmp_path, "operations.py:Line", batch_size=32, epochs=100_000)
    reader, writer = os.pipe()
    stack.callback(os.close, reader)
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writer, b"x" * 4096)
    command = [BIN / "server", job.file, "--out", job.out, "--listen", "127.0.0.1:0"]
    server = subprocess.Popen(command, stdout=writer, stderr=writer)
    stack.callback(server.kill)
    os.close(writer)
    wait_until((job.out / "address").exists, "it listens")
    address = (job.out / "address").read_text().strip()
    start_worker(stack, job, address, *ONE)
    log = job.out / "metrics.jsonl"
    wait_until(lambda: log.exists() and log.read_text().count("\n") > 100, "it trains")
    job.gradsum("status", "--server", address)
    server.terminate()
    assert server.wait(60) == 3
    assert job.checkpoints() == [len(job.records("train"))]


def test_a_flood_of_connections_leaves_room_for_checkpoints_and_then_for_workers(tmp_path, stack):
    job = Job(tmp_path, "operations.py:Line", **SETTINGS)
    command = [BIN / "server", job.file, "--out", job.out, "--listen", "127.0.0.1:0"]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(command, stderr=log, stdout=log, preexec_fn=limit)
    stack.callback(server.kill)
    wait_until((job.out / "address").exists, "it listens")
    address = (job.out / "address").read_text().strip()
    with contextlib.ExitStack() as flood:
        for _ in range(200):
            flood.enter_context(socket.create_connection(address.split(":"), 60))
        wait_until(lambda: "turning" in (tmp_path / "log").read_text(), "it turns them away")
        assert len(list(Path(f"/proc/{server.pid}/fd").iterdir())) < 100
    start_worker(stack, job, address, *ONE).finish()
    assert server.wait(60) == 0


@pytest.mark.long
def test_a_short_soak_ends_with_the_one_device_result(tmp_path):
    assert any("SIGKILL" in line for line in soak(tmp_path, seconds=25, seed=1))
