"""gradsum.Embedding, against an nn.Embedding that starts from the documented rows."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import gradsum
from forked import Job
from plain_loop import assert_record, assert_same_state
from plain_tables import (
    assert_equals_one_device,
    assert_moves_only_rows,
    draw_seed,
    plain_model,
    starting_rows,
    train_on_one_device,
)

MIXED = {
    "name": "adamw",
    "lr": 0.02,
    "groups": [
        {"match": "users.*", "name": "sparse_adam", "lr": 0.03, "eps": 1e-4},
        {"match": "items.*", "name": "adagrad", "lr": 0.1, "lr_decay": 0.05, "eps": 1e-4},
        {"match": "rare.*", "name": "sparse_adam", "lr": 0.05},
        {"match": "tags.*", "name": "sgd", "lr": 0.2},
    ],
}
SETTINGS = {"batch_size": 6, "epochs": 2, "seed": 3, "optimizer": MIXED, "clip_grad_norm": 1.5}
TABLES_ONLY = {"batch_size": 7, "optimizer": {"name": "sparse_adam", "lr": 0.03, "eps": 1e-4}}


def test_outside_a_job_rows_come_from_one_seed_and_their_number():
    torch.manual_seed(7)
    table = gradsum.Embedding(10**10, 5, padding_idx=3, std=0.25)
    next_draw = draw_seed()
    torch.manual_seed(7)
    ids = [0, 3, 10**10 - 1, 1, 2**32, 1]
    expected = starting_rows(draw_seed(), ids, 5, 0.25)
    expected[1] = 0
    torch.testing.assert_close(table(torch.tensor(ids).view(2, 3)), expected.view(2, 3, 5))
    assert next_draw == draw_seed()


def test_outside_a_job_it_loads_an_embeddings_state():
    plain, model = nn.Sequential(nn.Embedding(6, 3)), nn.Sequential(gradsum.Embedding(6, 3))
    model.load_state_dict(plain.state_dict(), strict=True)
    ids = torch.tensor([[5, 0], [5, 2]])
    assert torch.equal(model(ids), plain(ids))


def test_a_copy_starts_the_same_and_a_state_dict_fits_only_its_own_table():
    table, ids = gradsum.Embedding(6, 3), torch.arange(6)
    twin = copy.deepcopy(table)
    table.load_state_dict(table.state_dict())
    assert torch.equal(twin(ids), table(ids))
    with pytest.raises(gradsum.InputError, match="deepcopy"):
        gradsum.Embedding(6, 3).load_state_dict(table.state_dict())


def test_reading_the_weight_is_explained():
    with pytest.raises(AttributeError, match="shards"):
        _ = gradsum.Embedding(6, 3).weight


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    args = {"users": 100_003, "poisoned": 26}
    job = Job(tmp_path_factory.mktemp("split"), "tables.py:Remote", args=args, **SETTINGS)
    job.train_apart("--workers 2 --cpus 2 --shards 2 --no-shared-memory")
    return job


def test_training_on_workers_devices_and_shards_equals_one_device(split_run):
    assert_equals_one_device(split_run)


def test_a_step_sends_far_less_than_the_table(split_run):
    assert_moves_only_rows(split_run, "users.weight")


def test_the_export_loads_strictly_into_plain_embeddings(split_run):
    split_run.gradsum("export", split_run.out, "plain.pt")
    model = plain_model(split_run.settings)
    model.load_state_dict(torch.load(split_run.folder / "plain.pt", weights_only=True), strict=True)
    assert_same_state(model.state_dict(), load_file(split_run.out / "model.safetensors"))


def test_eval_reads_the_tables_from_the_weights_file(split_run):
    weights = split_run.out / "model.safetensors"
    record = json.loads(split_run.gradsum("eval", split_run.file, "--weights", weights).output)
    assert_record(record, train_on_one_device(split_run.settings).evaluations[-1])


def test_verify_passes_a_model_with_both_kinds_of_table(tmp_path):
    job = Job(tmp_path, "tables.py:Remote", **SETTINGS)
    verify = job.gradsum("verify", job.file)
    assert "changes no loss" in verify.output + verify.log


@pytest.mark.parametrize(
    ("file", "save", "flags"),
    [
        ("start.safetensors", save_file, "--shards 2 --chunk-size 16"),
        ("start.pt", torch.save, "--max-samples 2"),
    ],
    ids=["safetensors on two shards", "torch file in several passes"],
)
def test_init_fills_the_tables(tmp_path, file, save, flags):
    job = Job(tmp_path, "tables.py:Remote", **SETTINGS, init=file)
    start = plain_model(job.settings | {"seed": 99}).state_dict()
    save(start, tmp_path / file)
    job.train_apart(f"--cpus 1 {flags}")
    assert_equals_one_device(job, start)


@pytest.mark.long
def test_trained_and_frozen_tables_alone_resume_on_other_shards(tmp_path):
    job = Job(tmp_path, "tables.py:TablesOnly", epochs=2, **TABLES_ONLY)
    job.train_apart("--cpus 1 --shards 2 --chunk-size 16 epochs=1")
    checkpoint = load_file(job.out / "checkpoints/step-00000009/model.safetensors")
    assert_same_state(checkpoint, train_on_one_device(job.settings | {"epochs": 1}).state)
    assert "resuming from" in job.train_apart("--cpus 2 --shards 3 --chunk-size 10").log
    assert_equals_one_device(job)


def test_a_killed_workers_step_leaves_no_trace_in_the_rows(tmp_path):
    job = Job(tmp_path, "tables.py:Remote", args={"fatal": 33}, **SETTINGS)
    job.train_and_lose_a_worker()
    assert_equals_one_device(job)


@pytest.mark.long
def test_a_loss_whose_count_is_zero_gives_only_the_looked_up_rows_a_gradient(tmp_path):
    job = Job(tmp_path, "tables.py:SometimesOff", **SETTINGS)
    job.train("--cpus 2")
    assert 0 in [record["grad_norm"] for record in job.records("train")]
    assert_equals_one_device(job)


def test_a_penalty_on_all_parameters_is_explained(tmp_path):
    job = Job(tmp_path, "tables.py:Penalised", epochs=1, **TABLES_ONLY)
    assert "penalise those rows instead" in job.train("--cpus 1", exit_code=1).log


@pytest.mark.parametrize("stray", [13, -4321])
def test_an_id_out_of_range_is_named_with_its_table(tmp_path, stray):
    job = Job(tmp_path, "tables.py:TablesOnly", args={"stray": stray}, epochs=1, **TABLES_ONLY)
    log = job.train("--cpus 1", exit_code=2).log
    assert any("items.weight" in line and str(stray) in line for line in log.splitlines()), log
