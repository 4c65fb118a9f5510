"""`init`, eval and export on what transformers, PEFT, Lightning and research code save."""

import argparse
import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from forked import Job
from plain_loop import assert_steps_equal_plain_loop, make_task, train_plainly

pytestmark = pytest.mark.long

ONE = "--cpus 1 --threads 1"


def make_job(folder, task="operations.py:Line", **settings):
    return Job(folder, task, **{"batch_size": 6, "epochs": 1, **settings})


def other_model(job):
    """The job's model, with weights that the job would not start from by itself."""
    torch.manual_seed(7)
    return make_task(job.settings).model()


def train_with(job, init, exit_code=0):
    flags = ["--out", "run", *ONE.split(), f"init={init}"]
    return job.gradsum("train", job.file, *flags, exit_code=exit_code).log


def advice_for(job, init):
    return re.search(r"init: (\{.*\})", train_with(job, init, exit_code=2))[1]


def assert_starts_from(job, state):
    assert_steps_equal_plain_loop(job, train_plainly(job.settings, state, evaluates=False))


def evaluate(job, weights):
    return json.loads(job.gradsum("eval", job.file, "--weights", weights).output)["loss"]


def save_pickled_shards(model, folder):
    """As transformers 4 did. Version 5 writes only safetensors."""
    from huggingface_hub import save_torch_state_dict

    folder.mkdir()
    save_torch_state_dict(model.state_dict(), folder, safe_serialization=False, max_shard_size=9000)


@pytest.mark.parametrize(
    ("init", "dtype"),
    [
        ("whole", torch.float16),
        ("sharded", torch.bfloat16),
        ("pickled/pytorch_model.bin.index.json", torch.float32),
        ("base", torch.float32),
    ],
)
def test_a_folder_from_transformers_is_loaded_with_its_tied_head(tmp_path, init, dtype):
    job = make_job(tmp_path, "gpt2.py:Gpt2")
    model = other_model(job).to(dtype)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size=4000)
    model.transformer.save_pretrained(tmp_path / "base")
    save_pickled_shards(model, tmp_path / "pickled")
    assert "lm_head.weight" not in load_file(tmp_path / "whole/model.safetensors")
    assert "unexpected" not in train_with(job, init)
    assert_starts_from(job, model.state_dict())


def test_shards_are_exported_and_evaluated_together_and_all_belong_to_the_run(tmp_path):
    from huggingface_hub import save_torch_model

    job = make_job(tmp_path, init="hub")
    model = other_model(job)
    (tmp_path / "hub").mkdir()
    save_torch_model(model, tmp_path / "hub", max_shard_size=64)
    *_, last = sorted(tmp_path.glob("hub/*-of-*"))
    job.gradsum("export", "hub", "whole.pt")
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt"), model.state_dict())
    assert evaluate(job, "hub") == evaluate(job, "whole.pt")
    assert f"Name the folder, {last.parent}" in train_with(job, last, exit_code=2)

    job.train(ONE)
    last.write_bytes(last.read_bytes()[:-4] + bytes(4))
    assert "--allow-change init" in job.train(f"{ONE} epochs=2", exit_code=2).log


def test_eval_allows_extra_names_only_in_a_folder_from_transformers(tmp_path):
    job = make_job(tmp_path)
    state = other_model(job).state_dict()
    torch.save(state, tmp_path / "clean.pt")
    (tmp_path / "hub").mkdir()
    torch.save(state | {"mask": torch.ones(2)}, tmp_path / "hub/pytorch_model.bin")
    assert "(mask)" in job.gradsum("eval", job.file, "--weights", "hub", exit_code=2).log
    (tmp_path / "hub/config.json").write_text("{}")
    assert evaluate(job, "hub") == evaluate(job, "clean.pt")


def test_a_peft_adapter_is_loaded_onto_the_tasks_base_model(tmp_path):
    job = make_job(tmp_path, "gpt2_lora.py:Gpt2Lora")
    torch.manual_seed(0)
    model = make_task(job.settings).model()
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.uniform_(parameter, 0.1, 0.3)
    model.save_pretrained(tmp_path / "adapter")
    assert "unexpected" not in train_with(job, "adapter")
    assert_starts_from(job, model.state_dict())


def fit_with_lightning(model, file):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.model = model

        def training_step(self, batch):
            return self.model.head(self.model.body(batch)).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.options["lr"])
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, default_root_dir=file.parent
    )
    trainer.fit(Module({"lr": 0.1}), torch.utils.data.DataLoader(torch.randn(4, 4), 2))
    trainer.save_checkpoint(file)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_loads_with_the_advised_prefix(tmp_path):
    job = make_job(tmp_path)
    model = other_model(job)
    fit_with_lightning(model, tmp_path / "last.ckpt")
    line = advice_for(job, "last.ckpt")
    assert line == '{path: "last.ckpt", prefix: "model."}'
    train_with(job, line)
    assert_starts_from(job, model.state_dict())
    torch.save(model.state_dict(), tmp_path / "clean.pt")
    assert evaluate(job, "last.ckpt") == evaluate(job, "clean.pt")


def test_an_openmmlab_checkpoint_loads_with_the_advised_prefix_and_skip(tmp_path):
    job = make_job(tmp_path)
    body = other_model(job).body
    backbone = nn.ModuleDict({"body": body})
    detector = nn.ModuleDict({"backbone": backbone, "bbox_head": nn.Linear(4, 9)})
    meta = {"epoch": 12, "CLASSES": ("cat", "dog"), "cfg": argparse.Namespace(lr=0.02)}
    checkpoint = {"meta": meta, "state_dict": detector.state_dict()}
    torch.save(checkpoint, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    line = advice_for(job, advice_for(job, "a.pth"))
    assert line == '{path: "a.pth", prefix: "backbone.", skip: ["head.*"]}'
    train_with(job, line)
    assert_starts_from(job, backbone.state_dict())


def test_the_errors_lead_to_a_key_and_to_skipping_a_head_of_another_shape(tmp_path):
    job = make_job(tmp_path)
    ema = nn.ModuleDict({"body": other_model(job).body, "head": nn.Linear(4, 9)}).state_dict()
    params = {name: tensor + 1 for name, tensor in ema.items()}
    torch.save({"params": params, "params_ema": ema}, tmp_path / "a.pth")
    assert "(params, params_ema)" in train_with(job, "a.pth", exit_code=2)
    line = advice_for(job, "{path: a.pth, key: params_ema}")
    assert line == '{path: "a.pth", key: "params_ema", skip: ["head.*"]}'
    train_with(job, line)
    assert_starts_from(job, {name: ema[name] for name in ("body.weight", "body.bias")})
