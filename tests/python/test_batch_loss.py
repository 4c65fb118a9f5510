"""Whole-batch losses on several devices, against plain PyTorch loops."""

import json
import re

import pytest
from safetensors.torch import load_file

from marks import long
from plain_loop import assert_equals_plain_loop, assert_record, assert_same_state
from processes import Job
from tasks.whole_batch import BATCH_SIZE

THREE, WORKERS = "--cpus 3", "--workers 2 --cpus 2 --shards 2 --chunk-size 4 --bucket-size 8"
PASSES = "--cpus 2 --max-samples 2"


def job_of(folder, task, **settings):
    defaults = {"batch_size": BATCH_SIZE, "epochs": 3}
    return Job(folder, f"whole_batch.py:{task}", **defaults | settings)


def train_and_compare(folder, task, layout, settings):
    job = job_of(folder, task, **settings)
    log = job.train(layout).log
    # No step here has a layer that groups would change.
    job.settings.pop("group_size", None)
    assert_equals_plain_loop(job)
    return log


@pytest.mark.parametrize(
    ("task", "layout", "settings"),
    [
        ("Contrastive", WORKERS, {"args": {"normed": True}}),
        long("Contrastive", "--cpus 1", {}),
        long("Contrastive", PASSES, {"update": "devices", "clip_grad_norm": 0.5}),
        long("Gappy", THREE, {}),
        long("Queued", THREE, {"update": "devices"}),
        ("Queued", PASSES, {}),
        long(
            "Queued",
            "--cpus 2",
            {"group_size": 3, "evaluation": {"batch_size": BATCH_SIZE, "every_epochs": 1}},
        ),
        long("Ragged", f"{WORKERS} --max-samples 2", {}),
        long("Hardest", THREE, {}),
    ],
)
def test_equals_a_plain_loop(tmp_path, task, layout, settings):
    log = train_and_compare(tmp_path, task, layout, settings)
    assert ("BatchNorm uses the whole batch" in log) == ("args" in settings)


@pytest.mark.long
def test_a_worker_that_dies_in_the_loss_costs_no_step(tmp_path):
    job = job_of(tmp_path, "Contrastive", args={"dies_at": 5})
    job.train_and_lose_a_worker()
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_queue_and_its_pointer_resume_on_another_layout(tmp_path):
    job_of(tmp_path, "Queued", epochs=1).train("--cpus 1")
    job = job_of(tmp_path, "Queued")
    job.train("--cpus 2")
    assert_equals_plain_loop(job)
    weights = job.out / "model.safetensors"
    record = json.loads(job.gradsum("eval", job.file, "--weights", weights).output)
    assert_record(record, {"loss": job.records("eval")[-1]["loss"]})


@pytest.mark.long
def test_the_loss_draws_the_same_on_any_layout(tmp_path):
    jobs = [job_of(tmp_path / name, "MixedUp") for name in ("one", "three")]
    jobs[0].train("--cpus 1")
    jobs[1].train(f"{THREE} --max-samples 2")
    assert_same_state(*(load_file(job.out / "model.safetensors") for job in jobs))


@pytest.mark.long
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_close_to_one_device(tmp_path, precision):
    jobs = [job_of(tmp_path / name, "Contrastive", precision=precision) for name in "ab"]
    jobs[0].train(PASSES)
    job_of(tmp_path / "b", "Contrastive").train("--cpus 1")
    for key in ("loss", "grad_norm"):
        halves, floats = ([record[key] for record in job.records("train")[:4]] for job in jobs)
        assert halves == pytest.approx(floats, rel=0.05)
        assert halves != floats


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "verify", "expected"),
    [
        ("rows", True, r'"out" has \d+ rows for \d samples'),
        ("scalar", True, '"out" is a scalar'),
        ("shapes", False, r'"out" is a Float tensor with rows of shape \[4\] in one call'),
        ("object", True, r'gather\["out"\] holds a value of type object'),
        ("large", False, "more than the limit of 192 MiB"),
        ("nothing", True, "its step must return gradsum.Output\\(gather"),
        ("name", False, 'both return a term "batch_loss"'),
        ("coupled", True, "what step gathers for a sample depends on the other samples"),
        ("stashed", True, "batch_loss reads something that step has left"),
        ("stashed", False, "batch_loss reads something that step has left"),
    ],
)
def test_a_fault_is_named_before_any_step(tmp_path, fault, verify, expected):
    job = job_of(tmp_path, "Faulty", args={"fault": fault}, verify=verify)
    assert re.search(expected, job.train(THREE, exit_code=2).log)
    assert not (job.out / "metrics.jsonl").exists() or not job.records("train")


@pytest.mark.long
def test_the_check_sees_behind_a_loss_that_needs_a_full_batch(tmp_path):
    job = job_of(tmp_path, "CoupledAndPicky")
    assert "what step gathers for a sample depends" in job.train(THREE, exit_code=2).log


@pytest.mark.long
@pytest.mark.parametrize("task", ["Contrastive", "Queued", "Ragged", "Hardest"])
def test_verify_passes_it(tmp_path, task):
    job = job_of(tmp_path, task, batch_size=BATCH_SIZE)
    output = job.gradsum("verify", job.file).output
    assert "changes no loss" in output
    assert "matching" in output or "batch_loss" in output
