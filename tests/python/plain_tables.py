"""The references for tasks/tables.py: one device, a replay of an async run, and DiLoCo.

They use torch.optim and nn.Embedding, and nothing of gradsum.
"""

import copy
import math
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import plain_loop
from plain_loop import PlainRun, assert_record, assert_same_state, make_task

OPTIMIZERS = plain_loop.OPTIMIZERS | {
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "sparse_adam": torch.optim.SparseAdam,
}
ROW_SEED_USE = 5


def mix(values):
    """SplitMix64's output function, on an array of uint64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def starting_rows(seed, ids, dim, std):
    stream = mix(mix(np.array([seed], np.uint64)) ^ np.uint64(ROW_SEED_USE))
    row_seeds = mix(stream ^ np.array(ids, np.uint64))
    bits = mix(row_seeds[:, None] + np.arange(math.ceil(dim / 2), dtype=np.uint64))
    radii = std * np.sqrt(-2 * np.log(((bits >> np.uint64(40)) + 1) / 2**24))
    angles = 2 * np.pi * (bits & np.uint64(0xFFFFFF)) / 2**24
    pairs = np.stack([radii * np.cos(angles), radii * np.sin(angles)], 2)
    return torch.tensor(pairs.reshape(len(ids), -1)[:, :dim], dtype=torch.float32)


def draw_seed():
    return int(torch.randint(2**63 - 1, ()))


def plain_table(rows, dim, padding_idx=None, *, std=1.0):
    """The nn.Embedding that a gradsum.Embedding stands for."""
    weight = starting_rows(draw_seed(), range(rows), dim, std)
    if padding_idx is not None:
        weight[padding_idx] = 0
    return nn.Embedding.from_pretrained(weight, False, padding_idx, sparse=True)


def plain_model(settings):
    task = make_task(settings)
    torch.manual_seed(settings.get("seed", 0))
    return task.build(plain_table)


class Batch(NamedTuple):
    indices: torch.Tensor
    lr_factor: float
    is_evaluated: bool  # it is the last of an epoch or of the job


def evaluate(task, model):
    record = plain_loop.evaluate(task, model)
    model.train()
    return record


def batches_of(settings):
    task = make_task(settings)
    epoch = torch.tensor(task.dataset("train")).split(settings["batch_size"])
    steps = settings.get("steps") or settings["epochs"] * len(epoch)
    is_linear = {"constant": False, "linear": True}[settings.get("schedule", "constant")]
    return [
        Batch(
            epoch[step % len(epoch)],
            task.lr_factor(step) * (1 - step / steps if is_linear else 1),
            (step + 1) % len(epoch) == 0 or step + 1 == steps,
        )
        for step in range(steps)
    ]


def optimizer_for(name, parameter, settings):
    base = dict(settings)
    matches = (group for group in base.pop("groups", []) if fnmatchcase(name, group["match"]))
    group = {key: value for key, value in next(matches, {}).items() if key != "match"}
    options = base | group if group.get("name", base["name"]) == base["name"] else group
    return OPTIMIZERS[options.pop("name")]([parameter], **options)


class Replica:
    """A model, and an optimizer for each of its trained parameters."""

    def __init__(self, settings, model):
        self.task, self.model = make_task(settings), model
        self.limit = settings.get("clip_grad_norm", math.inf)
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizers = [optimizer_for(*n, settings["optimizer"]) for n in self.trained.items()]

    def backward(self, indices):
        """Return the loss's total and count, and the gradient's norm."""
        self.model.zero_grad()
        total, count = self.task.total_and_count(self.model, indices)
        (total / count).backward()
        norms = (gradient.to_dense().double().norm().item() for gradient in self.gradients())
        return total.item(), count.item(), math.hypot(*norms)

    def gradients(self):
        return [p.grad for p in self.trained.values() if p.grad is not None]

    def update(self, norm, lr_factor):
        # As clip_grad_norm_, which takes no sparse gradient.
        for parameter in self.trained.values():
            if parameter.grad is not None:
                parameter.grad = parameter.grad * min(1, self.limit / (norm + 1e-6))
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * lr_factor
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def train_on_one_device(settings, initial_state=None, order=None):
    """`order` has each step's batch number and staleness, and by default is synchronous."""
    batches, run = batches_of(settings), PlainRun()
    replica = Replica(settings, plain_model(settings))
    model = replica.model
    if initial_state:
        model.load_state_dict(initial_state)
    versions = [snapshot(model)]
    for step, (number, staleness) in enumerate(order or [(n + 1, 0) for n in range(len(batches))]):
        batch = batches[number - 1]
        model.load_state_dict(versions[step - staleness])
        total, count, norm = replica.backward(batch.indices)
        model.load_state_dict(versions[step])
        if math.isfinite(norm):
            replica.update(norm, batch.lr_factor)
        run.steps.append({"loss": total / count, "grad_norm": norm, "samples": len(batch.indices)})
        versions.append(snapshot(model))
        if batches[step].is_evaluated:
            run.evaluations.append(evaluate(replica.task, model))
    run.state = model.state_dict()
    return run


