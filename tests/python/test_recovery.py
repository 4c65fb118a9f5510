"""A Python task's result survives signals, lost servers and a full device."""

import os
import signal

import pytest
from safetensors.torch import load_file

import forked
from plain_loop import assert_equals_plain_loop
from processes import Job, living_processes


def wait_for_steps(job, process, steps):
    metrics = job.out / "metrics.jsonl"
    process.wait_for(
        lambda: metrics.exists() and metrics.read_text().count("\n") >= steps,
        "steps have committed",
    )


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.long)]
)
def test_a_stop_signal_saves_the_last_step_and_leaves_no_process(tmp_path, stop):
    job = Job(tmp_path, "regression.py:Slow", batch_size=4, steps=100_000)
    flags = ["--out", job.out, "--cpus", 2, "--loaders", 1]
    with job.start("gradsum", "train", job.file, *flags) as train:
        wait_for_steps(job, train, 1)
        processes = living_processes(train.popen.pid)
        assert len(processes) >= 4
        if stop == signal.SIGINT:
            os.killpg(train.popen.pid, stop)  # as a terminal does
        else:
            for pid in processes:  # as a scheduler does
                os.kill(pid, stop)
        assert "Traceback" not in train.finish(3).log
    checkpoint = job.out / f"checkpoints/step-{len(job.records('train')):08}/model.safetensors"
    assert "0.weight" in load_file(checkpoint)


@pytest.mark.long
def test_a_worker_rejoins_a_restarted_server_and_dropout_draws_the_same(tmp_path):
    settings = {
        "batch_size": 8,
        "group_size": 4,
        "steps": 400,
        "shuffle": True,
        "precision": "fp16",
    }
    settings |= {"deterministic": True, "checkpoint": {"every_steps": 5}}
    straight = forked.Job(tmp_path / "straight", "regression.py:Noisy", **settings)
    straight.train("--cpus 1 --threads 1")

    job = Job(tmp_path / "restarted", "regression.py:Noisy", **settings)
    with (
        job.serve() as (server, address),
        job.start("worker", "--server", address, "--cpus", 1, "--threads", 1) as worker,
    ):
        wait_for_steps(job, server, 12)
        server.popen.kill()
        server.finish(-signal.SIGKILL)
        with job.start("server", job.file, "--out", job.out, "--listen", address) as second:
            assert "resuming from" in second.finish().log
        assert "rejoining" in worker.finish().log

    def course(run):
        return [(r["step"], r["loss"], r["loss_scale"]) for r in run.records("train")]

    assert course(job) == course(straight)
    weights = [(run.out / "model.safetensors").read_bytes() for run in (job, straight)]
    assert weights[0] == weights[1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("checkpoint", "loads"),
    [({"every_steps": 5}, 1), (False, 2)],
)
def test_a_worker_keeps_its_task_loaded_only_if_the_restarted_server_has_a_checkpoint(
    tmp_path, checkpoint, loads
):
    job = Job(tmp_path, "regression.py:Normed", batch_size=8, epochs=30, checkpoint=checkpoint)
    with (
        job.serve() as (server, address),
        job.start("worker", "--server", address, "--cpus", 2) as worker,
    ):
        wait_for_steps(job, server, 12)
        server.popen.kill()
        server.finish(-signal.SIGKILL)
        job.start("server", job.file, "--out", job.out, "--listen", address).finish()
        assert worker.finish().log.count("working for the job") == loads
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_killed_loader_costs_only_its_worker(tmp_path):
    job = forked.Job(tmp_path, "regression.py:Slow", batch_size=4, steps=100_000)
    with job.serve() as (server, address):
        worker = ["worker", "--server", address, "--cpus", 1]
        with job.start(*worker) as healthy, job.start(*worker, "--loaders", 1) as maimed:
            wait_for_steps(job, server, 1)
            server.wait_for(lambda: job.records("train")[-1]["workers"] == 2, "both have shares")
            (loader,) = set(living_processes(maimed.popen.pid)) - {maimed.popen.pid}
            os.kill(loader, signal.SIGKILL)
            assert "loader process" in maimed.finish(1).log
            wait_for_steps(job, server, len(job.records("train")) + 2)
            healthy.popen.terminate()
            healthy.finish(0)


def test_out_of_memory_is_redone_in_smaller_passes(tmp_path):
    job = forked.Job(tmp_path, "regression.py:Hungry", args={"room": 3}, batch_size=8, epochs=2)
    assert "ran out of memory on 4 samples" in job.train("--cpus 1").log
    assert_equals_plain_loop(job)
