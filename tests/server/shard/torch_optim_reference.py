"""Runs torch.optim on the cases that optimizer_test.cc wrote, and writes the final weights."""

import json
import sys
from pathlib import Path

import torch

CLASSES = {
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
    "adagrad": "Adagrad",
}


def train(settings, trial):
    sizes = trial["sizes"]
    weights = [w.clone().requires_grad_() for w in torch.tensor(trial["weights"]).split(sizes)]
    grouped = {int(group.pop("match")[1:]): group for group in settings.pop("groups", [])}
    groups = [{"params": [w], **grouped.get(i, {})} for i, w in enumerate(weights)]
    optimizer = getattr(torch.optim, CLASSES[settings.pop("name")])(groups, **settings)
    factors = [step["lr_factor"] for step in trial["steps"]] + [0]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    for step in trial["steps"]:
        gradients = torch.tensor(step["gradient"]).split(sizes)
        for weight, gradient, used in zip(weights, gradients, step["used"], strict=True):
            weight.grad = gradient.clone() if used else None
        optimizer.step()
        schedule.step()
    return torch.cat(weights).tolist()


folder = Path(sys.argv[1])
trial = json.loads((folder / "trial.json").read_text())
(folder / "expected.json").write_text(json.dumps([train(s, trial) for s in trial["optimizers"]]))
