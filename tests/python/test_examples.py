"""Trains each example. tests/package has the C++ one, and test_train_function.py the notebook."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from processes import BIN, DEADLINE_SECONDS

pytestmark = pytest.mark.long
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run_gradsum(*args):
    """Unlike processes.Job, this lets a task download its pretrained model."""
    result = subprocess.run(
        [BIN / "gradsum", *args], capture_output=True, text=True, timeout=2 * DEADLINE_SECONDS
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def train(tmp_path):
    def train(name, flags):
        job = EXAMPLES / (name if name.endswith(".yaml") else f"{name}/job.yaml")
        run_gradsum("train", job, "--out", tmp_path / "run", *flags.split())
        return list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))

    return train


def export(folder):
    run_gradsum("export", folder / "run", folder / "saved", "--with-task")
    return folder / "saved"


def test_every_example_is_named_in_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    others = {"README.md", "requirements.txt", "cpp_task"}
    names = {path.name for path in EXAMPLES.iterdir() if path.name[0] not in "._"} - others
    assert [name for name in names if f'{name}"' not in tests] == []


@pytest.mark.parametrize("job", ["fashion_mnist.yaml", "fashion_mnist_cnn.yaml"])
def test_the_built_in_classifiers_learn(train, job):
    assert train(job, "--cpus 2 steps=60 schedule=cosine")[-1]["metric/accuracy"] > 0.65


def test_detector_learns_on_two_devices(train):
    last = train("detector", "--cpus 2 epochs=1 args.eval_size=51")[-1]
    assert (last["split"], last["samples"]) == ("eval", 51)
    assert {"loss/centre", "loss/box", "loss/kind", "metric/boxes"} <= last.keys()
    assert last["metric/ap50"] > 0.5


def test_detector_does_not_depend_on_the_split():
    run_gradsum("verify", EXAMPLES / "detector/job.yaml")


def test_recommender_learns_on_two_shards(train):
    last = train("recommender", "--workers 2 --cpus 1 --shards 2 --chunk-size 1024 epochs=2")[-1]
    assert (last["split"], last["samples"]) == ("eval", 5000)
    assert last["metric/accuracy"] > 0.75


def test_the_gans_optimizers_take_turns_and_find_the_ring(train):
    records = train("gan", "--cpus 2 steps=1000")
    assert ["loss/critic" in record for record in records[:4]] == [True, False, True, False]
    assert records[-1]["metric/off_ring"] < 0.6


def test_the_averaged_classifier_learns_stops_early_and_saves_its_average(train, tmp_path):
    last = train("averaged_weights", "--cpus 2")[-1]
    assert last["step"] < 3000
    assert last["metric/accuracy"] > 0.9
    final = load_file(tmp_path / "run/model.safetensors")["average.0.weight"]
    assert torch.equal(torch.load(export(tmp_path) / "average.pt")["0.weight"], final)


def test_the_two_towers_find_each_others_halves(train):
    last = train("two_towers", "--cpus 2")[-1]
    assert (last["step"], last["samples"]) == (90, 10_000)
    assert last["metric/found"] > 0.05  # Chance is 0.001.


def test_the_byte_model_learns_from_its_stream(train):
    last = train("packed_stream", "--cpus 2")[-1]
    assert (last["split"], last["step"]) == ("eval", 300)
    assert last["loss"] < 3.3  # Chance is 5.5.


def test_the_lightning_module_learns(train):
    assert train("lightning_module", "--cpus 1")[-1]["metric/explained"] > 0.9


def test_the_resnet_is_fine_tuned_and_saved_for_timm(train, tmp_path):
    import timm

    last = train("finetune_resnet", "--cpus 1 steps=20 args.side=32 args.eval_size=200")[-1]
    assert last["metric/f1"] > 0.3  # Chance is 0.1.
    loaded = timm.create_model(f"local-dir:{export(tmp_path)}", pretrained=True)
    torch.testing.assert_close(loaded.state_dict(), load_file(tmp_path / "run/model.safetensors"))


def test_lora_lowers_the_loss_and_its_checkpoints_are_small(train, tmp_path):
    flags = "--cpus 1 steps=2 batch_size=3 evaluation.at_start=true checkpoint.every_steps=1"
    first, *_, last = train("lora", flags)
    assert last["loss"] < first["loss"]
    weights = load_file(tmp_path / "run/model.safetensors")
    adapter = sum(tensor.nbytes for name, tensor in weights.items() if "lora_" in name)
    checkpoint = tmp_path / "run/checkpoints/step-00000002"
    assert sum(file.stat().st_size for file in checkpoint.iterdir()) < 10 * adapter
