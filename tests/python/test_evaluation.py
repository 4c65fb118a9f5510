"""When evaluation runs, how it is batched and cut into pieces, and early stopping."""

import json
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from forked import Job
from plain_loop import assert_record, assert_same_state
from tasks.evaluated import points

TWO = "--workers 2 --cpus 1"
SETTINGS = {"batch_size": 4, "optimizer": {"name": "sgd", "lr": 0.05}}


def plain_model(steps):
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    x, y, _ = points(12, 0).tensors
    for step in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(x.split(4)[step % 3]), y.split(4)[step % 3]).backward()
        optimizer.step()
    return model.requires_grad_(False)


def plain_record(steps, size=11, sign=1):
    x, y, _ = points(size, 1).tensors
    loss = F.mse_loss(plain_model(steps)(x), sign * y).item()
    return {"step": steps, "samples": size, "loss": loss, "metric/in_order": 1}


def assert_evaluations(job, steps, **options):
    for record, step in zip(job.records("eval"), steps, strict=True):
        assert_record(record, plain_record(step, **options))


def test_it_runs_at_the_start_every_few_steps_and_at_the_end_and_once_across_a_resume(tmp_path):
    evaluation = {"every_steps": 2, "at_start": True}
    job = Job(tmp_path, "evaluated.py:Evaluated", **SETTINGS, steps=5, evaluation=evaluation)
    job.train_apart(TWO)
    assert_evaluations(job, [0, 2, 4, 5])
    job.train("--cpus 1 steps=8 evaluation.every_steps=7")
    assert_evaluations(job, [0, 2, 4, 5, 7, 8])


@pytest.mark.parametrize(
    "consistency", [{"mode": "async", "max_staleness": 4}, {"mode": "local", "steps": 50}]
)
def test_async_and_local_mode_stop_for_it(tmp_path, consistency):
    settings = {"steps": 6, "evaluation": {"every_steps": 2}, "consistency": consistency}
    job = Job(tmp_path, "evaluated.py:Evaluated", **SETTINGS, **settings)
    job.train_apart(TWO)
    assert [record["step"] for record in job.records("eval")] == [2, 4, 6]


def test_with_a_batch_size_the_batches_values_are_averaged_by_samples(tmp_path):
    job = Job(tmp_path, "evaluated.py:PerBatch", **SETTINGS, steps=2, evaluation={"batch_size": 3})
    job.train_apart(TWO)
    model, expected = plain_model(2), Counter()
    for x, y, index in torch.utils.data.DataLoader(points(11, 1), batch_size=3):
        expected["metric/psnr"] += -10 * F.mse_loss(model(x), y).log10().item() * len(x) / 11
        expected["metric/ratio"] += (index.sum() / (index.max() + 1)).item() * len(x) / 11
        expected["metric/batches"] += 1
    assert_record(job.records("eval")[0], plain_record(2) | expected)
    alone = job.gradsum("eval", job.file, "--weights", job.out / "model.safetensors")
    assert_record(json.loads(alone.output), dict(expected))


def test_a_lost_worker_costs_only_its_open_piece(tmp_path):
    # Each worker has 4 pieces of 64 samples, and the last of all is fatal.
    args = {"size": 512, "fatal": 500}
    job = Job(tmp_path, "evaluated.py:LosesAWorker", **SETTINGS, steps=1, args=args, verify=False)
    job.train_and_lose_a_worker()
    assert_evaluations(job, [1], size=512)
    seen = Counter(map(int, (tmp_path / "seen.txt").read_text().split()))
    # Each worker also tries the task on the first and last few samples.
    assert {seen[index] for index in range(8, 448)} == {1}


def test_early_stop_ends_the_job_with_the_last_weights(tmp_path):
    settings = {
        "args": {"flipped": True},
        "evaluation": {"every_steps": 3, "at_start": True},
        "early_stop": {"min": "loss", "patience": 2},
    }
    job = Job(tmp_path, "evaluated.py:Evaluated", **SETTINGS, steps=30, **settings)
    assert "early_stop ends the job after step 6" in job.train("--cpus 1").log
    assert_evaluations(job, [0, 3, 6], sign=-1)
    assert_same_state(load_file(job.out / "model.safetensors"), plain_model(6).state_dict())


def test_a_key_that_early_stop_cannot_find_is_an_error_before_the_first_step(tmp_path):
    job = Job(tmp_path, "evaluated.py:Evaluated", **SETTINGS, steps=9, early_stop={"max": "order"})
    assert 'early_stop watches "order"' in job.train("--cpus 1", exit_code=2).log
    assert not job.records("train")
