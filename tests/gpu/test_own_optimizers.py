"""A task's own optimizers and hooks on GPUs, against plain PyTorch loops on the CPU."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file

import test_optimizers
from live_job import LiveJob
from marks import long
from plain_loop import train_plainly
from processes import Job

ONE, PAIR, WORKERS = "--gpus 0", "--gpus 0,1", "--workers 2 --gpus 0,1 --shards 2"
SMALL_BUCKETS = "--chunk-size 4 --bucket-size 8"


@pytest.mark.parametrize("layout", [long(ONE), PAIR, long(WORKERS)])
def test_two_optimizers_with_a_schedule_clipping_and_averaged_weights(tmp_path, layout):
    settings = {"batch_size": test_optimizers.BATCH_SIZE, "epochs": 3, "clip_grad_norm": 0.7}
    job = Job(tmp_path, "recipes.py:Averaging", optimizer=None, **settings)
    job.train(f"{layout} {SMALL_BUCKETS} --trace trace.json")
    test_optimizers.assert_equals_plain_loop(job)
    # A worker that is alone has nothing to sum with.
    spans = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())}
    assert ("push" in spans) == (layout == WORKERS)


@pytest.mark.long
@pytest.mark.parametrize("layout", [PAIR, WORKERS])
def test_float64_loses_no_digits(tmp_path, layout):
    job = LiveJob(tmp_path, "Double", epochs=2)
    job.train(f"{layout} {SMALL_BUCKETS}")
    weights, plain = load_file(job.out / "model.safetensors"), train_plainly(job.settings)
    torch.testing.assert_close(weights, dict(plain.state), rtol=0, atol=1e-13)


@pytest.mark.long
def test_complex_and_clamped_parameters(tmp_path):
    settings = {"batch_size": test_optimizers.BATCH_SIZE, "epochs": 3, "clip_grad_norm": 0.7}
    job = Job(tmp_path, "recipes.py:UnusualParameters", optimizer=None, **settings)
    job.train(PAIR)
    test_optimizers.assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_worker_with_two_gpus_joins_and_outlives_the_first(tmp_path):
    with LiveJob(tmp_path) as job:
        server = job.start_server()
        first = job.launch("worker", "--server", job.address, "--gpus=0")
        job.wait_for_updates(first)
        joiner = job.launch("worker", "--server", job.address, "--gpus=0,1")
        job.wait_for_updates(joiner)
        first.popen.kill()
        first.finish(-signal.SIGKILL)
        job.wait_for_updates(joiner)
        job.finish(joiner)
    assert "copied the state after step" in server.log
    job.assert_no_step_was_redone()
