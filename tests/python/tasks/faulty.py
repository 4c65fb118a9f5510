"""Tasks that can't be split as they stand. With `mended`, each follows the error's advice."""

import copy
import random

import numpy as np
import torch
from tagging import IGNORED, Tagging, sample
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

import gradsum


class Faulty(Tagging):
    def __init__(self, mended=False, size=18):
        super().__init__(size)
        self.mended = mended


def masked_mean(model, x, marked):
    return (model(x).square().sum(2) * marked).sum() / marked.sum().clamp(min=1)


class HiddenDivisor(Faulty):
    def loss(self, model, x, tags, marked):
        return masked_mean(model, x, marked)

    def step(self, model, batch):
        loss = self.loss(model, *batch)
        return gradsum.Mean.of(loss, batch[2].sum(), floor=1) if self.mended else loss


class RareHiddenDivisor(HiddenDivisor):
    """All tokens are marked, but for those of one late sample."""

    def dataset(self, split):
        return [(*sample(i)[:2], torch.arange(4) < (1 if i == 115 else 4)) for i in range(120)]


class LateHiddenDivisor(Faulty):
    def model(self):
        model = super().model()
        model.steps = 0
        return model

    def parts(self, model, x, tags, marked):
        model.steps += model.training
        return super().loss(model, x, tags, marked), masked_mean(model, x, marked) * (
            model.steps > 2
        )

    def loss(self, model, *batch):
        return sum(self.parts(model, *batch))

    def step(self, model, batch):
        plain, late = self.parts(model, *batch)
        late = gradsum.Mean.of(late, batch[2].sum(), floor=1) if self.mended else late
        return gradsum.Output(losses={"plain": plain, "late": late})


class DivisorInASum(Faulty):
    """As in FixMatch, a mean over the chosen tokens is added to an ordinary loss."""

    def parts(self, model, x, tags, marked):
        chosen = (model(x).square().sum(2) * marked).sum() / (marked.sum() + 1e-6)
        return super().loss(model, x, tags, marked), chosen

    def loss(self, model, *batch):
        return sum(self.parts(model, *batch))

    def step(self, model, batch):
        plain, chosen = self.parts(model, *batch)
        if not self.mended:
            return plain + chosen
        chosen = gradsum.Mean.of(chosen, batch[2].sum(), eps=1e-6)
        return gradsum.Output(losses={"plain": plain, "chosen": chosen})


class AlreadyAMean(HiddenDivisor):
    def step(self, model, batch):
        loss, count = self.loss(model, *batch), batch[2].sum()
        return gradsum.Mean.of(loss, count, floor=1) if self.mended else gradsum.Mean(loss, count)


class LostBackground(Faulty):
    def loss(self, model, x, tags, marked):
        return model(x).square().sum() / marked.sum().clamp(min=1) / 10

    def step(self, model, batch):
        loss, count = self.loss(model, *batch), batch[2].sum()
        if self.mended:
            return gradsum.Mean.of(loss, count, floor=1)
        return gradsum.Mean(loss * count, count, floor=1)


class OtherThanTheReference(HiddenDivisor):
    def reference_loss(self, model, batch):
        return self.loss(model, *batch)

    def step(self, model, batch):
        total = (model(batch[0]).square().sum(2) * batch[2]).sum()
        return gradsum.Mean(total, batch[2].sum() / (1 if self.mended else 2))


class SummedPenalty(Faulty):
    def loss(self, model, *batch):
        return super().loss(model, *batch) + model[0].weight.square().sum()

    def step(self, model, batch):
        penalty = model[0].weight.square().sum()
        losses = {"fit": super().loss(model, *batch)}
        return gradsum.Output(
            losses | {"penalty": penalty if self.mended else gradsum.Sum(penalty)}
        )


class RootAsAMetric(Faulty):
    def step(self, model, batch):
        squares, losses = model(batch[0]).square().mean((1, 2)), {"loss": self.loss(model, *batch)}
        metrics = {} if self.mended else {"rms": squares.mean().sqrt()}
        return gradsum.Output(losses, metrics, predictions=squares)

    def evaluate(self, predictions):
        return {"rms": torch.stack(predictions).mean().sqrt()} if self.mended else {}

    def plain_evaluation(self, model, samples):
        return {"metric/rms": model(default_collate(samples)[0]).square().mean().sqrt().item()}


