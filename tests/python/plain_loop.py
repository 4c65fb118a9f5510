"""The reference: a job trained in this process by an ordinary PyTorch loop.

It takes the model and samples from the task, but the loss from the task's `plain_loss`, which is
written for a whole batch and uses nothing of gradsum.
"""

import importlib
import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

RTOL, ATOL = 2e-4, 2e-5
OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_LOSS_SCALE = 65536.0


@dataclass
class PlainRun:
    steps: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)
    state: dict = field(default_factory=dict)


def make_task(settings):
    file, name = settings["task"].rsplit(":", 1)
    task_class = getattr(importlib.import_module(f"tasks.{Path(file).stem}"), name)
    return task_class(**settings.get("args", {}))


def make_optimizer(task, model, settings):
    """Return it and its scheduler."""
    if settings is None:
        return task.plain_optimizer(model)
    options = dict(settings)
    optimizer = OPTIMIZERS[options.pop("name")](model.parameters(), **options)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, task.lr_factor)


def forward_in_groups(model, settings, inputs):
    """Each group has its own statistics, and the buffers become the groups' weighted mean."""
    groups = inputs.tensor_split(math.ceil(len(inputs) / settings["group_size"]))
    half = HALF_TYPES.get(settings.get("precision"))
    outputs, buffers = [], []
    for group in groups:
        buffers.append({name: buffer.clone() for name, buffer in model.named_buffers()})
        with torch.autocast(inputs.device.type, half, enabled=half is not None):
            outputs.append(torch.func.functional_call(model, buffers[-1], group))
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point():
            parts = (len(group) * own[name] for group, own in zip(groups, buffers, strict=True))
            buffer.copy_(sum(parts) / len(inputs))
        else:
            buffer.copy_(buffers[0][name])
    return torch.cat(outputs)


def backward(model, compute_loss, scale):
    """Return the loss and the gradient's norm."""
    model.zero_grad()
    loss = compute_loss()
    (loss * scale).backward()
    gradients = [p.grad.div_(scale) for p in model.parameters() if p.grad is not None]
    return loss.item(), math.hypot(*(gradient.double().norm().item() for gradient in gradients))


def evaluate(task, model):
    samples = list(task.dataset("eval"))
    with torch.no_grad():
        return {"samples": len(samples), **task.plain_evaluation(model.eval(), samples)}


def in_batches(samples, size, drop_last=False):
    end = len(samples) - len(samples) % size if drop_last else len(samples)
    return [samples[start : start + size] for start in range(0, end, size)]


def epochs_of(task, settings):
    """Yield each epoch's batches. A task whose epochs differ gives them as `plain_epochs`."""
    if hasattr(task, "plain_epochs"):
        yield from task.plain_epochs(settings)
        return
    samples = list(task.dataset("train"))
    for _ in range(settings["epochs"]):
        yield in_batches(samples, settings["batch_size"], settings.get("drop_last"))


def train_plainly(settings, initial_state=None, device="cpu", evaluates=True):
    task = make_task(settings)
    torch.manual_seed(settings.get("seed", 0))
    model, run = task.model().to(device), PlainRun()
    model.load_state_dict(initial_state or {}, strict=False)
    optimizer, schedule = make_optimizer(task, model, settings["optimizer"])
    forward = partial(forward_in_groups, model, settings) if "group_size" in settings else model
    scaled = settings.get("precision") == "fp16"
    scale = FIRST_LOSS_SCALE if scaled else 1.0

    modes = {module: module.training for module in model.modules()}
    for batches in epochs_of(task, settings):
        model.train()
        for module, training in modes.items():
            module.training = training
        for batch in tree_map_only(torch.Tensor, lambda t: t.to(device), batches):
            compute_loss = partial(task.plain_loss, forward, batch)
            loss, norm = backward(model, compute_loss, scale)
            while scaled and not math.isfinite(norm) and scale > 1 / FIRST_LOSS_SCALE:
                scale /= 2
                loss, norm = backward(model, compute_loss, scale)
            if not math.isfinite(loss):
                run.steps.append({"skipped": True})
                continue
            record = {"loss": loss, "grad_norm": norm, "samples": len(batch)}
            record |= getattr(task, "plain_metrics", lambda _: {})(batch)
            run.steps.append(record | ({"loss_scale": scale} if scaled else {}))
            if "clip_grad_norm" in settings:
                torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip_grad_norm"])
            optimizer.step()
            schedule.step()
        if evaluates and hasattr(task, "plain_evaluation") and task.dataset("eval") is not None:
            run.evaluations.append(evaluate(task, model))
    run.state = model.cpu().state_dict()
    return run


def assert_record(record, expected):
    got = {key: record.get(key) for key in expected}
    assert got == pytest.approx(expected, rel=RTOL, abs=ATOL), record
    assert all(got[key] == value for key, value in expected.items() if type(value) is int), record


def assert_same_state(got, expected):
    torch.testing.assert_close(dict(got), dict(expected), rtol=RTOL, atol=ATOL)


def assert_equals_plain_loop(job, initial_state=None, device="cpu"):
    plain = train_plainly(job.settings, initial_state, device)
    for record, expected in zip(job.records("eval"), plain.evaluations, strict=True):
        assert_record(record, expected)
    assert_steps_equal_plain_loop(job, plain)


def assert_steps_equal_plain_loop(job, plain=None):
    """Evaluation is left out."""
    plain = plain or train_plainly(job.settings, evaluates=False)
    steps = job.records("train")
    assert [record["step"] for record in steps] == list(range(1, len(plain.steps) + 1))
    for record, expected in zip(steps, plain.steps, strict=True):
        assert_record(record, expected)
    assert_same_state(load_file(job.out / "model.safetensors"), plain.state)
