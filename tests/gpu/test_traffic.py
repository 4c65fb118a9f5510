"""How often a step waits for each GPU, and how many bytes each GPU carries. -s prints them."""

import json

import pytest
import torch

from marks import long
from processes import Job
from tasks.traffic import Normed

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only the simulator counts")

GRADIENT_BYTES = 4 * sum(parameter.numel() for parameter in Normed().model().parameters())
# The samples, the buffers and the losses, as a part of the gradient's bytes.
OTHER_BYTES = 0.02
# Steps 16 and 32 are among those after which the devices compare their weights.
ORDINARY_STEPS = range(18, 30)


@pytest.mark.parametrize(
    ("task", "layout", "gpus", "part", "most_syncs"),
    [
        long("Normed", "--gpus 0,1,2 update=shards", 3, 1 / 3, 1),
        long("Normed", "--gpus 0,1 update=devices clip_grad_norm=0.1", 2, 0, 1),
        ("Masked", "--gpus 0,1 update=shards wire=bf16", 2, 1 / 4, 2),
        long("Normed", "--gpus 0 update=devices clip_grad_norm=0.1", 1, 0, 1),
        long("Masked", "--workers 2 --gpus 0,1,2,3 update=devices group_size=3", 4, 1 / 2, 2),
    ],
)
def test_a_step_waits_at_most_twice_and_no_gpu_carries_more_than_its_part(
    tmp_path, monkeypatch, task, layout, gpus, part, most_syncs
):
    monkeypatch.setenv("SIMULATED_GPUS", str(gpus))
    job = Job(tmp_path, f"traffic.py:{task}", batch_size=12, epochs=1, checkpoint=False)
    job.train(f"{layout} --chunk-size 16384 --bucket-size 65536")
    files = list(tmp_path.glob("traffic-*"))
    assert len(files) == gpus
    for file in files:
        at_step = dict(map(json.loads, file.read_text().splitlines()))
        steps = torch.tensor([at_step[step] for step in ORDINARY_STEPS]).diff(dim=0)
        syncs, to_host, to_device = steps.amax(dim=0).tolist()
        parts = [to_host / GRADIENT_BYTES, to_device / GRADIENT_BYTES]
        print(f"\n{task} {layout}: {syncs} syncs, {parts[0]:.3f} out and {parts[1]:.3f} in")
        assert 1 <= syncs <= most_syncs
        assert all(part <= each <= part + OTHER_BYTES for each in parts)


@pytest.mark.long
def test_buckets_leave_during_a_backward_with_exchanges(tmp_path):
    job = Job(tmp_path, "traffic.py:Overlapping", batch_size=12, steps=6, update="shards")
    job.train("--gpus 0,1 --chunk-size 16384 --bucket-size 65536")
    # Three of the four large layers are done by then, and each GPU has half of each bucket.
    sent = [int(file.read_text()) / GRADIENT_BYTES for file in tmp_path.glob("sent-*")]
    assert len(sent) == 2
    assert min(sent) > 0.3
