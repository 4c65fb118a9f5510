"""Whole runs against a plain PyTorch loop, and what can be done with their weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import processes
from forked import Job
from plain_loop import assert_equals_plain_loop, assert_record, assert_same_state, make_task
from processes import TASKS

ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-6}
# Each epoch's last batch has one sample.
SCENES = {"batch_size": 5, "epochs": 2, "seed": 3, "optimizer": ADAMW, "clip_grad_norm": 2.0}


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("split"), "scenes.py:Scenes", **SCENES)
    job.train_apart("--workers 2 --cpus 2 --shards 2")
    return job


def test_every_kind_of_term_and_parameter_matches_on_two_workers_and_shards(split_run):
    assert_equals_plain_loop(split_run)


@pytest.mark.long
def test_they_match_too_when_train_starts_the_workers_and_shards(tmp_path):
    job = processes.Job(tmp_path, "scenes.py:Scenes", **SCENES)
    job.train("--workers 2 --cpus 2 --shards 2")
    assert_equals_plain_loop(job)


def test_eval_repeats_the_runs_last_evaluation(split_run):
    weights = split_run.out / "model.safetensors"
    record = json.loads(split_run.gradsum("eval", split_run.file, "--weights", weights).output)
    last = split_run.records("eval")[-1]
    assert record["split"] == "eval"
    assert_record(record, {k: last[k] for k in last if k.startswith(("loss", "metric", "samples"))})


def test_export_loads_strictly(split_run):
    split_run.gradsum("export", split_run.out, "plain.pt")
    model = make_task(split_run.settings).model()
    model.load_state_dict(torch.load(split_run.folder / "plain.pt", weights_only=True), strict=True)
    assert_same_state(model.state_dict(), load_file(split_run.out / "model.safetensors"))


def test_export_adds_a_key_and_a_prefix(split_run):
    split_run.gradsum("export", split_run.out, "wrapped.pt", "--key", "net", "--prefix", "module.")
    saved = torch.load(split_run.folder / "wrapped.pt", weights_only=True)
    final = load_file(split_run.out / "model.safetensors")
    assert list(saved) == ["net"]
    assert_same_state(saved["net"], {f"module.{name}": value for name, value in final.items()})


@pytest.mark.parametrize(
    "flags",
    ["--workers 2 --no-shared-memory --chunk-size 1 --bucket-size 1", "--max-samples 1"],
    ids=["two workers", "several passes"],
)
def test_a_count_that_changes_after_a_long_run_of_equal_ones_is_not_assumed(tmp_path, flags):
    job = Job(tmp_path, "targets.py:RarelyMasked", batch_size=4, epochs=2)
    job.train_apart(f"--cpus 1 {flags}")
    assert_equals_plain_loop(job)


def test_one_device_starts_from_a_torch_file_of_a_wrapped_model(tmp_path):
    job = Job(tmp_path, "scenes.py:Scenes", **SCENES, init="start.pt")
    torch.manual_seed(99)
    start = make_task(job.settings).model().state_dict()
    torch.save({f"module.{name}": value for name, value in start.items()}, tmp_path / "start.pt")
    job.train("--cpus 1")
    assert_equals_plain_loop(job, start)


@pytest.mark.long
def test_init_leaves_out_what_it_skips_and_reports_unexpected_keys(tmp_path):
    init = {"path": "a.safetensors", "skip": "2.*"}
    job = Job(tmp_path, "regression.py:Regression", batch_size=6, epochs=1, init=init)
    start = {"0.weight": torch.full([8, 4], 0.1), "0.bias": torch.arange(8.0) / 8}
    save_file(start | {"stray.weight": torch.ones(2)}, tmp_path / "a.safetensors")
    log = job.train("--cpus 2").log
    assert "2.weight" not in log
    assert "stray.weight" in log
    assert_equals_plain_loop(job, start)


@pytest.mark.parametrize("cpus", [1, pytest.param(3, marks=pytest.mark.long)])
def test_a_worker_serves_the_native_server_from_its_own_root(tmp_path, cpus):
    job = Job(tmp_path / "head", "scenes.py:Scenes", **SCENES)
    job.file.write_text(json.dumps(job.settings | {"task": "scenes.py:Scenes"}))
    shutil.copy(TASKS / "scenes.py", tmp_path)
    with job.serve() as (server, address):
        flags = ["--server", address, "--cpus", cpus, "--root", tmp_path]
        with job.start("worker", *flags) as worker:
            worker.finish()
        server.finish()
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=pytest.mark.long), "fp16"])
def test_half_precision_matches_autocast(tmp_path, precision):
    # Groups round alike on any layout, and dividing by 8 is exact.
    settings = {"batch_size": 8, "group_size": 4, "epochs": 2, "precision": precision}
    job = Job(tmp_path, "regression.py:Regression", **settings)
    job.train("--cpus 2")
    assert_equals_plain_loop(job)
    if precision == "fp16":
        assert job.records("train")[0]["loss_scale"] < 65536, "the first try should overflow"
