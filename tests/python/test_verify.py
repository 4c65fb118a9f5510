"""gradsum verify, and the check of scalar losses that precedes training."""

import json
import os
import subprocess
from pathlib import Path

import pytest

GRADSUM = Path(os.environ.get("GRADSUM_BIN", Path(__file__).parents[2] / "build/bin")) / "gradsum"
TASKS = Path(__file__).with_name("verify_tasks.py")
CAUSES = ["hidden divisor", "no sum over samples", "couples samples", "batch size baked"]


def gradsum(command: str, folder: Path, task: str, *flags: str) -> tuple[int, str]:
    job = folder / "job.yaml"
    settings = {"task": f"{TASKS}:{task}", "batch_size": 16, "steps": 1}
    job.write_text(json.dumps({**settings, "optimizer": {"name": "sgd", "lr": 0.1}}))
    result = subprocess.run(
        [GRADSUM, command, job, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    return result.returncode, result.stdout


def train_split(folder: Path, task: str) -> tuple[int, str]:
    return gradsum("train", folder, task, "--out", str(folder / "run"), "--cpus", "2")


def test_a_correct_task_passes_in_spite_of_dropout_and_batch_norm(tmp_path: Path) -> None:
    code, report = gradsum("verify", tmp_path, "Correct")
    assert code == 0, report
    assert "changes no loss and no gradient" in report


def test_random_losses_are_named_and_the_rest_are_judged(tmp_path: Path) -> None:
    code, report = gradsum("verify", tmp_path, "Noisy")
    assert code == 0, report
    for name in ("always", "rarely", "masked"):
        assert f'loss "{name}" could not be judged' in report
    assert 'loss "plain"' not in report


@pytest.mark.parametrize(
    ("task", "first", "cause"),
    [
        ("IgnoredLabels", 'loss "tokens"', "hidden divisor"),
        ("ClampedCount", 'loss "rare"', "no sum over samples"),
        ("CentredByHand", 'loss "loss"', "couples samples"),
        ("CoupledInBackward", 'gradient of "0.weight"', "couples samples"),
        ("DividedByConstant", 'loss "loss"', "batch size baked"),
        ("ReshapedToConstant", "is invalid for input", "batch size baked"),
        ("WrongCounts", "count of 17", None),
    ],
)
def test_a_fault_is_named_with_its_cause(
    tmp_path: Path, task: str, first: str, cause: str | None
) -> None:
    code, report = gradsum("verify", tmp_path, task)
    assert code == 1, report
    assert first in report
    assert [named for named in CAUSES if named in report] == ([cause] if cause else []), report


def test_training_stops_at_a_scalar_loss_with_a_hidden_divisor(tmp_path: Path) -> None:
    code, log = train_split(tmp_path, "IgnoredLabels")
    assert code == 2, log
    assert '"tokens": gradsum.Mean(' in log


def test_training_accepts_random_scalar_losses(tmp_path: Path) -> None:
    code, log = train_split(tmp_path, "Noisy")
    assert code == 0, log