class CollectedMetric(RootAsAMetric):
    def __init__(self, mended=False):
        super().__init__(mended)
        self.squares = []

    def step(self, model, batch):
        squares = model(batch[0]).square().mean((1, 2))
        if not model.training and not self.mended:
            self.squares.append(squares)
        return gradsum.Output({"loss": self.loss(model, *batch)}, predictions=squares)


class Contrastive(Faulty):
    """The remedy is a group_size, here of three."""

    def loss(self, model, x, tags, marked):
        out = model(x)
        return functional.cross_entropy(
            out[:, 0] @ out[:, 1].T, torch.arange(len(x)), reduction="none"
        )

    def plain_loss(self, model, samples):
        groups = [samples[i : i + 3] for i in range(0, len(samples), 3)]
        return torch.cat([self.loss(model, *default_collate(group)) for group in groups]).mean()


class Dice(Contrastive):
    def loss(self, model, x, tags, marked):
        found, labelled = model(x)[..., 0].sigmoid(), tags != IGNORED
        return 1 - 2 * (found * labelled).sum() / (found.sum() + labelled.sum())

    def plain_loss(self, model, samples):
        groups = [samples[i : i + 3] for i in range(0, len(samples), 3)]
        return torch.stack([self.loss(model, *default_collate(group)) for group in groups]).mean()


class LateCoupling(Faulty):
    """From step `start` on, a term couples the samples within the one scalar."""

    def __init__(self, how, start, size=72):
        super().__init__(size=size)
        self.how, self.start, self.steps = how, start, 0

    def loss(self, model, x, tags, marked):
        self.steps += model.training
        plain, on, out = super().loss(model, x, tags, marked), self.steps >= self.start, model(x)
        if self.how == "branch":
            return plain + out[:, 0].std(0).sum() if on else plain
        if self.how == "weight":
            pairs = out[:, 0] @ out[:, 1].T
            return plain + on * functional.cross_entropy(pairs, torch.arange(len(x)))
        return plain + on * out.mean(0).square().sum()


class Flooding(Faulty):
    """The loss is linear in the mean only until that falls to the flood level."""

    def loss(self, model, x, tags, marked):
        return (functional.mse_loss(model(x), x[..., :3] * 0) - 0.03).abs() + 0.03


class HardestSamples(Faulty):
    def loss(self, model, x, tags, marked):
        return model(x).square().mean((1, 2)).topk(min(12, len(x))).values.mean()


class CountedSamples(Faulty):
    """Shares of one size agree on the count, which is not the batch's."""

    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.tensor(0))
        return model

    def loss(self, model, x, *rest):
        if model.training:
            model.seen += 1 if self.mended else len(x)
        return super().loss(model, x, *rest) * (1 if model.seen < 3 else 0.1)


class LargestSeen(Faulty):
    """Only evaluation reads what training has kept."""

    def model(self):
        model = super().model()
        model.scale = 1.0
        return model

    def loss(self, model, x, *rest):
        if model.training:
            model.scale = max(model.scale, x.abs().max().item())
        return super().loss(model, x if model.training else x / model.scale, *rest)


class LargeBank(Faulty):
    def __init__(self):
        super().__init__()
        self.bank = np.ones(10_000)

    def loss(self, model, x, *rest):
        self.bank[int(x.abs().sum())] += 1
        return super().loss(model, x, *rest)


