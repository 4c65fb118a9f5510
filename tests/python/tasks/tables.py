"""Models with embedding tables. A sample is its index, from which forward derives the ids."""

import json
import os
import signal
import time

import torch
from torch import nn

import gradsum

TRAIN_SIZE = 57
DIM = 5  # odd, so that rows don't divide a chunk and a pair of normal draws is cut
HOLD_SECONDS = 120


def is_first(marker):
    """True for one caller among all of a job's processes."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def waves(indices, width):
    return (indices[:, None] * torch.arange(1.0, width + 1) * 0.7).sin()


def histories(indices):
    """Ids that repeat within and between samples. Samples 12 to 20 have only the padding, 0."""
    ids = torch.stack([indices % 11, indices % 11, indices * 3 % 7, indices % 2], 1)
    return ids * ((indices < 12) | (indices > 20))[:, None]


class Weighted(gradsum.Task):
    """A regression whose count is not the number of samples.

    The first worker to reach backward with the sample `fatal` dies there.
    """

    def __init__(self, fatal=None, **options):
        self.fatal, self.options = fatal, options

    def model(self):
        return self.build(gradsum.Embedding)

    def build(self, remote_table):
        """The reference passes its own stand-in for gradsum.Embedding."""
        raise NotImplementedError

    def dataset(self, split):
        return list(range(TRAIN_SIZE) if split == "train" else range(100, 111))

    def lr_factor(self, step):
        return 1 / (1 + step / 8)

    def step(self, model, indices):
        total, count = self.total_and_count(model, indices)
        if self.fatal in indices.tolist():
            total.register_hook(self.die_once)
        return gradsum.Output(losses={"error": gradsum.Mean(total, count)})

    def die_once(self, _):
        if is_first(self.folder / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    def total_and_count(self, model, indices):
        weights = 1 + indices % 3
        return (weights * (model(indices) - indices.cos() - 1).square()).sum(), weights.sum()

    def plain_evaluation(self, model, samples):
        total, count = self.total_and_count(model, torch.tensor(samples))
        return {"loss": (total / count).item()}


def sparse_table(rows, dim, padding_idx=None, std=1.0):
    table = nn.Embedding(rows, dim, padding_idx, sparse=True)
    table.weight.data.mul_(std)
    return table


class Recommender(nn.Module):
    """`poisoned` is a sample with a finite loss, but a gradient for `users` that is not."""

    def __init__(self, table, users=23, poisoned=-1):
        super().__init__()
        self.user_count, self.poisoned = users, poisoned
        self.users = table(users, DIM, std=0.5)
        self.items = table(13, DIM, padding_idx=0)
        self.rare = table(4, DIM)
        self.tags = nn.EmbeddingBag(9, DIM, mode="mean", padding_idx=2, sparse=True)
        self.head = nn.Linear(DIM, 1)

    def features(self, indices):
        users = self.users(indices % 19 * 7919 % self.user_count)
        if users.requires_grad:
            factors = torch.where(indices == self.poisoned, torch.inf, 1.0)[:, None]
            users.register_hook(lambda gradient: gradient * factors.to(gradient))
        friends = self.users(indices % 4)
        items = self.items(histories(indices)).mean(1)
        lengths = indices % 4  # some bags are empty
        tags = torch.cat([(i + torch.arange(i % 4) // 2) % 9 for i in indices.tolist()])
        features = (
            users * items
            + users
            + friends
            + self.tags(tags.to(indices.device), lengths.cumsum(0) - lengths)
        )
        # Most batches never call this table, and in the others most devices don't.
        if (rare := indices % 25 == 8).any():
            features = features.index_put([rare], self.rare(indices[rare] % 2), accumulate=True)
        return features.tanh()

    def forward(self, indices):
        return self.head(self.features(indices))[:, 0]


class Ranker(Recommender):
    """Evaluation scores every user, so it needs each worker's whole copy to be up to date."""

    def forward(self, indices):
        features = self.features(indices)
        outputs = self.head(features)[:, 0]
        if self.training:
            return outputs
        return outputs + (features @ self.users.weight.T).amax(1) + self.items.weight.mean()


class Decoder(Recommender):
    """`users` also gets a dense gradient, from a few samples. `words` is tied to a Linear."""

    def __init__(self, table):
        super().__init__(table)
        self.words, self.spell = table(6, DIM), nn.Linear(DIM, 6, bias=False)
        self.spell.weight = self.words.weight

    def forward(self, indices):
        features = self.features(indices) + self.words(indices % 3) / 4
        outputs = self.head(features)[:, 0] + self.spell(features).tanh().mean(1)
        if (scored := indices % 20 == 9).any():
            outputs = outputs + scored * (features @ self.users.weight.T).tanh().mean(1)
        return outputs


class Sparse(Weighted):
    def model(self):
        return self.build(None)

    def build(self, remote_table):
        return Ranker(sparse_table, **self.options)


class InHalves(Sparse):
    def build(self, remote_table):
        return Ranker(sparse_table).bfloat16()


class PartlyDense(Sparse):
    def build(self, remote_table):
        return Decoder(sparse_table)


class Remote(Weighted):
    def build(self, remote_table):
        return Recommender(remote_table, **self.options)


