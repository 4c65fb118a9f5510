"""One small problem, and losses for it as people write them for one device.

A task's `loss` uses nothing of gradsum, and is the reference on a whole batch.
"""

import json

import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy, l1_loss, mse_loss
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import gradsum

IGNORED = 255


def sample(index):
    """Four tokens. Some samples have no label, and most have no marked token."""
    x = torch.randn(4, 5, generator=torch.Generator().manual_seed(index)) + index % 3 / 2
    tags = x[:, :3].argmax(1).masked_fill(torch.arange(4) >= index % 5, IGNORED)
    return x, tags, torch.arange(4) < (3, 0, 0, 0, 1, 0)[index % 6]


class Tagging(gradsum.Task):
    def __init__(self, size=18):
        self.size = size

    def layers(self):
        return [nn.Linear(5, 6), nn.Tanh()]

    def model(self):
        torch.manual_seed(1)
        return nn.Sequential(*self.layers(), nn.Linear(6, 3))

    def dataset(self, split):
        return [sample(i) for i in (range(self.size) if split == "train" else range(100, 111))]

    def loss(self, model, x, tags, marked):
        return (model(x) - x[..., :3]).square().mean()

    def step(self, model, batch):
        return self.loss(model, *batch)

    def plain_loss(self, model, samples):
        return self.loss(model, *default_collate(samples))

    def plain_evaluation(self, model, samples):
        return {"loss": self.plain_loss(model, on_device_of(model, samples)).item()}


def on_device_of(model, samples):
    device = next(model.parameters()).device
    return [[field.to(device) for field in each] for each in samples]


def tag_loss(out, tags, **options):
    weights = out.new_tensor([0.0, 1.0, 2.0])
    return cross_entropy(out.mT, tags, weights, ignore_index=IGNORED, **options)


def criterion(out, x, tags, marked):
    return tag_loss(out, tags) + 0.1 * l1_loss(out[marked], x[..., :3][marked])


class AsWritten(Tagging):
    def loss(self, model, x, tags, marked):
        return criterion(model(x), x, tags, marked)


class EveryLoss(Tagging):
    def loss(self, model, x, tags, marked):
        out = model(x)
        a, b, labels = out[marked], x[..., :3][marked], x[..., :3][marked].argmax(1)
        signs = b[:, 0].sign()
        losses = [
            tag_loss(out, tags, label_smoothing=0.1),
            cross_entropy(a, b.softmax(1)),
            functional.nll_loss(a.log_softmax(1), labels),
            functional.binary_cross_entropy(a.sigmoid(), b.sigmoid()),
            functional.binary_cross_entropy_with_logits(a, b.sigmoid()),
            functional.cosine_embedding_loss(a, b, signs),
            functional.hinge_embedding_loss(a[:, 0], signs),
            functional.huber_loss(a, b),
            functional.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean"),
            functional.margin_ranking_loss(a[:, 0], a[:, 1], signs),
            nn.MSELoss()(a, b),
            functional.multi_margin_loss(a, labels),
            functional.poisson_nll_loss(a, b.abs()),
            functional.smooth_l1_loss(a, b),
            functional.soft_margin_loss(a, b.sign()),
            functional.triplet_margin_loss(a, b, -b),
        ]
        return torch.stack(losses).mean()


class Assembled(Tagging):
    """Adds its losses in place, leaves one out where it is empty, and logs the parts."""

    def parts(self, model, x, tags, marked):
        out, parts = model(x), x.new_zeros(3)
        if marked.any():
            parts[0] += l1_loss(out[marked], x[..., :3][marked])
        parts[1] = l1_loss(out, x[..., 2:])
        tagged = tag_loss(out, tags)
        tagged *= 2
        parts[2] = tagged
        return parts

    def loss(self, model, *batch):
        return self.parts(model, *batch).sum()

    def step(self, model, batch):
        parts = self.parts(model, *batch)
        metrics = {"marked": parts[0].item(), "tagged": parts[2].detach() / 2}
        return gradsum.Output(losses={"loss": parts.sum()}, metrics=metrics)

    def plain_evaluation(self, model, samples):
        parts = self.parts(model, *default_collate(on_device_of(model, samples))).tolist()
        return {"loss": sum(parts), "metric/marked": parts[0], "metric/tagged": parts[2] / 2}


class PerSample(Tagging):
    """One loss is a mean over the samples of each one's own mean."""

    def loss(self, model, x, tags, marked):
        out = model(x)
        own = [
            l1_loss(out[i, : 1 + m.sum()], x[i, : 1 + m.sum(), :3]) for i, m in enumerate(marked)
        ]
        return sum(own) / len(x) + tag_loss(out, tags)


