"""What a GPU needs to be done differently."""

import json

import pytest
from safetensors.torch import load_file

from plain_loop import assert_record, assert_same_state
from processes import Job


def test_bce_loss_under_precision_is_explained(tmp_path):
    job = Job(tmp_path, "regression.py:Probabilities", batch_size=4, epochs=1, precision="bf16")
    assert "Drop the sigmoid and use BCEWithLogitsLoss" in job.train("--gpus 0", exit_code=2).log


def test_making_the_next_batch_does_not_hold_up_the_report(tmp_path):
    # With the update on the device, a step is logged only after the next batch is made.
    job = Job(tmp_path, "regression.py:Patient", batch_size=4, epochs=1, update="shards")
    job.train("--gpus 0")
    assert len(job.records("train")) == 4


@pytest.mark.long
def test_a_gpu_that_skips_batch_norm_is_an_error_and_no_deadlock(tmp_path):
    job = Job(
        tmp_path, "norms.py:Bypassing", args={"size": 4}, batch_size=4, epochs=1, verify=False
    )
    assert "another at the end of the step" in job.train("--gpus 0,1", exit_code=2).log


@pytest.mark.long
def test_a_deterministic_job_with_attention_repeats_bit_for_bit(tmp_path):
    settings = {"batch_size": 8, "epochs": 2, "precision": "bf16", "deterministic": True}
    weights = []
    for name in ("first", "second"):
        job = Job(tmp_path / name, "layers.py:Layers", args={"dropout": 0.1}, **settings)
        assert "determinis" not in job.train("--gpus 0").log
        weights.append((job.out / "model.safetensors").read_bytes())
    assert weights[0] == weights[1]


@pytest.mark.long
def test_groups_draw_the_same_dropout_on_one_gpu_and_on_two(tmp_path):
    settings = {"batch_size": 10, "group_size": 3, "epochs": 3, "shuffle": True}
    jobs = [Job(tmp_path / name, "regression.py:Noisy", **settings) for name in ("one", "two")]
    jobs[0].train("--gpus 0 --loaders 1")
    jobs[1].train("--gpus 0,1")
    assert_same_state(*(load_file(job.out / "model.safetensors") for job in jobs))


@pytest.mark.long
def test_verify_and_eval_run_on_a_gpu(tmp_path):
    job = Job(tmp_path, "norms.py:Norms", args={"size": 12}, batch_size=6, epochs=1)
    assert "changes no loss" in job.gradsum("verify", job.file, "--gpus=0").output
    job.train("--gpus 0")
    weights = job.out / "model.safetensors"
    record = json.loads(job.gradsum("eval", job.file, "--weights", weights, "--gpus=0").output)
    assert_record(record, {"loss": job.records("eval")[-1]["loss"]})
