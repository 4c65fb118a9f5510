"""Python tasks on GPUs, against plain PyTorch loops."""

import pytest
import torch
from safetensors.torch import load_file

from marks import long
from plain_loop import assert_equals_plain_loop, train_plainly
from plain_tables import assert_equals_one_device
from processes import Job

ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-6}
ONE, PAIR, WORKERS = "--gpus 0", "--gpus 0,1", "--workers 2 --gpus 0,1 --shards 2"
SMALL_BUCKETS = "--chunk-size 4 --bucket-size 4"


def gpu():
    return torch.accelerator.current_accelerator()


@pytest.mark.parametrize("layout", [long(ONE), PAIR, long(WORKERS)])
def test_fp32_with_every_kind_of_term_and_parameter(tmp_path, layout):
    settings = {"batch_size": 5, "epochs": 2, "seed": 3, "optimizer": ADAMW, "clip_grad_norm": 2.0}
    job = Job(tmp_path, "scenes.py:Scenes", **settings)
    job.train(layout)
    assert_equals_plain_loop(job)


@pytest.mark.parametrize("layout", [PAIR, long(WORKERS)])
def test_fp32_with_whole_batch_norm_where_a_share_has_no_loss(tmp_path, layout):
    # In the last batch only the second GPU has a loss. It has buckets ready while the first, which
    # holds all of its own, waits for its BatchNorm sums. One layer has no weight.
    job = Job(tmp_path, "norms.py:Norms", args={"size": 11}, batch_size=9, epochs=2)
    job.train(f"{layout} {SMALL_BUCKETS}")
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kit has only two GPUs")
@pytest.mark.parametrize(
    "layout",
    [
        "--gpus 0,1,2 update=shards",
        "--workers 2 --gpus 0,1,2,3,4 --shards 2 update=devices --no-shared-memory --connections 2",
    ],
)
def test_slices_that_do_not_divide_the_last_bucket(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("SIMULATED_GPUS", "5")
    # The last batch leaves a GPU without samples, and in the second layout a whole worker.
    job = Job(tmp_path, "norms.py:Norms", args={"size": 11}, batch_size=9, epochs=2)
    job.train(f"{layout} --chunk-size 7 --bucket-size 50")
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_fp32_with_convolutions_attention_and_recurrent_layers(tmp_path):
    job = Job(tmp_path, "layers.py:Layers", batch_size=8, epochs=2)
    job.train(PAIR)
    assert_equals_plain_loop(job)


@pytest.mark.parametrize("layout", [ONE, long(PAIR)])
def test_fp32_with_tables_on_the_shards_and_on_the_gpus(tmp_path, layout):
    settings = {"batch_size": 6, "epochs": 2, "clip_grad_norm": 1.5, "args": {"poisoned": 26}}
    job = Job(tmp_path, "tables.py:Remote", optimizer={"name": "sgd", "lr": 0.2}, **settings)
    job.train(layout)
    assert_equals_one_device(job)


@pytest.mark.parametrize(
    ("precision", "layout"), [("bf16", ONE), long("bf16", PAIR), long("fp16", WORKERS)]
)
def test_half_precision_matches_autocast(tmp_path, precision, layout):
    # Groups round alike on any layout, and dividing by 8 is exact.
    settings = {"batch_size": 8, "group_size": 4, "epochs": 2, "precision": precision}
    job = Job(tmp_path, "regression.py:Regression", **settings)
    job.train(layout)
    assert_equals_plain_loop(job, device=gpu())


def test_fp16_scales_a_summed_loss_below_one(tmp_path):
    settings = {"batch_size": 8, "group_size": 4, "epochs": 1, "precision": "fp16"}
    job = Job(tmp_path, "regression.py:Summed", optimizer={"name": "sgd", "lr": 1e-6}, **settings)
    job.train(ONE)
    assert job.records("train")[0]["loss_scale"] < 1
    assert_equals_plain_loop(job, device=gpu())


@pytest.mark.long
@pytest.mark.parametrize(("precision", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_half_precision_with_whole_batch_norm_is_within_rounding_of_fp32(
    tmp_path, precision, rounding
):
    job = Job(tmp_path, "layers.py:Layers", batch_size=8, epochs=2, precision=precision)
    job.train(PAIR)
    exact = train_plainly(job.settings)
    for record, expected in zip(job.records("train"), exact.steps, strict=True):
        assert record["loss"] == pytest.approx(expected["loss"], rel=2 * rounding)
        assert record["grad_norm"] == pytest.approx(expected["grad_norm"], rel=8 * rounding)
    weights = load_file(job.out / "model.safetensors")
    torch.testing.assert_close(weights, dict(exact.state), rtol=0, atol=2 * rounding)