class LearnedWeight(Tagging):
    def model(self):
        model = super().model()
        model.log_variance = nn.Parameter(torch.tensor(0.3))
        return model

    def loss(self, model, x, tags, marked):
        return tag_loss(model(x), tags) * (-model.log_variance).exp() + model.log_variance


class Guarded(Tagging):
    """In the second batch of six, no token is marked."""

    def dataset(self, split):
        samples = super().dataset(split)
        return [(x, t, m & (not 6 <= i < 12)) for i, (x, t, m) in enumerate(samples)]

    def loss(self, model, x, tags, marked):
        out = model(x)
        return tag_loss(out, tags) + mse_loss(out[marked], x[..., :3][marked]).nan_to_num(nan=7.0)


def guarded_mean(out, target, chosen):
    return l1_loss(out[chosen], target[chosen]) if chosen.any() else out.sum() * 0


class SkippedHeads(Tagging):
    """A share leaves out the calls that it has no labels for, in a loop and in a helper."""

    def loss(self, model, x, tags, marked):
        out = model(x)
        loss = guarded_mean(out, x[..., :3], marked) + guarded_mean(out, x[..., 2:], tags == 1)
        for head in range(3):
            loss = loss + guarded_mean(out[..., head], x[..., 4], tags == head)
        return loss


class Fallback(Guarded):
    """Where no token of the whole batch is marked, another loss takes over."""

    def loss(self, model, x, tags, marked):
        out = model(x)
        loss = mse_loss(out[marked], x[..., :3][marked])
        return tag_loss(out, tags) if loss.isnan() else loss


def plain_criterion(out, x, tags, marked):
    tagged = functional.cross_entropy(out.mT, tags, ignore_index=255)
    return tagged + 0.1 * functional.mse_loss(out[marked], x[..., :3][marked])


class Scripted(Tagging):
    def __init__(self):
        super().__init__()
        self.criterion = torch.jit.script(plain_criterion)

    def loss(self, model, x, tags, marked):
        return plain_criterion(model(x), x, tags, marked)

    def step(self, model, batch):
        return self.criterion(model(batch[0]), *batch)


class Checkpointed(Tagging):
    def loss(self, model, x, tags, marked):
        return checkpoint(criterion, model(x), x, tags, marked, use_reentrant=False)


class ExistingMean(Tagging):
    def loss(self, model, x, tags, marked):
        return (model(x).square().sum(2) * marked).sum() / marked.sum()

    def step(self, model, batch):
        return gradsum.Mean.of(self.loss(model, *batch), batch[2].sum())


class WithLoss(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, tags):
        out = self.body(x)
        return cross_entropy(out.mT, tags, ignore_index=IGNORED) + 0.1 * mse_loss(out, x[..., :3])


class Compiled(Tagging):
    """Its losses are inside the compiled model, which notes each graph in graphs.txt."""

    def __init__(self, backend=None):
        super().__init__()
        self.backend = backend

    def note_graph(self, graph, inputs):
        with (self.folder / "graphs.txt").open("a") as file:
            print(sum("linear" in str(node.target) for node in graph.graph.nodes), file=file)
        return torch._dynamo.lookup_backend(self.backend)(graph, inputs)

    def model(self):
        model = WithLoss(super().model())
        if self.backend is None:
            return model
        return torch.compile(model, backend=self.note_graph, fullgraph=True)

    def loss(self, model, x, tags, marked):
        return model(x, tags)


class MaskedInCollate(Tagging):
    """Notes in masks.jsonl the masks that were last trained on."""

    def dataset(self, split):
        return [(i, *sample(i)) for i in range(self.size)] if split == "train" else None

    def collate(self, samples):
        indices, x, _, _ = default_collate(samples)
        return indices, x, torch.rand(x.shape[:2]) < 0.3

    def step(self, model, batch):
        indices, x, masks = batch
        loss = l1_loss(model(x)[masks], x[..., :3][masks])
        loss.register_hook(lambda _: self.note(indices, masks))
        return loss

    def note(self, indices, masks):
        with (self.folder / "masks.jsonl").open("a") as file:
            file.write(json.dumps([indices.tolist(), masks.tolist()]) + "\n")


class Llama(gradsum.Task):
    def model(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(1)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        return LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))

    def dataset(self, split):
        ids = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(len(split)))
        labels = ids.masked_fill(torch.arange(8) >= torch.arange(12)[:, None] * 5 % 9, -100)
        return list(zip(ids, labels, strict=True))

    def step(self, model, batch):
        return model(input_ids=batch[0], labels=batch[1]).loss

    def plain_loss(self, model, samples):
        return self.step(model, default_collate(samples))

    def plain_evaluation(self, model, samples):
        return {"loss": self.plain_loss(model, samples).item()}
