"""A model that has diverged never exits 0, and never takes the place of a good one."""

import re

import pytest
from safetensors.torch import load_file

from forked import Job
from plain_loop import assert_steps_equal_plain_loop

ONE = "--cpus 1 --threads 1"
SGD = {"name": "sgd", "lr": 0.01}


def line_job(folder, steps, checkpoint=True, **args):
    settings = {"batch_size": 8, "steps": steps, "optimizer": SGD, "checkpoint": checkpoint}
    return Job(folder, "operations.py:Line", args=args, **settings)


def is_sound(folder):
    return all(w.abs().max() < 100 for w in load_file(folder / "model.safetensors").values())


@pytest.mark.parametrize(("blows_up_at", "left"), [(23, [20]), (30, [20, 30])])
def test_retries_of_a_diverged_job_keep_its_last_good_checkpoint(tmp_path, blows_up_at, left):
    job = line_job(tmp_path, 100, {"every_steps": 10, "keep": 1}, blows_up_at=blows_up_at)
    for _ in range(3):
        assert "6 of the last 100 steps" in job.train(ONE, exit_code=1).log
        # Step 10's stays as well if the job ended before it could be pruned.
        assert job.checkpoints() in (left, [10, *left])
    assert is_sound(job.out / "checkpoints/step-00000020")
    assert not (job.out / "model.safetensors").exists()


@pytest.mark.parametrize("checkpoint", [True, False])
@pytest.mark.parametrize(
    ("blows_up_at", "factor", "error"),
    [(19, 1e30, "ends on 1 skipped step"), (20, 1e60, 'weights of ".*" are not finite')],
)
def test_a_blow_up_just_before_the_end_is_an_error(
    tmp_path, checkpoint, blows_up_at, factor, error
):
    job = line_job(tmp_path, 10, checkpoint, blows_up_at=blows_up_at, factor=factor)
    if checkpoint:
        job.train(ONE)
    assert re.search(error, job.train(f"{ONE} steps=20", exit_code=1).log)
    assert job.checkpoints() == ([10] if checkpoint else [])
    assert is_sound(job.out) if checkpoint else not (job.out / "model.safetensors").exists()


@pytest.mark.long
def test_a_bad_sample_in_the_last_batch_is_no_divergence(tmp_path):
    job = Job(tmp_path, "operations.py:Line", args={"bad_samples": [31]}, batch_size=8, epochs=2)
    job.train("--cpus 2")
    assert job.records("train")[-1]["skipped"]
    assert_steps_equal_plain_loop(job)


def test_too_many_bad_batches_stop_the_job_which_goes_on_with_a_higher_limit(tmp_path):
    job = Job(tmp_path, "operations.py:Line", args={"bad_samples": [9]}, batch_size=8, epochs=10)
    for _ in range(2):
        assert "max_skipped is 5" in job.train(ONE, exit_code=1).log
        assert job.checkpoints() == [22]
    job.train(f"{ONE} max_skipped=10")
    assert_steps_equal_plain_loop(job)


def test_bad_batches_in_a_row_lose_no_step_and_mended_data_goes_on(tmp_path):
    args = {"bad_samples": list(range(20, 30))}
    job = Job(tmp_path, "operations.py:Line", args=args, batch_size=1, epochs=1, optimizer=SGD)
    assert "The weights are sound" in job.train(ONE, exit_code=1).log
    assert job.checkpoints() == [26]
    job.train(f"{ONE} args.bad_samples=[] --allow-change args,data")
    assert sum("skipped" in record for record in job.records("train")) == 6


def test_running_statistics_that_overflow_are_an_error(tmp_path):
    job = Job(tmp_path, "operations.py:HugeInput", batch_size=8, epochs=1)
    assert 'running_var" are not finite' in job.train(ONE, exit_code=1).log
    assert not (job.out / "model.safetensors").exists()