def rounds_of(settings):
    batches = []
    for batch in batches_of(settings):
        batches.append(batch)
        if batch.is_evaluated or len(batches) == settings["consistency"]["steps"]:
            yield batches
            batches = []


def train_round(replicas, devices, batches):
    """Return the batches' records, and how many samples each replica took."""
    records, samples = [], [0] * len(replicas)
    for batch in batches:
        parts, size = batch.indices.tensor_split(len(replicas) * devices), len(batch.indices)
        totals = counts = mean_norm = 0
        for worker, replica in enumerate(replicas):
            share = torch.cat(parts[worker * devices : (worker + 1) * devices])
            if len(share):
                total, count, norm = replica.backward(share)
                replica.update(norm, batch.lr_factor)
                totals, counts = totals + total, counts + count
                mean_norm += norm * len(share) / size
                samples[worker] += len(share)
        records.append({"loss": totals / counts, "grad_norm": mean_norm, "samples": size})
    return records, samples


def train_diloco(settings, workers_at, devices=1):
    """`workers_at(step)` names, in the order of their shares, the workers of the round that
    follows `step` steps. A new name is a worker with no optimizer state."""
    model, task, run = plain_model(settings), make_task(settings), PlainRun()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = False
    options = {"lr": 0.7, "momentum": 0.9} | settings["consistency"].get("outer", {})
    outer = torch.optim.SGD(model.parameters(), **options, nesterov=options["momentum"] > 0)
    known = {}
    for batches in rounds_of(settings):
        replicas = [
            known.setdefault(name, Replica(settings, copy.deepcopy(model)))
            for name in workers_at(len(run.steps))
        ]
        for replica in replicas:
            replica.model.load_state_dict(model.state_dict())
        records, samples = train_round(replicas, devices, batches)
        run.steps += records
        ends = [
            (taken / sum(samples), replica.model.state_dict())
            for taken, replica in zip(samples, replicas, strict=True)
        ]
        for name, start in model.named_parameters():
            start.grad = sum(part * (start.detach() - end[name]) for part, end in ends)
        outer.step()
        for name, buffer in model.named_buffers():
            mean = sum(part * end[name] for part, end in ends)
            buffer.copy_(mean if buffer.is_floating_point() else ends[0][1][name])
        if batches[-1].is_evaluated:
            run.evaluations.append(evaluate(task, model))
    run.state = model.state_dict()
    return run


def assert_equals(job, plain):
    steps = job.records("train")
    assert [record["step"] for record in steps] == list(range(1, len(plain.steps) + 1))
    for record, expected in zip(steps, plain.steps, strict=True):
        is_finite = math.isfinite(expected["grad_norm"])
        assert record.get("skipped", False) != is_finite, record
        if is_finite:
            assert_record(record, expected)
    for record, expected in zip(job.records("eval"), plain.evaluations, strict=True):
        assert_record(record, expected)
    assert_same_state(load_file(job.out / "model.safetensors"), plain.state)


def assert_equals_one_device(job, initial_state=None):
    assert_equals(job, train_on_one_device(job.settings, initial_state))


def assert_moves_only_rows(job, table):
    """The first step is left out, since a worker may need a whole copy to start from."""
    table_bytes = load_file(job.out / "model.safetensors")[table].nbytes
    sent = [record["bytes_sent"] for record in job.records("train")[1:]]
    assert min(sent) > 0
    assert max(sent) < table_bytes / 50
