import pytest

from forked import Job
from plain_loop import assert_equals_plain_loop
from tasks.tagging import Tagging

THREE = "--workers 3 --cpus 1"
SETTINGS = {"batch_size": 6, "epochs": 1}


@pytest.mark.parametrize(
    "task",
    ["Unreadable", "LeftOutByCollate", pytest.param("ReplacedByCollate", marks=pytest.mark.long)],
)
def test_an_unreadable_sample_counts_only_if_it_is_replaced(tmp_path, task):
    job = Job(tmp_path, f"awkward_data.py:{task}", **SETTINGS)
    job.train_apart(THREE)
    assert_equals_plain_loop(job)


def test_a_batch_that_is_an_object_is_copied_for_a_repeated_call(tmp_path):
    job = Job(tmp_path, "awkward_data.py:ObjectBatches", group_size=2, **SETTINGS)
    job.train("--cpus 1")
    del job.settings["group_size"]
    assert_equals_plain_loop(job)


def test_one_device_unpacks_the_data_while_the_others_wait(tmp_path):
    job = Job(tmp_path, "awkward_data.py:UnpackedOnFirstUse", **SETTINGS)
    job.train_apart(THREE)
    job.settings["task"] = "tagging.py:Tagging"
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_eval_mode_sees_only_evaluation_samples(tmp_path):
    Job(tmp_path, "awkward_data.py:WritesWhatItEvaluates", **SETTINGS).train_apart(THREE)
    seen = set(map(float, (tmp_path / "evaluated.txt").read_text().split()))
    assert seen == {x[0, 0].item() for x, _, _ in Tagging().dataset("eval")}
