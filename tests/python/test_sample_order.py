"""Jobs whose task has sample_order, against plain PyTorch loops."""

import re

import pytest

from marks import long
from plain_loop import assert_equals_plain_loop
from processes import Job


def job_of(folder, task="Sampled", **settings):
    return Job(folder, f"drawn.py:{task}", **{"batch_size": 5, "epochs": 4} | settings)


@pytest.mark.parametrize(
    ("task", "layout", "settings"),
    [
        ("Sampled", "--workers 2 --cpus 1", {}),
        long("Sampled", "--cpus 2 --loaders 1", {"drop_last": True, "update": "devices"}),
        long("Sampled", "--workers 2", {"consistency": {"mode": "async", "max_staleness": 0}}),
        long("Mining", "--cpus 2", {}),
        long("Hard", "--cpus 2 --max-samples 2", {}),
    ],
)
def test_epochs_of_differing_length_equal_a_plain_loop(tmp_path, task, layout, settings):
    job = job_of(tmp_path, task, **settings)
    job.train(layout)
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_schedule_spans_the_steps_of_all_epochs(tmp_path):
    job = job_of(tmp_path, schedule="linear")
    job.train("--cpus 1")
    steps = job.records("train")
    assert [record["epoch"] for record in steps] == [1] * 5 + [2] * 2 + [3] * 2 + [4] * 7
    assert [record["lr"] for record in steps] == pytest.approx(
        [0.05 * (1 - i / 16) for i in range(16)]
    )


@pytest.mark.long
@pytest.mark.parametrize(("task", "step"), [("Mining", 7), ("Hard", 3), ("Hard", 5)])
def test_a_resume_within_or_after_an_epoch_goes_on_with_its_order(tmp_path, task, step):
    first = job_of(tmp_path / "first", task, checkpoint={"every_steps": 1, "keep": 20})
    first.train("--cpus 1")
    job = first.copy_as_of(step, tmp_path / "second")
    job.train("--cpus 2")
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "steps", "expected"),
    [
        ("own generator", 0, "gives two orders for one epoch"),
        ("batches", 0, "gives batches of indices"),
        ("set_epoch", 0, 'sample_order changes the dataset\'s "epoch"'),
        ("range", 5, "for epoch 2 gives the index 40 at position 2"),
        ("process", 5, "gives another order for epoch 2"),
    ],
)
def test_a_bad_order_is_named_and_the_steps_before_it_are_kept(tmp_path, fault, steps, expected):
    job = job_of(tmp_path, args={"fault": fault})
    assert re.search(expected, job.train("--cpus 2", exit_code=2).log)
    assert job.checkpoints() == ([steps] if steps else [])
