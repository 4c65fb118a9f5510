"""Tasks with a whole-batch loss. Each has the same loss as one-device code too."""

import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import gradsum

BATCH_SIZE = 10


def pairs(split):
    size = 33 if split == "train" else 24
    x = torch.randn(size, 7, generator=torch.Generator().manual_seed(size))
    return list(zip(x, x[:, :4].sin(), strict=True))


def matching(logits):
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


class Towers(nn.Module):
    def __init__(self, normed):
        super().__init__()
        norm = nn.BatchNorm1d(9) if normed else nn.Identity()
        self.image = nn.Sequential(nn.Linear(7, 9, bias=False), norm, nn.Tanh(), nn.Linear(9, 5))
        self.text = nn.Linear(4, 5)
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def logits(self, image, text):
        # The text tower's bias gets a gradient both here and through its output.
        return F.normalize(image + self.text.bias) @ F.normalize(text).T * self.log_scale.exp()


class InBatches(gradsum.Task):
    def dataset(self, split):
        return pairs(split)

    def plain_evaluation(self, model, samples):
        batches = [samples[i : i + BATCH_SIZE] for i in range(0, len(samples), BATCH_SIZE)]
        total = sum(len(batch) * self.plain_loss(model, batch).item() for batch in batches)
        return {"loss": total / len(samples)}


class Contrastive(InBatches):
    def __init__(self, normed=False, dies_at=None):
        self.normed, self.dies_at = normed, dies_at

    def model(self):
        return Towers(self.normed)

    def step(self, model, batch):
        image, text = model.image(batch[0]), model.text(batch[1])
        size = gradsum.Mean(text.float().square().sum(), text.numel(), weight=0.1)
        return gradsum.Output(losses={"size": size}, gather={"image": image, "text": text})

    def batch_loss(self, model, gathered):
        if gradsum.progress().steps_done == self.dies_at and gradsum.progress().is_leader:
            with Path(self.folder, "died").open("a") as note:
                if note.tell() == 0:
                    note.write("once")
                    note.flush()
                    os.kill(os.getpid(), signal.SIGKILL)
        logits = model.logits(gathered["image"], gathered["text"])
        rows = gradsum.Sum(len(logits))
        return gradsum.Output(losses={"matching": matching(logits)}, metrics={"rows": rows})

    def plain_loss(self, model, samples):
        x, y = default_collate([sample for sample in samples if sample is not None])
        image, text = model.image(x), model.text(y)
        return matching(model.logits(image, text)) + 0.1 * text.square().mean()

    def plain_metrics(self, samples):
        return {"metric/rows": sum(sample is not None for sample in samples)}


class Gappy(Contrastive):
    """The first device's share of the first batch can't be read."""

    def dataset(self, split):
        gaps = (0, 1, 2, 3, 17, 26) if split == "train" else ()
        return [None if i in gaps else pair for i, pair in enumerate(pairs(split))]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(7, 5)
        self.head = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 5))
        self.register_buffer("queue", torch.randn(16, 5))
        self.register_buffer("calls", torch.tensor(0.0))
        self.seen = 0

    def encode(self, x):
        if self.training:
            self.calls += 1
        return self.encoder(x)

    def loss(self, features):
        keys = F.normalize(self.head(features))
        loss = (keys @ self.queue.clone().T).logsumexp(1).mean() * (1 + self.calls.item() / 10)
        if self.training:
            self.queue[(self.seen + torch.arange(len(keys))) % len(self.queue)] = keys.detach()
            self.seen += len(keys)
            self.calls += 0.5
        return loss


class Queued(InBatches):
    """The loss has a BatchNorm, a queue with its pointer, and a counter that step moves too."""

    def model(self):
        return Remembering()

    def step(self, model, batch):
        return gradsum.Output(gather={"features": model.encode(batch[0])})

    def batch_loss(self, model, gathered):
        return model.loss(gathered["features"])

    def plain_loss(self, model, samples):
        return model.loss(model.encode(default_collate(samples)[0]))


