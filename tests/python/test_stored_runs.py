"""Every later release must pass these with the stored files as they are."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forked import Job
from plain_loop import assert_equals_plain_loop
from processes import TASKS

STORED = Path(__file__).with_name("stored_runs")
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}


@pytest.mark.parametrize(
    ("name", "args", "optimizer"),
    [
        # It names tensors and its group as torch.compile's wrapper does: "_orig_mod.head.*".
        ("version_1_compiled", {"compiled": True}, SGD | {"groups": [{"match": "head.*"}]}),
        # It has a Python counter, and a layer that was unfrozen.
        ("version_2", {"unfreezes": True}, SGD),
    ],
)
def test_a_stored_run_goes_on_as_a_plain_loop_does(tmp_path, name, args, optimizer):
    shutil.copy(TASKS / "stored.py", tmp_path)
    shutil.copytree(STORED / name, tmp_path / "run")
    job = Job(tmp_path, "stored.py:Stored", args=args, batch_size=4, epochs=2, optimizer=optimizer)
    assert "resuming from" in job.train("--cpus 1 task=stored.py:Stored").log
    job.settings |= {"args": args | {"compiled": False}, "optimizer": SGD}
    assert_equals_plain_loop(job)


def test_a_stored_run_with_a_frozen_file_and_an_identity_goes_on_as_a_plain_loop_does(tmp_path):
    for file in ("stored.py", "stored_frozen.py"):
        shutil.copy(TASKS / file, tmp_path)
    shutil.copytree(STORED / "version_3", tmp_path / "run")
    job = Job(tmp_path, "stored_frozen.py:Frozen", batch_size=4, epochs=2, optimizer=SGD)
    assert "resuming from" in job.train("--cpus 1 task=stored_frozen.py:Frozen").log
    assert_equals_plain_loop(job)


def test_a_stored_run_with_its_own_optimizer_and_state_goes_on_as_a_plain_loop_does(tmp_path):
    shutil.copy(TASKS / "stored_recipe.py", tmp_path)
    shutil.copytree(STORED / "version_4", tmp_path / "run")
    job = Job(tmp_path, "stored_recipe.py:Recipe", batch_size=4, epochs=2, optimizer=None)
    assert "resuming from" in job.train("--cpus 1 task=stored_recipe.py:Recipe").log

    task = runpy.run_path(TASKS / "stored_recipe.py")["Recipe"]()
    model = task.model()
    optimizer = task.configure_optimizers(model)
    for batch in 2 * torch.stack(task.dataset("train")).split(4):
        optimizer.zero_grad()
        task.step(model, batch).mean().backward()
        optimizer.step()
        with torch.no_grad():
            task.after_update(model)
    torch.testing.assert_close(load_file(job.out / "model.safetensors"), model.state_dict())
