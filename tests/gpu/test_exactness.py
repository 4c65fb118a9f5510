"""Losses as they were written, state and the check, on GPUs."""

import pytest

from marks import long
from plain_loop import assert_equals_plain_loop
from processes import Job

PAIR = "--gpus 0,1"
SETTINGS = {"batch_size": 6, "epochs": 2}
LAYERS = ["counter", "buffer_counter", "cache", "teacher", "pruned", "freezing", "instance_norm"]


@pytest.mark.parametrize(
    ("task", "args"),
    [
        ("tagging.py:Assembled", {}),
        long("tagging.py:EveryLoss", {}),
        long("tagging.py:Checkpointed", {}),
        ("state_layers.py:Stateful", {"layers": LAYERS}),
        long("state_layers.py:Stateful", {"layers": ["unfreezing", "folding", "extra_state"]}),
        long("state_layers.py:Stateful", {"layers": ["inference_mode", "regions", "cpu_cache"]}),
        long("awkward_data.py:Unreadable", {}),
        long("awkward_data.py:ObjectBatches", {}),
    ],
)
def test_a_task_equals_a_plain_loop(tmp_path, task, args):
    job = Job(tmp_path, task, args=args, **SETTINGS)
    job.train(PAIR)
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("RandomHiddenDivisor", 'loss "loss"'),
        ("LateHiddenDivisor", '"late"'),
        ("RunningCenter", "center"),
    ],
)
def test_a_task_that_cannot_be_split_is_refused(tmp_path, task, cause):
    assert cause in Job(tmp_path, f"faulty.py:{task}", **SETTINGS).train(PAIR, exit_code=2).log