class Ragged(InBatches):
    """Each sample has its own number of tokens, which may be none."""

    ragged = ("tokens",)

    def model(self):
        return nn.Linear(7, 3)

    def dataset(self, split):
        return [
            {"tokens": torch.stack([x, x.cos(), -x])[: i % 4], "name": f"topic {i % 3}"}
            for i, (x, _) in enumerate(pairs(split))
        ]

    def step(self, model, batch):
        samples = zip(batch["tokens"], batch["name"], strict=True)
        entries = [{"tokens": model(tokens), "about": (name, None)} for tokens, name in samples]
        return gradsum.Output(gather={"entries": entries})

    def batch_loss(self, model, gathered):
        entries = gathered["entries"]
        return self._loss([e["tokens"].mul_(2) for e in entries], [e["about"][0] for e in entries])

    def plain_loss(self, model, samples):
        return self._loss([2 * model(s["tokens"]) for s in samples], [s["name"] for s in samples])

    def _loss(self, tokens, names):
        signs = torch.tensor([[1.0 if a == b else -1.0 for a in names] for b in names])
        sums = torch.stack([each.tanh().sum(0) * (1 + i / 9) for i, each in enumerate(tokens)])
        return F.softplus(-signs.to(sums.device) * (sums @ sums.T)).mean()


class Hardest(InBatches):
    """The loss fails on fewer samples than a batch has."""

    def model(self):
        return nn.Linear(7, 4)

    def dataset(self, split):
        return pairs(split)[:20]

    def step(self, model, batch):
        return gradsum.Output(gather={"errors": self._errors(model, *batch)})

    def batch_loss(self, model, gathered):
        return gathered["errors"].flatten().topk(37).values.mean()

    def plain_loss(self, model, samples):
        return self._errors(model, *default_collate(samples)).flatten().topk(37).values.mean()

    def _errors(self, model, x, y):
        return (model(x) - y).square()


class MixedUp(InBatches):
    """The loss draws random numbers, and so has no plain loop."""

    def model(self):
        return nn.Sequential(nn.Linear(7, 4), nn.Dropout(0.3), nn.Linear(4, 4))

    def step(self, model, batch):
        return gradsum.Output(gather={"x": model[0](batch[0]), "y": batch[1]})

    def batch_loss(self, model, gathered):
        x, y = gathered["x"], gathered["y"]
        other = torch.randperm(len(x))
        return F.mse_loss(model[1:](x + x[other]), y + y[other])


class Faulty(Hardest):
    def __init__(self, fault):
        self.fault = fault

    def step(self, model, batch):
        out = model(batch[0])
        model.kept = out if self.fault == "stashed" else None
        gather = {
            "rows": lambda: {"out": out.flatten()},
            "scalar": lambda: {"out": out.sum()},
            "shapes": lambda: {"out": out.new_ones(len(out), len(out))},
            "object": lambda: {"out": [object()] * len(out)},
            "large": lambda: {
                "out": out,
                "more": torch.zeros(len(out), 22 << 20, dtype=torch.uint8),
            },
            "coupled": lambda: {"out": out - out.mean(0)},
            "nothing": dict,
        }.get(self.fault, lambda: {"out": out})()
        losses = {"batch_loss": out.square()} if self.fault == "name" else {}
        return gradsum.Output(losses=losses, gather=gather)

    def batch_loss(self, model, gathered):
        return gathered["out"].square().mean() + (0 if model.kept is None else model.kept.mean())


class CoupledAndPicky(Hardest):
    def _errors(self, model, x, y):
        return (model(x - x.mean(0)) - y).square()


class Wide(gradsum.Task):
    """Activations far outweigh the parameters and the matrix of similarities."""

    def __init__(self, size):
        self.size = size

    def model(self):
        return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 8))

    def dataset(self, split):
        points = torch.randn(self.size, 512, 2, generator=torch.Generator().manual_seed(0))
        return list(points) if split == "train" else None

    def step(self, model, batch):
        return gradsum.Output(gather={"embeddings": model(batch).mean(1)})

    def batch_loss(self, model, gathered):
        return self._loss(gathered["embeddings"])

    def after_update(self, model):
        peak = torch.get_device_module().max_memory_allocated()
        (self.folder / "peak").write_text(str(peak))

    def plain_loss(self, model, samples):
        return self._loss(model(torch.stack(samples)).mean(1))

    def _loss(self, embeddings):
        first, second = F.normalize(embeddings[:, :4]), F.normalize(embeddings[:, 4:])
        labels = torch.arange(len(first), device=first.device)
        return F.cross_entropy(5 * first @ second.T, labels)
