"""The most memory that a GPU holds with Adam, in multiples of the parameters. -s prints it."""

import pytest
import torch

from processes import Job
from tasks.deep import LAYERS, DeepWithAdam, peak_bytes

MOST = 4.5
# On a real GPU, the model must also dwarf the workspaces of cuBLAS.
WIDTH = 4096 if torch.cuda.is_available() else 1024
PARAMETER_BYTES = 4 * LAYERS * (WIDTH + 1) * WIDTH


@pytest.fixture(scope="module")
def plain_peak():
    task, gpu = DeepWithAdam(WIDTH), torch.accelerator.current_accelerator()
    torch.get_device_module().reset_peak_memory_stats()
    before = peak_bytes()
    model, batch = task.model().to(gpu), torch.stack(task.dataset("train")).to(gpu)
    optimizer = task.configure_optimizers(model)
    for _ in range(2):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (peak_bytes() - before) / PARAMETER_BYTES


@pytest.mark.long
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("task", "optimizer"), [("Deep", "adam"), ("DeepWithAdam", None)])
def test_a_gpu_holds_little_more_than_in_a_plain_loop(
    tmp_path, plain_peak, task, optimizer, workers
):
    # The last step notes the peak so far, which includes a checkpoint and a repeated split check.
    settings = {"batch_size": 4, "epochs": 5, "update": "devices", "checkpoint": {"every_steps": 3}}
    job = Job(tmp_path, f"deep.py:{task}", args={"width": WIDTH}, optimizer=optimizer, **settings)
    job.train("--gpus 0" if workers == 1 else "--workers 2 --gpus 0,1")
    peaks = [int(file.read_text()) / PARAMETER_BYTES for file in tmp_path.glob("peak-*")]
    whose = "the job's" if optimizer else "the task's"
    print(f"\n{whose} Adam, {workers} worker(s): {max(peaks):.2f}; a plain loop: {plain_peak:.2f}")
    assert len(peaks) == workers
    assert 3 < max(peaks) <= MOST
