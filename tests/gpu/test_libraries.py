"""Collected values, gradsum.train, and other libraries' models on GPUs, against CPU references.

A GPU host may have only torch, so each test needs only its own libraries.
"""

import pytest
import torch

import test_lightning
import test_metric_objects
import test_transformers
from processes import Job

pytestmark = pytest.mark.long
PAIR = "--gpus 0,1"
COLLECTING = """
import torch, gradsum

class Collecting(gradsum.Task):
    def model(self):
        return torch.nn.Linear(1, 1)
    def dataset(self, split):
        return torch.arange(7.0)[:, None] ** 2
    def step(self, model, batch):
        collect = {"x": batch, "sum": batch.long().sum()}
        return gradsum.Output({"loss": model(batch)}, collect=collect)
    def after_update(self, model):
        (batch,) = gradsum.collected()
        assert batch["x"].device == batch["sum"].device == model.weight.device
        gradsum.log("last", batch["x"][-1])
        gradsum.log("sum", batch["sum"])
"""


def test_hooks_get_the_whole_batchs_values_on_their_device(tmp_path):
    (tmp_path / "collecting.py").write_text(COLLECTING)
    job = Job(tmp_path, "./collecting.py:Collecting", batch_size=6, epochs=1)
    job.train(PAIR)
    logged = [(r["metric/last"], r["metric/sum"]) for r in job.records("train")]
    assert logged == [(25, 55), (36, 36)]


def test_metric_objects_on_the_task_give_the_whole_sets_values(tmp_path):
    pytest.importorskip("torchmetrics")
    job = Job(tmp_path, **test_metric_objects.make_job(tmp_path).settings)
    job.train(PAIR)
    test_metric_objects.assert_has_the_plain_loops_values(job)


@pytest.mark.parametrize("module", test_lightning.PACKAGES)
def test_a_lightning_module_equals_lightnings_trainer(tmp_path, module):
    pytest.importorskip("lightning")
    job = Job(tmp_path, **test_lightning.make_job(tmp_path, module).settings)
    job.train(PAIR)
    test_lightning.assert_equals_lightning(job)


def test_a_transformers_model_equals_its_trainer(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    # The Trainer calls this even on the CPU, and a simulated GPU has no such cache.
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    job = Job(tmp_path, "adapted.py:Classifier", **test_transformers.SETTINGS)
    job.train(PAIR)
    test_transformers.assert_classifier_equals_the_trainer(job)


def test_train_takes_gpus(tmp_path):
    for library in ("cloudpickle", "safetensors", "tqdm"):
        pytest.importorskip(library)
    import gradsum

    (tmp_path / "collecting.py").write_text(COLLECTING)
    settings = {"batch_size": 6, "epochs": 1, "optimizer": "sgd", "shuffle": False}
    result = gradsum.train(
        "collecting.py:Collecting", root=tmp_path, out=tmp_path / "run", gpus=[0, 1], **settings
    )
    assert result.records[0]["metric/sum"] == 55
    assert result.weights["weight"].device == torch.device("cpu")
