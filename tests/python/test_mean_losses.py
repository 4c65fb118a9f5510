"""Losses as they were written for one device, with torch's own divisors."""

import json

import pytest
import torch
from safetensors.torch import load_file

from forked import Job
from marks import long
from plain_loop import assert_equals_plain_loop, assert_same_state
from tasks.tagging import MaskedInCollate

THREE = "--workers 3 --cpus 1"
SETTINGS = {"batch_size": 6, "epochs": 2}


@pytest.mark.parametrize(
    "task",
    [
        "AsWritten",
        "EveryLoss",
        "Assembled",
        "PerSample",
        long("LearnedWeight"),
        "Guarded",
        "SkippedHeads",
        long("Fallback"),
        long("Scripted"),
        long("Checkpointed"),
        "ExistingMean",
        long("Llama"),
    ],
)
def test_a_loss_is_exact_as_it_stands(tmp_path, task):
    job = Job(tmp_path, f"tagging.py:{task}", **SETTINGS)
    assert "warning" not in job.train_apart(THREE).log
    assert_equals_plain_loop(job)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"group_size": 2}, "--workers 2 --cpus 1"),
        long({}, "--workers 2 --cpus 1 --max-samples 1"),
        long({"verify": False}, THREE),
        # Long enough for the devices to assume the counts, which then change.
        long({"args": {"size": 180}, "batch_size": 30, "epochs": 3}, THREE),
    ],
)
def test_it_is_exact_in_groups_and_in_several_passes(tmp_path, settings, flags):
    job = Job(tmp_path, "tagging.py:Assembled", **(SETTINGS | settings))
    job.train_apart(flags)
    job.settings.pop("group_size", None)
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_loss_inside_a_compiled_model_is_exact_and_the_model_stays_compiled(tmp_path, backend):
    job = Job(tmp_path, "tagging.py:Compiled", args={"backend": backend}, **SETTINGS)
    job.train_apart("--workers 2 --cpus 1")
    job.settings["args"] = {}
    assert_equals_plain_loop(job)
    assert set((tmp_path / "graphs.txt").read_text().split()) == {"2"}


def test_it_is_exact_with_masks_that_collate_draws(tmp_path):
    optimizer = {"name": "sgd", "lr": 0.5}
    job = Job(tmp_path, "tagging.py:MaskedInCollate", batch_size=6, epochs=1, optimizer=optimizer)
    job.train_apart(THREE)
    lines = (tmp_path / "masks.jsonl").read_text().splitlines()
    masks = {i: mask for line in lines for i, mask in zip(*json.loads(line), strict=True)}

    task = MaskedInCollate()
    model, x = task.model(), torch.stack([each[1] for each in task.dataset("train")])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in torch.arange(18).split(6):
        drawn = torch.tensor([masks[i] for i in batch.tolist()])
        optimizer.zero_grad()
        (model(x[batch]) - x[batch, :, :3])[drawn].abs().mean().backward()
        optimizer.step()
    assert_same_state(load_file(job.out / "model.safetensors"), model.state_dict())
