"""Unchanged LightningModules against Lightning's own Trainer on one device."""

import functools
import importlib

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from forked import Job
from gradsum import InputError
from small_task import request_for

pytestmark = pytest.mark.long
BATCH, EPOCHS = 12, 5
PACKAGES = {"WithMetricObjects": "lightning.pytorch", "WithHooks": "pytorch_lightning"}


@functools.cache
def fit_with_lightning(name):
    """Returns the module, and the logged values by name."""
    import lightning_modules

    package = importlib.import_module(PACKAGES.get(name, "lightning.pytorch"))
    logged = {}

    class Logger(package.loggers.logger.Logger):
        name = version = ""

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step):
            for key, value in metrics.items():
                logged.setdefault(key.removesuffix("_step"), []).append(value)

    module = getattr(lightning_modules, name)()
    package.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        logger=Logger(),
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, *(DataLoader(lightning_modules.samples(s), BATCH) for s in ("train", "eval")))
    del logged["epoch"]
    return module, logged


def make_job(folder, name):
    settings = {"args": {"module": name}, "batch_size": BATCH, "epochs": EPOCHS, "optimizer": None}
    checkpoint = {"every_steps": 1, "keep": 99}
    return Job(folder, "lightning_modules.py:Unchanged", checkpoint=checkpoint, **settings)


def assert_equals_lightning(job):
    module, expected = fit_with_lightning(job.settings["args"]["module"])
    torch.testing.assert_close(load_file(job.out / "model.safetensors"), dict(module.state_dict()))
    logged = {}
    for record in job.records("train") + job.records("eval"):
        for key in filter(lambda key: key.startswith("metric/"), record):
            logged.setdefault(key.removeprefix("metric/"), []).append(record[key])
    # Lightning logs a validation value and a training value of one name in turns.
    for key in [key for key in logged if key.endswith("_train_epoch")]:
        pairs = zip(logged[name := key.removesuffix("_train_epoch")], logged.pop(key), strict=True)
        logged[name] = [value for pair in pairs for value in pair]
    assert logged == {key: pytest.approx(v, rel=1e-4, abs=1e-6) for key, v in expected.items()}


@pytest.fixture(scope="module", params=PACKAGES)
def trained(request, tmp_path_factory):
    job = make_job(tmp_path_factory.mktemp("lightning"), request.param)
    job.train("--cpus 3")
    return job


def test_three_devices_equal_lightnings_trainer_in_weights_and_logged_values(trained):
    assert_equals_lightning(trained)


def test_a_resume_in_mid_epoch_keeps_the_schedules_and_the_epochs_values(trained, tmp_path):
    job = trained.copy_as_of(7, tmp_path)
    job.train("--cpus 1 --max-samples 5")
    assert_equals_lightning(job)


def test_a_finished_run_with_no_validation_takes_more_epochs(tmp_path):
    job = make_job(tmp_path, "WithoutValidation")
    job.train("--cpus 1 epochs=2")
    job.train("--cpus 1 --max-samples 5")
    assert_equals_lightning(job)


@pytest.mark.parametrize("trained", ["WithMetricObjects"], indirect=True)
def test_the_export_opens_with_load_from_checkpoint(trained):
    expected, _ = fit_with_lightning("WithMetricObjects")
    trained.gradsum("export", "run", "saved", "--with-task")
    loaded = type(expected).load_from_checkpoint(trained.folder / "saved/model.ckpt")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
    assert loaded.hparams == expected.hparams


MODULE = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(1, 1)
    def training_step(self, batch, batch_idx):
        return self.line(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
class Changed(Module):
    {}
class Wrapped(gradsum.lightning.Task):
    def model(self): return Changed()
    def dataset(self, split): return torch.ones(8, 1)
"""


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            "def __init__(self): super().__init__(); self.automatic_optimization = False",
            "automatic_optimization",
        ),
        ("def backward(self, loss): pass", "Changed defines backward"),
        ("def configure_callbacks(self): pass", "configure_callbacks"),
        ("def training_step(self, dataloader_iter): pass", "dataloader_iter"),
        ("def training_step(self, batch): return {'cost': 1}", 'no "loss"'),
        ("def on_train_batch_start(self, batch, i): return -1", "on_train_batch_start"),
        ("def on_train_start(self): self.trainer.profiler", "self.trainer.profiler"),
        ("def on_train_start(self): self.trainer.datamodule", "self.datamodule"),
        ("def on_train_start(self): self.logger.experiment", "self.logger.experiment"),
        ("def on_train_start(self): self.log('x', torch.ones(2))", r'self.log\("x"\)'),
        ("def configure_optimizers(self): return torch.optim.LBFGS(self.parameters())", "LBFGS"),
        (
            "def configure_optimizers(self): return [Module.configure_optimizers(self)] * 2",
            "several",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(make_workload, change, named):
    prelude = MODULE.format(change)
    with pytest.raises(InputError, match=named):
        workload = make_workload(task="case.py:Wrapped", prelude=prelude)
        workload.update.configure()
        workload.step(workload.data.take(request_for(0, 1)), False)


@pytest.mark.parametrize(
    ("start", "change"),
    [
        ("0", "self.kept = max(self.kept, 1)"),
        ("torch.zeros(2)", "self.kept[0] += 1"),
        ("torch.zeros(0)", "self.kept = torch.cat([self.kept, batch[0]])"),
        ("dict(total=0)", "self.kept['total'] += 1"),
        ("Items(0)", "self.kept.get += 1"),
    ],
)
def test_what_validation_adds_up_in_another_way_is_named(make_workload, start, change):
    hooks = f"""def on_validation_epoch_start(self): self.kept = {start}
    def validation_step(self, batch): {change}"""
    workload = make_workload(task="case.py:Wrapped", prelude=MODULE.format(hooks))
    with pytest.raises(InputError, match=r"validation_step changes self\.kept"):
        workload.step(workload.data.take(request_for(0, 1, split="eval")), False)