class Factors(nn.Module):
    """Tables only. Sample 30 looks up the item `stray`, if there is one."""

    def __init__(self, table, stray=None):
        super().__init__()
        self.stray = stray
        self.users = table(23, DIM, std=0.5)
        self.items = table(13, DIM, padding_idx=0, std=0.5)
        self.frozen = table(7, DIM, std=0.1).requires_grad_(False)

    def forward(self, indices):
        ids = histories(indices)
        if self.stray is not None:
            ids[indices == 30, 1] = self.stray
        items = self.items(ids).mean(1) + self.frozen(indices % 7)
        return (self.users(indices % 19) * items).sum(1)


class TablesOnly(Weighted):
    def build(self, remote_table):
        return Factors(remote_table, **self.options)


class Replayable(nn.Module):
    """Rows may be newer than an async record says, so no result here depends on their age.

    One batch of an epoch touches a row of `own`. All touch `shared`, whose values cancel out.
    """

    def __init__(self, remote_table):
        super().__init__()
        self.own = nn.ModuleList([remote_table(111, DIM), sparse_table(111, DIM)])
        self.shared = nn.ModuleList([remote_table(3, DIM), sparse_table(3, DIM)])
        self.dense = nn.Sequential(nn.Linear(DIM, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, indices):
        own = sum(table(indices) for table in self.own)
        shared = sum(table(indices % 3) for table in self.shared)
        return self.dense(waves(indices, DIM) + own / 4 + (shared - shared.detach()))[:, 0]


class Ordered(Weighted):
    """Fixes the order of an async run's events, whatever the workers' speed.

    `holds` maps a batch's number to "started N" or "committed N". The first worker to take that
    batch waits, with its weights loaded, until the same is true of batch N.
    """

    def __init__(self, batch_size, holds=None, fatal=None):
        super().__init__(fatal)
        self.batch_size, self.holds = batch_size, holds or {}

    def build(self, remote_table):
        return Replayable(remote_table)

    def step(self, model, indices):
        # The trial calls at a worker's start are smaller than a batch.
        if model.training and len(indices) == self.batch_size:
            batch = int(indices[0]) // self.batch_size + 1
            if is_first(self.folder / f"started {batch}") and str(batch) in self.holds:
                self.wait_for(self.holds[str(batch)])
        return super().step(model, indices)

    def wait_for(self, event):
        deadline = time.monotonic() + HOLD_SECONDS
        while not (self.folder / event).exists() and event not in self.commits():
            assert time.monotonic() < deadline, f"timed out waiting for: {event}"
            time.sleep(0.01)

    def commits(self):
        metrics = self.folder / "run/metrics.jsonl"
        whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        return {f"committed {json.loads(line).get('batch')}" for line in whole_lines}


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = sparse_table(13, DIM, padding_idx=0)
        self.norm = nn.BatchNorm1d(DIM, momentum=0.3)
        self.head = nn.Linear(DIM, 1)

    def forward(self, indices):
        signals = waves(indices, DIM * 4).view(-1, DIM, 4) + indices[:, None, None] % 7 / 3
        signals = signals + self.items(histories(indices)).transpose(1, 2)
        return self.head(self.norm(signals).tanh().mean(2))[:, 0]


class WithBatchNorm(Sparse):
    def build(self, remote_table):
        return Normalised()


class Flat(nn.Module):
    """Its BatchNorm has one value for each sample, and can't take a single one."""

    def __init__(self, momentum=0.1):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(DIM, momentum=momentum), nn.Linear(DIM, 1)

    def forward(self, indices):
        return self.head(self.norm(waves(indices, DIM) / 4))[:, 0]


class FlatBatchNorm(Sparse):
    def build(self, remote_table):
        return Flat(**self.options)


class Timed(WithBatchNorm):
    def step(self, model, indices):
        now = gradsum.progress()
        output = super().step(model, indices)
        output.metrics["place"] = 100 * now.total_steps + 10 * now.epochs_done
        return output


class Overtaken(Ordered):
    def build(self, remote_table):
        return Flat(momentum=1.0)


class Rereads(Ordered):
    """Looks up a row that every batch changes, before and after it is held."""

    def step(self, model, indices):
        before = model.shared[0](indices[:1] % 3)
        output = super().step(model, indices)
        drift = (model.shared[0](indices[:1] % 3) - before).abs().sum()
        return gradsum.Output(losses=output.losses, metrics={"drift": gradsum.Sum(drift)})


class Penalised(TablesOnly):
    def total_and_count(self, model, indices):
        total, count = super().total_and_count(model, indices)
        return total + sum(parameter.square().sum() for parameter in model.parameters()), count


class SometimesOff(Remote):
    """Batches with no multiple of 10 have a count of 0, which leaves their rows' gradients zero."""

    def step(self, model, indices):
        total, count = self.counted(model, indices)
        return gradsum.Output(losses={"error": gradsum.Mean(total, count)})

    def counted(self, model, indices):
        weights = (indices % 10 == 0).long()
        return (weights * (model(indices) - 1).square()).sum(), weights.sum()

    def total_and_count(self, model, indices):
        total, count = self.counted(model, indices)
        return total, count.clamp(min=1)
