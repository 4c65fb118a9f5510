"""nn.Embedding and nn.EmbeddingBag with sparse=True, against torch's sparse optimizers."""

import pytest
import torch
from safetensors.torch import load_file

from forked import Job
from plain_tables import assert_equals_one_device, assert_moves_only_rows

SGD = {"name": "sgd", "lr": 0.2}
ADAGRAD = {"name": "adagrad", "lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.01}
SPARSE_ADAM = {"name": "sparse_adam", "lr": 0.03, "betas": [0.8, 0.9], "eps": 1e-4}
ADAMW = {"name": "adamw", "lr": 0.02, "weight_decay": 0.1, "betas": [0.5, 0.7], "eps": 1e-3}
DENSE_HEAD = {"groups": [{"match": "head.*", **ADAMW}]}
CLIP = 1.5


@pytest.fixture(scope="module")
def large_run(tmp_path_factory):
    settings = {"batch_size": 6, "epochs": 2, "optimizer": SGD, "clip_grad_norm": CLIP}
    args = {"users": 100_003, "poisoned": 26}
    job = Job(tmp_path_factory.mktemp("large"), "tables.py:Sparse", args=args, **settings)
    job.train_apart("--workers 2 --cpus 1 --shards 2 --no-shared-memory")
    return job


def test_sgd_equals_one_device_with_clipped_and_skipped_steps(large_run):
    assert_equals_one_device(large_run)
    norms = [record["grad_norm"] for record in large_run.records("train")]
    assert norms.count(None) == 2
    assert {norm > CLIP for norm in norms if norm is not None} == {True, False}


def test_a_step_sends_far_less_than_the_table(large_run):
    assert_moves_only_rows(large_run, "users.weight")


@pytest.mark.parametrize(
    ("optimizer", "flags"),
    [
        (ADAGRAD, "--cpus 1 --max-samples 2"),
        pytest.param(
            SPARSE_ADAM | DENSE_HEAD,
            "--workers 2 --cpus 2 --shards 3 --chunk-size 16",
            marks=pytest.mark.long,
        ),
    ],
    ids=["adagrad in several passes", "sparse_adam on workers, devices and shards"],
)
def test_a_tables_optimizer_state_equals_torchs(tmp_path, optimizer, flags):
    # Each epoch's last batch has one sample, so a worker misses that step's rows.
    settings = {"batch_size": 7, "epochs": 2, "optimizer": optimizer, "clip_grad_norm": CLIP}
    job = Job(tmp_path, "tables.py:Sparse", args={"poisoned": 26}, schedule="linear", **settings)
    job.train_apart(flags)
    assert_equals_one_device(job)


def test_a_group_with_its_own_optimizer_starts_from_that_ones_defaults(tmp_path):
    groups = [
        {"match": "users.*", "name": "adagrad"},
        {"match": "items.*", "name": "sparse_adam", "lr": 0.01},
        {"match": "rare.*", "name": "sparse_adam", "maximize": True},
        {"match": "tags.*", "name": "sgd", "lr": 0.3},
        {"match": "head.bias", "name": "rmsprop"},
        {"match": "head.weight", "name": "adamw", "lr": 0.05},
    ]
    optimizer = ADAMW | {"groups": groups}
    # `users` has dense gradients in some steps. The tied `words` is dense, and so may use adamw.
    job = Job(tmp_path, "tables.py:PartlyDense", batch_size=6, epochs=2, optimizer=optimizer)
    job.train_apart("--workers 2 --cpus 1 --shards 2 --chunk-size 16 --max-samples 2")
    assert_equals_one_device(job)


def test_a_table_of_another_dtype_keeps_it_and_trains_alike_on_any_layout(tmp_path):
    settings = {"batch_size": 6, "group_size": 3, "epochs": 1, "optimizer": SGD}
    jobs = [Job(tmp_path / name, "tables.py:InHalves", **settings) for name in ("1", "2")]
    for job in jobs:
        job.train_apart(f"--workers {job.folder.name} --cpus 1")
    one, two = (load_file(job.out / "model.safetensors")["users.weight"] for job in jobs)
    assert one.dtype == torch.bfloat16
    torch.testing.assert_close(one, two)


def test_a_killed_workers_step_leaves_no_trace_in_the_rows(tmp_path):
    settings = {"batch_size": 6, "epochs": 2, "optimizer": SPARSE_ADAM | DENSE_HEAD}
    job = Job(tmp_path, "tables.py:Sparse", args={"fatal": 33}, **settings)
    job.train_and_lose_a_worker()
    assert_equals_one_device(job)


@pytest.mark.parametrize(
    ("task", "group", "words"),
    [
        ("Sparse", {"match": "tags.*", "name": "adamw"}, ['"tags.weight"', "adamw"]),
        ("Sparse", {"match": "items.*", "momentum": 0.9}, ['"items.weight"', "sgd", "momentum"]),
        (
            "Sparse",
            {"match": "users.*", "name": "adagrad", "weight_decay": 0.1},
            ['"users.weight"', "adagrad", "weight_decay"],
        ),
        ("Sparse", {"match": "head.bias", "name": "sparse_adam"}, ["head.bias", "sparse_adam"]),
        (
            "PartlyDense",
            {"match": "users.*", "name": "sparse_adam"},
            ["users.weight", "sparse_adam"],
        ),
    ],
    ids=["adamw", "momentum", "weight decay", "a dense parameter", "a dense gradient"],
)
def test_an_optimizer_that_does_not_suit_a_parameter_is_refused(tmp_path, task, group, words):
    optimizer = SGD | {"groups": [group]}
    job = Job(tmp_path, f"tables.py:{task}", batch_size=6, epochs=1, optimizer=optimizer)
    log = job.train("--cpus 1", exit_code=2).log
    assert all(word in log for word in words), log