class Padded(Faulty):
    def dataset(self, split):
        rows = [sample(i)[0][: 1 + i * 3 % 4] for i in range(self.size)]
        return [functional.pad(x, (0, 0, 0, 4 - len(x))) for x in rows] if self.mended else rows

    def collate(self, samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

    def step(self, model, batch):
        return model(batch).mean(1).square().mean()

    def plain_loss(self, model, samples):
        return self.step(model, torch.stack(samples))


class EvenCalls(Faulty):
    """As mixup, it needs an even number of samples. The remedy is in the job."""

    def step(self, model, batch):
        assert len(batch[0]) % 2 == 0
        return super().step(model, batch)

    def dataset(self, split):
        return super().dataset(split) if split == "train" else None


class BareSqueeze(Faulty):
    def loss(self, model, x, tags, marked):
        pooled = model(x).mean(1, keepdim=True)
        logits = pooled.squeeze(1) if self.mended else pooled.squeeze()
        return logits.log_softmax(1)[:, 0].neg().mean()


class ClippingHook(Faulty):
    """It doesn't bind at first. The remedy is the job's clip_grad_norm."""

    def model(self):
        model = super().model()
        if not self.mended:
            model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return model


class OwnBackward(Faulty):
    def loss(self, model, x, *rest):
        if not torch.is_grad_enabled():
            return super().loss(model, x, *rest)
        x = x.clone().requires_grad_()
        clean = super().loss(model, x, *rest)
        if self.mended:
            (slope,) = torch.autograd.grad(clean, x, retain_graph=True)
            return clean + super().loss(model, x.detach() + 0.1 * slope.sign(), *rest)
        clean.backward()
        return super().loss(model, x.detach() + 0.1 * x.grad.sign(), *rest)


class OwnAllReduce(Faulty):
    def step(self, model, batch):
        count = torch.tensor(len(batch[0]))
        if not self.mended:
            torch.distributed.all_reduce(count)
        return gradsum.Mean(self.loss(model, *batch) * count, count)


class Centered(nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        if as_buffer:
            self.register_buffer("center", torch.zeros(()))
        else:
            self.center = 0.0

    def forward(self, x):
        result = x - self.center
        if self.training:
            mean = x.detach().mean()
            self.center = 0.7 * self.center + 0.3 * (mean if self._buffers else mean.item())
        return result


class RunningCenter(Faulty):
    def layers(self):
        return [*super().layers(), nn.BatchNorm1d(4) if self.mended else Centered(as_buffer=True)]


class RunningCenterAsANumber(Faulty):
    """The remedy is one device."""

    def layers(self):
        return [*super().layers(), Centered(as_buffer=False)]


class Renorming(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(64, 6, max_norm=1.0)

    def forward(self, x):
        return x + self.rows((x[..., 0].detach() * 1000).long() % 64)


class MaxNorm(Faulty):
    def layers(self):
        return [*super().layers(), Renorming()]


class AverageBesideTheModel(Faulty):
    def model(self):
        model = nn.ModuleDict({"net": super().model()})
        self.average = copy.deepcopy(model.net).requires_grad_(False)
        if self.mended:
            model["average"] = self.average
        return model

    def loss(self, model, *batch):
        if not model.training:
            return super().loss(self.average, *batch)
        for slow, fast in zip(self.average.parameters(), model.net.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.5)
        return super().loss(model.net, *batch)


class SparseBuffer(Faulty):
    def model(self):
        model = super().model()
        model.register_buffer("graph", torch.eye(3).to_sparse(), persistent=not self.mended)
        return model


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(5, 6), nn.BatchNorm1d(4), nn.Tanh()).eval()


class LeftInEvalMode(Faulty):
    def layers(self):
        return [Pretrained.from_pretrained()]

    def model(self):
        return super().model().train() if self.mended else super().model()


class NormInALoop(Faulty):
    def layers(self):
        return [*super().layers(), nn.BatchNorm1d(4)]

    def loss(self, model, x, tags, marked):
        out = model(x) if self.mended else torch.cat([model(one[None]) for one in x])
        return (out - x[..., :3]).square().mean()


class MisnamedCollate(Faulty):
    def collate_fn(self, samples):
        return samples


class MissingView(Faulty):
    def dataset(self, split):
        return [[sample(i)[0]] * (2 if i in (10, 11) else 3) for i in range(self.size)]

    def step(self, model, views):
        return sum(map(model, views)).square()


class UnsendablePredictions(Faulty):
    def step(self, model, batch):
        return gradsum.Output(
            {"loss": self.loss(model, *batch)}, predictions=[*map(slice, batch[0])]
        )

    def evaluate(self, predictions):
        return {}


class WithoutAnEvaluationLoss(RootAsAMetric):
    def step(self, model, batch):
        output = super().step(model, batch)
        return output if model.training else gradsum.Output(predictions=output.predictions)


class Jittered:
    def __init__(self, rng):
        self.rng = rng

    def __len__(self):
        return 18

    def __getitem__(self, index):
        x, *rest = sample(index)
        rng = self.rng or np.random.default_rng(random.getrandbits(64))
        return x + float(rng.normal()), *rest


class DatasetsOwnGenerator(Faulty):
    def dataset(self, split):
        return Jittered(None if self.mended else np.random.default_rng(7))


class StepsOwnGenerator(Faulty):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def step(self, model, batch):
        noise = torch.randn(batch[0].shape, generator=self.generator)
        return super().step(model, [batch[0] + noise, *batch[1:]])


class RandomHiddenDivisor(Faulty):
    def loss(self, model, x, tags, marked):
        return masked_mean(model, x, torch.rand(marked.shape, device=x.device) < 0.5)


class Mixup(Faulty):
    def loss(self, model, x, *rest):
        return super().loss(model, x.lerp(x.flip(0), np.random.uniform(0.3, 0.5)), *rest)
