"""Whole runs of tasks with their own optimizers and hooks, against a plain PyTorch loop."""

import pytest
import torch
from safetensors.torch import load_file

import processes
from forked import Job
from marks import long
from plain_loop import assert_record, assert_same_state, make_task

BATCH_SIZE, STEPS_PER_EPOCH = 7, 3
EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep": 9}}


def recipe(folder, name, job_class=Job, **settings):
    defaults = {"batch_size": BATCH_SIZE, "epochs": 3, "optimizer": None}
    return job_class(folder, f"recipes.py:{name}", **(defaults | settings))


def train_plainly(settings):
    """Return the final state and each step's loss."""
    task, losses = make_task(settings), []
    model, (x, y) = task.model(), task.dataset("train").tensors
    batches = settings["epochs"] * list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))
    optimizers = task.plain_optimizers(model, len(batches))
    for batch in batches:
        model.zero_grad()
        loss = task.loss_at(model, batch, len(losses)).mean()
        loss.backward()
        losses.append(loss.item())
        with torch.no_grad():
            if "clip_grad_norm" in settings:
                # torch would scale a gradient twice if two parameters share its memory.
                for parameter in model.parameters():
                    parameter.grad = None if parameter.grad is None else parameter.grad.clone()
                torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip_grad_norm"])
            for optimizer in optimizers:
                optimizer.step()
            task.plain_after_update(model, len(losses))
            if (
                "evaluation" in settings
                and len(losses) % settings["evaluation"]["every_steps"] == 0
            ):
                errors = task.loss_at(model, task.dataset("eval").tensors, len(losses))
                if task.has_stalled(errors.mean().item()):
                    break
    return model.state_dict(), losses


def assert_equals_plain_loop(job):
    state, losses = train_plainly(job.settings)
    for record, loss in zip(job.records("train"), losses, strict=True):
        assert_record(record, {"loss": loss})
    assert_same_state(load_file(job.out / "model.safetensors"), state)


@pytest.mark.parametrize("layout", [long("--cpus 3"), "--workers 2 --cpus 1 --shards 2"])
def test_two_optimizers_with_a_schedule_clipping_and_averaged_weights(tmp_path, layout):
    job = recipe(tmp_path, "Averaging", clip_grad_norm=0.7)
    job.train_apart(layout)
    assert_equals_plain_loop(job)


def test_optimizers_take_turns(tmp_path):
    job = recipe(tmp_path, "TakingTurns")
    job.train_apart("--workers 2 --cpus 1")
    assert_equals_plain_loop(job)


def test_a_plateau_lowers_the_rate_and_then_stops_the_job(tmp_path):
    job = recipe(tmp_path, "Plateau", epochs=20, evaluation={"every_steps": 2})
    job.train_apart("--workers 2 --cpus 1")
    assert_equals_plain_loop(job)
    steps = job.records("train")
    assert len(steps) < 20 * STEPS_PER_EPOCH
    assert [steps[0]["lr"], steps[-1]["lr"]] == pytest.approx([0.05, 0.025])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("HomeMade", {}),
        long("KeepingGradients", {}),
        long("WritingThroughNumPy", {"clip_grad_norm": 0.7}),
        ("OnTheJobsOptimizer", {"optimizer": {"name": "adam", "lr": 0.05}, "clip_grad_norm": 0.7}),
    ],
)
def test_a_resumed_run_has_all_the_state(tmp_path, name, settings):
    job = recipe(tmp_path / "first", name, **settings, **EVERY_STEP)
    job.train_apart("--workers 2 --cpus 1 --max-samples 2")
    assert_equals_plain_loop(job)
    resumed = job.copy_as_of(5, tmp_path / "resumed")
    resumed.train("--cpus 1")
    assert_equals_plain_loop(resumed)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Unfreezing", {}),
        ("ClampingLater", {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9}}),
    ],
)
def test_a_job_that_needs_another_layout_in_mid_run_restarts_itself(tmp_path, name, settings):
    job = recipe(tmp_path, name, processes.Job, **settings)
    assert "restarts from it" in job.train("--cpus 2").log
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "flags", "text"),
    [
        ("LeadersAverage", "--workers 2", "checkpointed"),
        ("LeadersModes", "--workers 2", "eval mode"),
        ("Curriculum", "--loaders 1", "loader processes don't run the hooks"),
        ("ChangingTheDataset", "", '"is_noisy"'),
    ],
)
def test_a_hook_whose_effect_would_not_reach_everywhere_stops_the_job(tmp_path, name, flags, text):
    assert text in recipe(tmp_path, name).train_apart(f"--cpus 1 {flags}", exit_code=2).log


@pytest.mark.long
@pytest.mark.parametrize(("name", "late_by"), [("DefaultCollate", 1), ("CurriculumInCollate", 0)])
def test_a_batch_is_made_before_the_update_only_if_no_hook_could_change_it(tmp_path, name, late_by):
    job = recipe(tmp_path, name, verify=False)
    job.train("--cpus 1 --loaders 1")
    assert {record["metric/late_by"] for record in job.records("train")[1:]} == {late_by}


@pytest.mark.long
def test_progress_in_hooks_in_step_and_in_loaders(tmp_path):
    job = recipe(tmp_path, "Observing")
    job.train_apart("--workers 2 --cpus 1 --loaders 1")
    for done, record in enumerate(job.records("train")):
        seen = {"step": done, "data_step": done, "data_epoch": done // STEPS_PER_EPOCH}
        assert_record(record, {f"metric/{name}": value for name, value in seen.items()})
    lines = [f"{step} {step // STEPS_PER_EPOCH} 3 9 {step}" for step in range(1, 10)]
    assert (tmp_path / "seen").read_text().splitlines() == lines


@pytest.mark.parametrize(
    ("name", "settings", "text"),
    [
        ("UnnamedScheduler", {}, 'checkpointed = ("schedule",)'),
        ("UnnamedAverage", {}, 'checkpointed = ("average",)'),
        ("Recipe", {"optimizer": {"name": "sgd", "lr": 0.1}}, "configure_optimizers"),
    ],
)
def test_a_mistake_ends_the_job_at_its_start(tmp_path, name, settings, text):
    assert text in recipe(tmp_path, name, **settings).train("--cpus 1", exit_code=2).log
