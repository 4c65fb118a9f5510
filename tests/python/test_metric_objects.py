"""torchmetrics objects, Output(collect=...) and gradsum.log in a plain task."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, default_collate

from forked import Job
from small_task import request_for

pytestmark = pytest.mark.long
BATCH, EPOCHS = 12, 3


def plain_values(logits, labels):
    """By torchmetrics' functions, which have no state."""
    from torchmetrics import functional

    classes = {"task": "multiclass", "num_classes": 3, "average": "macro"}
    values = {
        "f1": functional.f1_score(logits, labels, **classes),
        "iou": functional.jaccard_index(logits, labels, **classes),
        "correlation": functional.pearson_corrcoef(logits[:, 0], labels.float()),
        "median": logits.amax(1).median(),
        "ones": (labels == 1).sum(),
        "seen": torch.tensor(len(labels)),
    }
    return {f"metric/{name}": value.item() for name, value in values.items()}


def assert_has_the_plain_loops_values(job):
    from measured import Measured, samples

    model = Measured().model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    expected, best = {"train": [], "eval": []}, -1
    for _ in range(EPOCHS):
        for inputs, labels in DataLoader(samples("train"), BATCH):
            logits = model(inputs)
            expected["train"].append(plain_values(logits, labels))
            optimizer.zero_grad()
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
        inputs, labels = default_collate(samples("eval"))
        values = plain_values(model(inputs), labels)
        best = max(best, values["metric/correlation"])
        expected["eval"].append(values | {"metric/best": best})
    for split, records in expected.items():
        logged = [{k: v for k, v in r.items() if "metric/" in k} for r in job.records(split)]
        assert logged == [pytest.approx(values, rel=1e-3, abs=1e-5) for values in records]


def make_job(folder, task="Measured", **settings):
    return Job(folder, f"measured.py:{task}", batch_size=BATCH, epochs=EPOCHS, **settings)


def test_values_are_those_of_the_whole_batch_and_set_also_after_a_resume(tmp_path):
    job = make_job(tmp_path / "first", checkpoint={"every_steps": 1, "keep": 99})
    job.train_apart("--workers 2 --cpus 1 --max-samples 4")
    assert_has_the_plain_loops_values(job)
    resumed = job.copy_as_of(7, tmp_path / "resumed")
    resumed.train("--cpus 1")
    assert_has_the_plain_loops_values(resumed)


def test_a_collected_number_that_is_no_mean_stops_the_run(tmp_path):
    log = make_job(tmp_path, "NotAMean").train("--cpus 1 --max-samples 4", exit_code=2).log
    assert "collected: spread" in log
    assert "compute it in a hook" in log


@pytest.mark.parametrize(
    ("code", "split", "named"),
    [
        ("self.mean(batch); self.mean.compute() * 2", "eval", 'calls compute on "self.mean"'),
        ("model.late = MeanMetric()", "train", '"late" is made after training has begun'),
        ("return gradsum.Output(metrics={'m': MeanMetric()})", "train", "neither the task nor"),
        ("return gradsum.Output(collect={'m': [object()]})", "train", "can't be sent"),
        ("return gradsum.Output(collect={'m': torch.ones(2, 3 << 20)})", "train", "limit for a"),
        ("gradsum.log('x', 1)", "train", "outside a hook"),
        ("gradsum.collected()", "train", "works only in"),
    ],
)
def test_a_use_that_cannot_be_exact_is_named(make_workload, code, split, named):
    from gradsum import InputError

    body = f"""
    def __init__(self): self.mean = MeanMetric()
    def step(self, model, batch):
        {code}
        return model(batch)
    """
    workload = make_workload(body, prelude="from torchmetrics import MeanMetric")
    with pytest.raises(InputError, match=named):
        workload.step(workload.data.take(request_for(0, 1, split=split)), False)
