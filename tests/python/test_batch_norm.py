"""BatchNorm over the whole batch, and over groups."""

import re

import pytest
from safetensors.torch import load_file

from forked import Job
from plain_loop import (
    assert_equals_plain_loop,
    assert_record,
    assert_same_state,
    assert_steps_equal_plain_loop,
)


@pytest.mark.long
def test_statistics_are_the_whole_batchs_with_one_sample_per_device(tmp_path):
    # The second device's sample has no loss, and the last batch leaves a device without any.
    job = Job(tmp_path, "norms.py:Norms", args={"size": 11}, batch_size=4, epochs=2)
    job.train_apart("--workers 2 --cpus 2")
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_checkpointed_layers_share_statistics_over_uneven_shares(tmp_path):
    args = {"size": 12, "recomputes": True}
    job = Job(tmp_path, "norms.py:CountedNorms", args=args, batch_size=7, epochs=2)
    job.train("--cpus 2")
    assert_equals_plain_loop(job)


def test_a_share_of_one_sample_takes_a_gradient_with_its_channels_last(tmp_path):
    job = Job(tmp_path, "norms.py:AsTokens", args={"size": 6}, batch_size=3, epochs=1)
    job.train_apart("--workers 2 --cpus 1")
    assert_steps_equal_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["--cpus 2", "--workers 2 --cpus 1"])
def test_devices_that_call_different_layers_are_told_about_group_size(tmp_path, layout):
    job = Job(tmp_path, "norms.py:Branching", args={"size": 4}, batch_size=4, epochs=1)
    log = job.train(f"{layout} verify=false", exit_code=2).log
    assert re.search('"(left|right)" and another at "(left|right)".*group_size', log), log


@pytest.mark.long
@pytest.mark.parametrize("layout", ["--cpus 2", "--workers 2 --cpus 1 update=devices"])
def test_a_device_that_skips_a_layer_is_an_error_and_no_deadlock(tmp_path, layout):
    job = Job(
        tmp_path, "norms.py:Bypassing", args={"size": 4}, batch_size=4, epochs=1, verify=False
    )
    assert "another at the end of the step" in job.train(layout, exit_code=2).log


@pytest.mark.long
def test_a_layer_with_thousands_of_channels(tmp_path):
    optimizer = {"name": "sgd", "lr": 1e-4}
    job = Job(
        tmp_path, "norms.py:Wide", args={"size": 16}, batch_size=8, epochs=1, optimizer=optimizer
    )
    job.train_apart("--workers 2 --cpus 2 --shards 2")
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_unused_compiled_and_untracked_calls_match(tmp_path):
    optimizer = {"name": "sgd", "lr": 0.05, "weight_decay": 0.1}
    settings = {"args": {"size": 14}, "batch_size": 7, "epochs": 1, "optimizer": optimizer}
    job = Job(tmp_path, "norms.py:Adversarial", **settings)
    log = job.train("--cpus 2").log
    assert_equals_plain_loop(job)
    assert re.search("torch.compile.*group_size", log), log


@pytest.mark.long
def test_a_reentrant_checkpoint_that_a_share_cannot_enter_is_named(tmp_path):
    job = Job(
        tmp_path, "norms.py:ReentrantHead", args={"size": 2}, batch_size=2, epochs=1, verify=False
    )
    log = job.train("--cpus 2", exit_code=2).log
    assert re.search('"volume.1".*use_reentrant=False', log), log


@pytest.mark.parametrize(("task", "flags"), [("Norms", "--cpus 2"), ("CountedNorms", "--cpus 1")])
def test_each_group_has_its_own_statistics(tmp_path, task, flags):
    # Groups of 4, 4 and 3, and then of 3 and 3.
    settings = {"args": {"size": 17}, "batch_size": 11, "group_size": 4, "epochs": 2}
    job = Job(tmp_path, f"norms.py:{task}", **settings)
    job.train(flags)
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_groups_make_a_random_job_the_same_on_any_number_of_workers(tmp_path):
    settings = {"batch_size": 10, "group_size": 3, "epochs": 3, "shuffle": True, "seed": 5}
    jobs = []
    for flags in ("--workers 1 --loaders 2", "--workers 2 --loaders 0", "--workers 3 --loaders 0"):
        jobs.append(Job(tmp_path / str(len(jobs)), "regression.py:Noisy", **settings))
        jobs[-1].train_apart(f"--cpus 1 {flags}")
    first, *others = jobs
    for job in others:
        for record, expected in zip(job.records("train"), first.records("train"), strict=True):
            assert_record(record, {key: expected[key] for key in ("loss", "grad_norm")})
        assert_same_state(*(load_file(each.out / "model.safetensors") for each in (job, first)))
