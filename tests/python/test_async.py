"""Async runs, against a replay of their records on one device."""

import pytest
import torch
from safetensors.torch import load_file

from forked import Job
from plain_tables import (
    assert_equals,
    assert_equals_one_device,
    batches_of,
    train_on_one_device,
)
from tasks.tables import DIM, waves

NOTICE = "gives up the one-device result"
BATCH_SIZE, BATCHES_PER_EPOCH = 6, 10
OPTIMIZER = {
    "name": "sparse_adam",
    "lr": 0.03,
    "eps": 1e-4,
    "groups": [
        {"match": "shared.*", "name": "adagrad", "lr": 0.1, "eps": 1e-4},
        {"match": "dense.*", "name": "sgd", "lr": 0.05, "momentum": 0.5},
    ],
}
# Two workers start on batches 1 and 3, and prefetch 2 and 4. Batch 1 then arrives just at the bound
# of 2, and batch 2's worker stalls until the other has redone it.
HOLDS = {1: "committed 4", 5: "started 2", 2: "committed 2"}


def async_job(folder, task="Ordered", **args):
    return Job(
        folder,
        f"tables.py:{task}",
        args={"batch_size": BATCH_SIZE, **args},
        batch_size=BATCH_SIZE,
        epochs=2,
        optimizer=OPTIMIZER,
        schedule="linear",
        clip_grad_norm=1.5,
        checkpoint={"every_steps": 2, "keep": 100},
        consistency={"mode": "async", "max_staleness": 2},
    )


def order_of(job):
    return [(record["batch"], record["staleness"]) for record in job.records("train")]


def assert_equals_replay(job):
    """Also checks the bound, and that each epoch has each of its batches once."""
    order = order_of(job)
    assert len(order) == len(batches_of(job.settings))
    for first in range(0, len(order), BATCHES_PER_EPOCH):
        epoch = sorted(batch for batch, _ in order[first : first + BATCHES_PER_EPOCH])
        assert epoch == list(range(first + 1, first + BATCHES_PER_EPOCH + 1))
    bound = job.settings["consistency"]["max_staleness"]
    assert all(0 <= staleness <= min(bound, step) for step, (_, staleness) in enumerate(order))
    assert_equals(job, train_on_one_device(job.settings, order=order))


@pytest.mark.long
def test_no_staleness_gives_the_synchronous_result_and_no_notice(tmp_path):
    optimizer = {"name": "adagrad", "lr": 0.1, "lr_decay": 0.05, "eps": 1e-4}
    job = Job(
        tmp_path,
        "tables.py:Remote",
        args={"poisoned": 26},
        batch_size=7,
        epochs=2,
        optimizer=optimizer,
        clip_grad_norm=1.5,
        consistency={"mode": "async", "max_staleness": 0},
    )
    log = job.train_apart("--workers 2 --cpus 2 --shards 2 --chunk-size 16").log
    assert_equals_one_device(job)
    assert order_of(job) == [(record["step"], 0) for record in job.records("train")]
    assert NOTICE not in log


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    job = async_job(tmp_path_factory.mktemp("stalled"), holds=HOLDS)
    return job, job.train_apart("--workers 2 --cpus 1 --shards 2 --chunk-size 16").log


def test_steps_and_evaluations_equal_a_replay_of_the_records(stalled):
    job, _ = stalled
    assert_equals_replay(job)
    assert {record["workers"] for record in job.records("train")} == {1}


def test_a_gradient_at_the_bound_is_applied_when_it_arrives(stalled):
    order = order_of(stalled[0])
    assert [batch for batch, _ in order[:2]] == [3, 4]
    assert order[2] == (1, 2)


def test_a_stragglers_batch_is_given_out_again_once_it_is_too_old(stalled):
    batches = [batch for batch, _ in order_of(stalled[0])]
    assert batches[3:7] == [5, 6, 8, 2]


def test_the_run_says_that_it_gives_up_the_promise(stalled):
    assert NOTICE in stalled[1]


@pytest.mark.long
def test_a_resume_with_another_bound_does_the_batch_that_was_overtaken(stalled, tmp_path):
    job = stalled[0].copy_as_of(2, tmp_path)
    assert "resuming from" in job.train("--cpus 2 consistency.max_staleness=0").log
    assert order_of(job)[:2] == order_of(stalled[0])[:2]
    assert {staleness for _, staleness in order_of(job)[2:]} == {0}
    assert_equals_replay(job)


def test_a_resume_in_another_mode_is_refused(stalled, tmp_path):
    job = stalled[0].copy_as_of(2, tmp_path)
    assert "consistency" in job.train("--cpus 1 consistency=sync", exit_code=2).log


def test_a_device_sees_the_same_rows_throughout_its_batch(tmp_path):
    job = async_job(tmp_path, "Rereads", holds={1: "committed 4", 5: "committed 1"})
    job.train_apart("--workers 2 --cpus 1 steps=5")
    assert (1, 2) in order_of(job)
    assert {record["metric/drift"] for record in job.records("train")} == {0}


def test_a_stale_groups_statistics_replace_the_newer_ones(tmp_path):
    job = async_job(tmp_path, "Overtaken", holds={1: "committed 4", 5: "committed 1"})
    overrides = f"steps=5 optimizer=sgd group_size={BATCH_SIZE} checkpoint.every_steps=3"
    job.train_apart(f"--workers 2 --cpus 1 {overrides}")
    assert order_of(job)[2] == (1, 2)
    # With a momentum of 1 they are just batch 1's.
    saved = load_file(job.out / "checkpoints/step-00000003/model.safetensors")
    variance = (waves(torch.arange(BATCH_SIZE), DIM) / 4).var(0)
    torch.testing.assert_close(saved["norm.running_var"], variance)


def test_a_killed_workers_batch_is_redone(tmp_path):
    job = async_job(tmp_path, fatal=33)
    job.train_and_lose_a_worker()
    assert_equals_replay(job)


@pytest.mark.parametrize(
    ("override", "word"),
    [
        ("wire=int8", "int8"),
        ("deterministic=true", "deterministic"),
        ("consistency.max_staleness=null", "max_staleness"),
        ("consistency.max_staleness=-1", "max_staleness"),
    ],
)
def test_a_setting_that_async_cannot_honour_is_refused(tmp_path, override, word):
    assert word in async_job(tmp_path).train(f"--cpus 1 {override}", exit_code=2).log
