"""With the optimizer on the devices, the run's state survives on whichever process is left."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import forked
import live_job
import plain_tables
from plain_loop import assert_equals_plain_loop
from tasks.live import Lopsided

TWO_WORKERS = "--workers 2 --cpus 1"


class LiveJob(live_job.LiveJob, forked.Job):
    """Its workers can't start their program again, so they must keep their devices."""


def kill(process):
    process.popen.kill()
    process.finish(-signal.SIGKILL)


def test_killed_servers_go_on_from_the_workers_without_a_checkpoint(tmp_path):
    flags = ["--shards", 2, "--min-workers", 2, "--chunk-size", 8]
    with LiveJob(tmp_path) as job:
        job.start_server(*flags)
        shard, workers = job.start_shard(), [job.start_worker(), job.start_worker(forked.NETWORK)]
        job.wait_for_updates(*workers)

        kill(job.server)
        where = ["--out", job.out, "--listen", job.address]
        job.server = job.launch("server", job.file, *where, *flags)
        job.wait_for_updates(*workers)

        kill(shard)
        shard = job.start_shard()
        job.server.wait_for(lambda: job.server.log.count("going on from step") == 2, "it goes on")
        job.wait_for_updates(*workers)
        job.finish(shard, *workers)
    job.assert_no_step_was_redone()
    assert job.checkpoints() == []


@pytest.mark.long
def test_workers_join_freeze_die_and_hand_over(tmp_path):
    # Of three workers, at least one has no sample in each step.
    with LiveJob(tmp_path, batch_size=2, checkpoint={"every_minutes": 0}) as job:
        server = job.start_server("--peer-timeout", 3)
        first = job.start_worker()
        job.wait_for_updates(first)
        frozen, last = job.start_worker(forked.NETWORK), job.start_worker()
        job.wait_for_updates(frozen, last)
        assert "copied the state after step" in server.log

        os.kill(frozen.popen.pid, signal.SIGSTOP)
        job.wait_for_updates(first, last)
        copies = server.log.count("copied the state")
        os.kill(frozen.popen.pid, signal.SIGCONT)
        server.wait_for(lambda: server.log.count("copied the state") > copies, "it is healed")
        job.wait_for_updates(frozen)

        for worker in (first, frozen):
            kill(worker)
            job.wait_for_updates(last)
        assert job.checkpoints() == []

        last.popen.terminate()
        last.finish()
        handed_over = job.updates(last)[-1][0]
        server.wait_for(lambda: job.checkpoints() == [handed_over], "its state is saved")
        heir = job.start_worker()
        job.wait_for_updates(heir)
        job.finish(heir)
    assert job.updates(heir)[0][0] == handed_over + 1
    job.assert_no_step_was_redone()


@pytest.mark.long
def test_unlike_devices_are_realigned_at_a_checkpoint(tmp_path):
    with LiveJob(tmp_path, "Rounding", checkpoint={"every_steps": 10}) as job:
        server = job.start_server("--min-workers", 2)
        workers = [
            job.launch("worker", "--server", job.address, "--cpus", 1, "--threads", threads)
            for threads in (1, 2)
        ]

        def steps_in_line():
            one, other = (set(job.updates(worker)) for worker in workers)
            return sorted(step for step, _ in one & other)

        server.wait_for(lambda: len(steps_in_line()) > 1, "they are in line again")
        job.finish(*workers)
    assert steps_in_line()[0] == 1
    assert steps_in_line()[1] > 10


def test_a_failed_update_is_never_saved_and_a_failed_step_keeps_those_before_it(tmp_path):
    job = LiveJob(tmp_path, "Failing", epochs=3, checkpoint={"every_steps": 4})
    for fault, checkpoints in (("after_update 6", [4]), ("step 7", [4, 7])):
        (tmp_path / "fault").write_text(fault)
        assert "the planted fault" in job.train("--cpus 1", exit_code=1).log
        assert job.checkpoints() == checkpoints
    (tmp_path / "fault").write_text("")
    job.train("--cpus 1")
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_an_update_that_fails_on_every_worker_is_never_saved(tmp_path):
    job = LiveJob(tmp_path, "Failing", epochs=3, checkpoint={"every_steps": 4})
    (tmp_path / "fault").write_text("after_update 6")
    assert "the planted fault" in job.train_apart(TWO_WORKERS, exit_code=1).log
    assert job.checkpoints() == [4]
    (tmp_path / "fault").write_text("")
    job.train("--cpus 1")
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_hook_that_differs_between_devices_stops_the_job(tmp_path):
    job = LiveJob(tmp_path, "Impure", epochs=3, checkpoint={"every_steps": 1})
    assert '"2.bias" differs between' in job.train_apart(TWO_WORKERS, exit_code=2).log
    assert job.checkpoints() == []


@pytest.mark.long
def test_a_run_resumes_with_the_other_update(tmp_path):
    settings = {
        "batch_size": 5,
        "epochs": 3,
        "optimizer": {"name": "adamw", "lr": 0.01, "amsgrad": True},
        "checkpoint": {"every_steps": 3, "keep": 9},
    }
    job = forked.Job(tmp_path / "0", "regression.py:Regression", **settings)
    job.train("--cpus 1 update=shards")
    for step, update in ((3, "devices"), (9, "shards")):
        job = job.copy_as_of(step, tmp_path / str(step))
        log = job.train_apart(f"{TWO_WORKERS} --shards 2 --chunk-size 8 update={update}").log
        assert "resuming from" in log
        assert f"the optimizer runs on the {update}" in log
        assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize("wire", ["bf16", "int8"])
def test_what_a_lossy_wire_rounds_off_the_sum_arrives_later(tmp_path, wire):
    # Each worker's own gradient survives the wire. Only their sum does not.
    steps, optimizer = 128, {"name": "sgd", "lr": 1}
    settings = {"batch_size": 2, "epochs": steps, "deterministic": True, "update": "devices"}
    job = forked.Job(tmp_path, "live.py:Lopsided", wire=wire, optimizer=optimizer, **settings)
    job.train_apart(f"{TWO_WORKERS} {forked.NETWORK}")
    expected = -steps * sum(Lopsided().dataset("train"))
    weight = load_file(job.out / "model.safetensors")["weight"]
    torch.testing.assert_close(weight, expected, rtol=0, atol=steps * Lopsided.TINY / 8)


@pytest.mark.long
def test_clipping_spans_tables_on_the_shards_and_the_tasks_own_optimizer(tmp_path):
    for_tables = {"name": "sgd", "lr": 0.2}
    settings = {"batch_size": 6, "epochs": 2, "clip_grad_norm": 1.5, "args": {"poisoned": 26}}
    job = forked.Job(
        tmp_path, "live.py:OwnHead", optimizer=None, table_optimizer=for_tables, **settings
    )
    job.train_apart(f"{TWO_WORKERS} --shards 2")
    assert any((record["grad_norm"] or 0) > 1.5 for record in job.records("train"))
    head = {"match": "head.*", "name": "adamw", "lr": 0.02}
    job.settings["optimizer"] = for_tables | {"groups": [head]}
    plain_tables.assert_equals_one_device(job)
