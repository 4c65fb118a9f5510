"""The classify task's ResNets and image folders, against torchvision's."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torchvision import datasets, models, transforms

BIN = Path(os.environ.get("GRADSUM_BIN", Path(__file__).parents[2] / "build" / "bin"))
RESNETS = [
    "resnet18",
    *(pytest.param(name, marks=pytest.mark.long) for name in ("resnet34", "resnet50")),
]
CLASSES = ["Zebra", "ant", "bee"]
IMAGE_SIZE = 56
BATCH_SIZE = 9
# Height and width: wide, tall, and smaller than the crop.
SIZES = [(70, 101), (150, 83), (31, 40)]


def write_images(folder: Path, per_class: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            # Each image has its own tint, so that a share's statistics are not the batch's.
            noise = random.integers(128, size=(*SIZES[i % len(SIZES)], 3))
            pixels = (noise + random.integers(128, size=3)).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{i}.png")


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    write_images(tmp_path / "data" / "train", per_class=6, seed=0)
    write_images(tmp_path / "data" / "val", per_class=3, seed=1)
    return tmp_path


def batches(split: Path) -> torch.utils.data.DataLoader:
    transform = transforms.Compose(
        [
            transforms.Resize(64),
            transforms.CenterCrop(IMAGE_SIZE),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    return torch.utils.data.DataLoader(datasets.ImageFolder(split, transform), BATCH_SIZE)


def write_job(folder: Path, args: dict, **settings: object) -> Path:
    job = {
        "task": "classify",
        "args": {"data": "data", "image_size": IMAGE_SIZE, "augment": False, **args},
        "batch_size": BATCH_SIZE,
        "steps": 1,
        "shuffle": False,
        "optimizer": {"name": "sgd", "lr": 0},
        **settings,
    }
    path = folder / "job.yaml"
    path.write_text(json.dumps(job))
    return path


def gradsum(*args: object, exit_code: int = 0) -> subprocess.CompletedProcess[str]:
    command = [BIN / "gradsum", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == exit_code, result.stderr
    return result


@pytest.mark.parametrize("name", RESNETS)
def test_evaluates_torchvisions_weights_to_the_same_loss(folder: Path, name: str) -> None:
    torch.manual_seed(1)
    model = models.get_model(name)
    [(images, labels)] = batches(folder / "data" / "val")
    with torch.no_grad():
        # Fresh BatchNorm layers are all alike, which would hide two that are mixed up.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(std=0.2)
                layer.momentum = None
        model(images)
        expected = F.cross_entropy(model.eval()(images), labels).item()
    torch.save(model.state_dict(), folder / "weights.pt")

    job = write_job(folder, {"model": name, "classes": 1000})
    result = gradsum("eval", job, "--weights", folder / "weights.pt", "--cpus", 1)

    record = json.loads(result.stdout)
    assert record["samples"] == len(labels)
    assert record["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", RESNETS)
def test_starts_from_torchvisions_weights_for_the_same_seed(folder: Path, name: str) -> None:
    job = write_job(folder, {"model": name}, seed=7)
    gradsum("train", job, "--out", folder / "run", "--cpus", 1)

    torch.manual_seed(7)
    model = models.get_model(name, num_classes=len(CLASSES))
    weights = load_file(folder / "run" / "model.safetensors")
    assert weights.keys() == model.state_dict().keys()
    for key, parameter in model.named_parameters():
        torch.testing.assert_close(weights[key], parameter, msg=key)


@pytest.mark.long
def test_two_workers_of_two_devices_train_as_a_plain_loop_does(folder: Path) -> None:
    # With most seeds some late ReLU's input is so near 0 that a processor's rounding flips it,
    # which moves the result by several percent. With this one, perturbed runs stay within 1%.
    torch.manual_seed(4)
    model = models.resnet18(num_classes=len(CLASSES))
    torch.save(model.state_dict(), folder / "start.pt")
    model.double()
    sgd = {"lr": 0.001, "momentum": 0.9}
    optimizer = torch.optim.SGD(model.parameters(), **sgd)
    losses = []
    for images, labels in batches(folder / "data" / "train"):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images.double()), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    job = write_job(
        folder, {"model": "resnet18"}, steps=2, init="start.pt", optimizer={"name": "sgd", **sgd}
    )
    gradsum("train", job, "--out", folder / "run", "--workers", 2, "--cpus", 2)

    records = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    steps = [record for record in records if record["split"] == "train"]
    assert [step["workers"] for step in steps] == [2, 2]
    assert [step["loss"] for step in steps] == pytest.approx(losses, rel=1e-4)
    start = torch.load(folder / "start.pt")
    weights = load_file(folder / "run" / "model.safetensors")
    for key, expected in model.state_dict().items():
        # Relative to the change, which is tiny beside the weights themselves.
        change = (expected - start[key]).double().norm()
        assert (weights[key] - expected).double().norm() <= 0.02 * change, key


@pytest.mark.long
def test_a_truncated_image_ends_the_job_with_its_path(folder: Path) -> None:
    image = folder / "data" / "train" / "ant" / "1.png"
    image.write_bytes(image.read_bytes()[:1000])
    job = write_job(folder, {"model": "cnn"})
    result = gradsum("train", job, "--out", folder / "run", "--cpus", 2, exit_code=2)
    assert "data/train/ant/1.png: damaged or truncated" in result.stderr
