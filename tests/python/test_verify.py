"""gradsum verify, and the check that precedes training."""

import json
import re
from pathlib import Path

import pytest

from forked import Job

TASKS = Path(__file__).with_name("verify_tasks.py")
SGD = {"name": "sgd", "lr": 0.1}
CAUSES = ["hidden divisor", "no sum over samples", "couples samples", "batch size baked"]


def gradsum(command: str, folder: Path, task: str, *flags: str) -> tuple[int, str]:
    job = Job(folder, f"{TASKS}:{task}", batch_size=16, steps=1, shuffle=True, optimizer=SGD)
    with job.start("gradsum", command, job.file, *flags) as process:
        process.finish(0, 1, 2)
    return process.popen.returncode, process.log + process.output


def train(folder: Path, task: str, *flags: str, cpus: int = 2) -> tuple[int, str]:
    out = str(folder / f"run{cpus}")
    return gradsum("train", folder, task, "--out", out, "--cpus", str(cpus), *flags)


def steps_of(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("task", ["Correct", "AlwaysDropping", "HalfBackbone precision=bf16"])
def test_a_correct_task_passes(tmp_path: Path, task: str) -> None:
    code, report = gradsum("verify", tmp_path, *task.split())
    assert code == 0, report
    assert "changes no loss, no metric and no gradient" in report


def test_draws_in_the_step_and_in_collate_are_judged(tmp_path: Path) -> None:
    code, report = gradsum("verify", tmp_path, "Noisy")
    assert code == 0, report
    for name in ("always", "rarely", "masked"):
        assert re.search(f"{name} .* ok", report), report


@pytest.mark.parametrize(
    ("task", "first", "cause"),
    [
        ("IgnoredLabels", 'loss "tokens"', "hidden divisor"),
        ("ClampedCount", 'loss "rare"', "no sum over samples"),
        ("CentredByHand", 'loss "loss"', "couples samples"),
        ("Contrastive", 'loss "as_mean"', "couples samples"),
        ("ConditionalNorm", "not all parts call BatchNorm", None),
        ("CoupledInBackward", 'gradient of "0.weight"', "couples samples"),
        ("DividedByConstant", 'loss "loss"', "batch size baked"),
        ("ReshapedToConstant", "is invalid for input", "batch size baked"),
        ("WrongCounts", "count of 6", None),
    ],
)
def test_a_fault_is_named_with_its_cause(
    tmp_path: Path, task: str, first: str, cause: str | None
) -> None:
    code, report = gradsum("verify", tmp_path, task)
    assert code == 1, report
    assert first in report
    assert [named for named in CAUSES if named in report] == ([cause] if cause else []), report


@pytest.mark.parametrize(
    ("task", "expected_code", "expected"),
    [
        ("Contrastive", 0, "add up as they should"),
        ("Noisy", 0, "add up as they should"),
        ("IgnoredLabels", 1, "hidden divisor"),
        ("OwnGenerator", 1, "generator of its own"),
        ("WrongCounts", 1, "count of 2"),
    ],
)
def test_groups_need_only_be_independent_of_each_other(
    tmp_path: Path, task: str, expected_code: int, expected: str
) -> None:
    code, report = gradsum("verify", tmp_path, task, "group_size=4")
    assert code == expected_code, report
    assert expected in report


@pytest.mark.parametrize(
    "task",
    [
        "IgnoredLabels",
        pytest.param("IgnoredInTrainingOnly", marks=pytest.mark.long),
        pytest.param("IgnoredInAuxiliaryLoss", marks=pytest.mark.long),
        pytest.param("IgnoredWithNoise", marks=pytest.mark.long),
        pytest.param("IgnoredWithZeroHead", marks=pytest.mark.long),
        pytest.param("IgnoredWithOwnGradient", marks=pytest.mark.long),
        pytest.param("IgnoredInHalf precision=bf16", marks=pytest.mark.long),
        pytest.param("MaskedInCollate", marks=pytest.mark.long),
    ],
)
def test_training_stops_at_a_scalar_loss_with_a_hidden_divisor(tmp_path: Path, task: str) -> None:
    code, log = train(tmp_path, *task.split())
    assert code == 2, log
    assert "gradsum.Mean" in log


@pytest.mark.long
@pytest.mark.parametrize("task", ["Noisy", "Faint", "Contrastive group_size=4"])
def test_training_takes_a_sound_task_without_a_warning(tmp_path: Path, task: str) -> None:
    code, log = train(tmp_path, *task.split(), "steps=2")
    assert code == 0, log
    assert "warning" not in log


@pytest.mark.long
def test_the_check_leaves_the_weights_as_they_were(tmp_path: Path) -> None:
    for cpus in (1, 2):
        code, log = train(tmp_path, "ZeroHead", "steps=2", cpus=cpus)
        assert code == 0, log
        assert "warning" not in log
    for whole, split in zip(steps_of(tmp_path / "run1"), steps_of(tmp_path / "run2"), strict=True):
        for key in ("loss", "grad_norm"):
            assert split[key] == pytest.approx(whole[key], rel=1e-5)


@pytest.mark.long
def test_dropout_is_back_after_the_check(tmp_path: Path) -> None:
    code, log = train(tmp_path, "AlwaysDropping")
    assert code == 0, log
    assert "warning" not in log
    assert steps_of(tmp_path / "run2")[0]["metric/kept"] == pytest.approx(0.5, abs=0.1)
