"""Whole-batch losses and streams on GPUs, against plain PyTorch loops on the CPU."""

import pytest
import torch

import test_streams
from marks import long
from plain_loop import assert_equals_plain_loop
from processes import Job
from tasks.whole_batch import Wide
from test_batch_loss import job_of, train_and_compare

PAIR, WORKERS = "--gpus 0,1", "--workers 2 --gpus 0,1"


@pytest.mark.parametrize(
    ("task", "layout", "settings"),
    [
        ("Contrastive", PAIR, {"args": {"normed": True}}),
        long("Queued", f"{PAIR} --max-samples 2", {"update": "shards"}),
        long("Ragged", PAIR, {}),
        long("Gappy", WORKERS, {}),
    ],
)
def test_a_whole_batch_loss_equals_a_plain_loop(tmp_path, task, layout, settings):
    train_and_compare(tmp_path, task, layout, settings)


@pytest.mark.long
def test_a_whole_batch_loss_in_fp16_stays_close_to_fp32(tmp_path):
    jobs = (
        job_of(tmp_path / "a", "Contrastive", precision="fp16"),
        job_of(tmp_path / "b", "Contrastive"),
    )
    halves, floats = (job.train(PAIR) and job.records("train")[:4] for job in jobs)
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in halves] == pytest.approx([r[key] for r in floats], rel=0.02)


@pytest.mark.long
def test_a_sharded_stream_equals_a_plain_loop(tmp_path):
    job = test_streams.job_of(tmp_path, {"size": 48}, stream_shards=4)
    job.train(f"{PAIR} --loaders 1")
    assert_equals_plain_loop(job)


def plain_peak(compute_loss):
    memory = torch.get_device_module()
    memory.reset_peak_memory_stats()
    before = memory.max_memory_allocated()
    compute_loss().backward()
    return memory.max_memory_allocated() - before


@pytest.mark.long
def test_a_batch_of_4096_takes_the_activations_of_128(tmp_path):
    """-s prints the peaks."""
    job = Job(tmp_path, "whole_batch.py:Wide", args={"size": 4096}, batch_size=4096, epochs=2)
    job.train("--gpus 0 --max-samples 128")
    assert_equals_plain_loop(job)

    task, gpu = Wide(4096), torch.accelerator.current_accelerator()
    model, samples = task.model().to(gpu), [each.to(gpu) for each in task.dataset("train")]
    embeddings = torch.ones(4096, 8, device=gpu, requires_grad=True)
    of_loss = plain_peak(lambda: task.batch_loss(model, {"embeddings": embeddings}))
    of_128 = plain_peak(lambda: task.plain_loss(model, samples[:128]))
    of_4096 = plain_peak(lambda: task.plain_loss(model, samples))
    peak = int((tmp_path / "peak").read_text())
    print(
        f"\nMiB: {peak >> 20}; plain: {of_4096 >> 20}, 128: {of_128 >> 20}, loss: {of_loss >> 20}"
    )
    assert peak <= 1.1 * (of_128 + of_loss) < of_4096 / 4
