"""Tasks that a seed puts together from layers, losses and state."""

import random

import torch
from faulty import Centered, Renorming, masked_mean
from state_layers import LAYERS
from tagging import Tagging, criterion, tag_loss
from torch import nn
from torch.nn import functional


class BatchMean(nn.Module):
    def forward(self, x):
        return x - x.mean(0) / 2


def contrastive(model, x):
    out = model(x)
    return functional.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(x), device=x.device))


# A restart is a matter for the tests of whole commands.
SOUND_LAYERS = {name: make for name, make in LAYERS.items() if name != "unfreezing"} | {
    "layer_norm": lambda: nn.LayerNorm(6),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "convolution": lambda: nn.Conv1d(4, 4, 3, padding=1),
    "attention": lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True),
}
UNSOUND_LAYERS = {
    "center": lambda: Centered(as_buffer=True),
    "center_number": lambda: Centered(as_buffer=False),
    "max_norm": Renorming,
    "batch_mean": BatchMean,
}
# Each takes the model's output, its input, the labels and the marks.
SOUND_LOSSES = {
    "criterion": criterion,
    "tags": lambda out, x, tags, marked: tag_loss(out, tags, label_smoothing=0.1),
    "huber": lambda out, x, tags, marked: functional.huber_loss(out[marked], x[..., 2:][marked]),
    "squares": lambda out, x, tags, marked: (out - x[..., :3]).square().mean(),
    "by_sample": lambda out, x, *_: sum(map(functional.mse_loss, out, x[..., :3])) / len(x),
}
UNSOUND_LOSSES = {
    "masked_by_hand": lambda out, x, tags, marked: masked_mean(lambda _: out, x, marked),
    "contrastive": lambda out, x, *_: contrastive(lambda _: out, x),
    "root": lambda out, x, *_: functional.mse_loss(out, x[..., :3]).sqrt(),
    "total": lambda out, x, *_: out.square().sum() / 100,
    "largest": lambda out, *_: out.max(),
}


class Mixture(Tagging):
    def __init__(self, seed):
        rng = random.Random(seed)
        super().__init__(size=rng.choice([13, 18, 20]))
        self.layer_names = rng.sample(sorted(SOUND_LAYERS), rng.randint(1, 3))
        self.loss_names = rng.sample(sorted(SOUND_LOSSES), rng.randint(1, 2))
        self.is_sound = rng.random() < 0.6
        if not self.is_sound:
            names, choices = rng.choice(
                [(self.layer_names, UNSOUND_LAYERS), (self.loss_names, UNSOUND_LOSSES)]
            )
            names.append(rng.choice(sorted(choices)))
        self.weights = [rng.uniform(0.2, 1) for _ in self.loss_names]

    def layers(self):
        makers = SOUND_LAYERS | UNSOUND_LAYERS
        return [*super().layers(), *(makers[name]() for name in self.layer_names)]

    def loss(self, model, x, tags, marked):
        out, losses = model(x), SOUND_LOSSES | UNSOUND_LOSSES
        terms = zip(self.weights, self.loss_names, strict=True)
        return sum(weight * losses[name](out, x, tags, marked) for weight, name in terms)
