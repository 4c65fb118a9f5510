"""Local steps, against DiLoCo written as a plain loop."""

from itertools import accumulate

import pytest
import torch
from safetensors.torch import load_file

from forked import Job
from plain_tables import assert_equals, rounds_of, train_diloco

# adamw would refuse the model's sparse=True table in any other mode.
ADAMW = {"name": "adamw", "lr": 0.02, "eps": 1e-4, "groups": [{"match": "*.bias", "lr": 0.05}]}
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}


def local_job(folder, consistency, task="WithBatchNorm", **settings):
    # Two workers take 4 and 3 samples. Of an epoch's nine batches the last has one.
    defaults = {"batch_size": 7, "deterministic": True, "optimizer": ADAMW, "clip_grad_norm": 1.5}
    consistency = {"mode": "local", **consistency}
    return Job(folder, f"tables.py:{task}", consistency=consistency, **defaults | settings)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The ends of epochs and of the job cut rounds short: they have 5, 4, 5, 4 and 3 batches."""
    checkpoint = {"every_steps": 3, "keep": 100}
    folder = tmp_path_factory.mktemp("pair")
    job = local_job(folder, {"steps": 5}, steps=21, schedule="linear", checkpoint=checkpoint)
    return job, job.train_apart("--workers 2 --cpus 1 --shards 2 --chunk-size 16").log


def test_two_workers_with_unequal_shares_and_batch_norm_equal_diloco(pair):
    job, _ = pair
    assert_equals(job, train_diloco(job.settings, lambda step: ["first", "second"]))


def test_the_run_says_that_it_gives_up_the_promise(pair):
    assert "gives up the one-device result" in pair[1]


def test_checkpoints_fall_on_the_ends_of_rounds(pair):
    job, _ = pair
    assert job.checkpoints() == list(accumulate(map(len, rounds_of(job.settings))))


def test_a_resume_keeps_the_outer_momentum_and_starts_the_workers_afresh(pair, tmp_path):
    job = pair[0].copy_as_of(5, tmp_path)
    assert "resuming from" in job.train("--cpus 1").log
    plain = train_diloco(job.settings, lambda step: ["first", "second"] if step < 5 else ["new"])
    assert_equals(job, plain)


def test_a_resume_with_other_rounds_is_refused(pair, tmp_path):
    job = pair[0].copy_as_of(5, tmp_path)
    assert "consistency.steps" in job.train("--cpus 1 consistency.steps=4", exit_code=2).log


@pytest.mark.long
def test_a_workers_devices_step_together_as_one_replica(tmp_path):
    # The second worker has no sample in each epoch's last round.
    consistency = {"steps": 4, "outer": {"lr": 0.9, "momentum": 0}}
    job = local_job(tmp_path, consistency, epochs=2, optimizer=SGD)
    job.train_apart("--workers 2 --cpus 2 --no-shared-memory")
    assert_equals(job, train_diloco(job.settings, lambda step: ["first", "second"], devices=2))


def test_no_worker_is_left_with_one_sample_for_its_batch_norm(tmp_path):
    job = local_job(tmp_path, {"steps": 3}, "FlatBatchNorm", epochs=1, batch_size=9)
    job.train_apart("--workers 2 --cpus 1")
    shares = [(record["samples"], record["workers"]) for record in job.records("train")]
    assert shares == [(9, 2)] * 6 + [(3, 1)]


@pytest.mark.long
def test_each_step_knows_its_place_in_the_run(tmp_path):
    job = local_job(tmp_path, {"steps": 4}, "Timed", epochs=2)
    job.train("--cpus 1")
    places = [record["metric/place"] for record in job.records("train")]
    assert places == pytest.approx([1800] * 9 + [1810] * 9)


@pytest.mark.long
def test_parameters_in_bf16_train_through_fp32_copies_as_in_sync_mode(tmp_path):
    # With this outer optimizer, one worker's rounds are ordinary steps.
    consistency = {"steps": 4, "outer": {"lr": 1, "momentum": 0}}
    settings = {"epochs": 2, "optimizer": {"name": "sgd", "lr": 0.002}, "clip_grad_norm": 1.5}
    local = local_job(tmp_path / "local", consistency, "InHalves", **settings)
    sync = Job(tmp_path / "sync", "tables.py:InHalves", batch_size=7, update="shards", **settings)
    for job in (local, sync):
        job.train("--cpus 1 --max-samples 2")
    ours, theirs = (load_file(job.out / "model.safetensors") for job in (local, sync))
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=0)


def test_fp16_and_an_int8_wire_stay_close_to_diloco(tmp_path):
    job = local_job(tmp_path, {"steps": 3}, epochs=1, optimizer=SGD)
    job.train_apart("--workers 2 --cpus 1 precision=fp16 wire=int8")
    steps = job.records("train")
    plain = train_diloco(job.settings, lambda step: ["first", "second"])
    assert [r["loss"] for r in steps] == pytest.approx([r["loss"] for r in plain.steps], rel=0.02)
    assert steps[-1]["loss_scale"] < 65536


def test_a_killed_workers_round_is_redone_and_leaves_no_trace_in_the_other(tmp_path):
    # Sample 36 is in the first share of the second round's last batch.
    consistency = {"steps": 3, "outer": {"lr": 0.5, "momentum": 0.6}}
    job = local_job(tmp_path, consistency, epochs=2, args={"fatal": 36})
    job.train_and_lose_a_worker()
    plain = train_diloco(job.settings, lambda step: ["first", "second"] if step < 3 else ["second"])
    assert_equals(job, plain)


@pytest.mark.parametrize(
    ("task", "optimizer", "word"),
    [
        ("TablesOnly", {"name": "sgd"}, "gradsum.Embedding"),
        (
            "WithBatchNorm",
            SGD | {"groups": [{"match": "items.*", "name": "sparse_adam"}]},
            "sparse_adam",
        ),
    ],
    ids=["gradsum.Embedding", "sparse_adam"],
)
def test_what_needs_rows_on_the_shards_is_refused(tmp_path, task, optimizer, word):
    job = local_job(tmp_path, {"steps": 3}, task, epochs=1, optimizer=optimizer)
    assert word in job.train("--cpus 1", exit_code=2).log
