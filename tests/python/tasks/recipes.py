"""Tasks with their own optimizers and hooks.

Each has the parts that a plain loop needs as methods that use nothing of gradsum: `loss_at`,
`plain_optimizers` and `plain_after_update`.
"""

import copy
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from home_made import Lookahead, Untidy
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import gradsum


class Recipe(gradsum.Task):
    def model(self):
        torch.manual_seed(3)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def dataset(self, split):
        generator = torch.Generator().manual_seed(len(split))
        x = torch.randn(20 if split == "train" else 7, 4, generator=generator)
        return TensorDataset(
            x, x.sum(1, keepdim=True) + torch.randn(len(x), 1, generator=generator)
        )

    def step(self, model, batch):
        return self.loss_at(model, batch, gradsum.progress().steps_done)

    def configure_optimizers(self, model):
        return self.plain_optimizers(model, gradsum.progress().total_steps)

    def after_update(self, model):
        self.plain_after_update(model, gradsum.progress().steps_done)

    def loss_at(self, model, batch, steps_done):
        return F.mse_loss(model(batch[0]), batch[1], reduction="none")

    def plain_optimizers(self, model, total_steps):
        return [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)]

    def plain_after_update(self, model, steps_done):
        pass


class Averaging(Recipe):
    checkpointed = ("schedule",)

    def model(self):
        live = super().model()
        return nn.ModuleDict({"live": live, "average": copy.deepcopy(live).requires_grad_(False)})

    def loss_at(self, model, batch, steps_done):
        return super().loss_at(model["live" if model.training else "average"], batch, steps_done)

    def plain_optimizers(self, model, total_steps):
        parameters = list(model["live"].parameters())
        matrices = torch.optim.Adafactor([p for p in parameters if p.dim() == 2], lr=0.05)
        rest = torch.optim.AdamW([p for p in parameters if p.dim() == 1], eps=1e-4)
        self.schedule = lr_scheduler.OneCycleLR(rest, 0.03, total_steps=total_steps)
        return [matrices, rest]

    def plain_after_update(self, model, steps_done):
        self.schedule.step()
        for pair in zip(model["average"].parameters(), model["live"].parameters(), strict=True):
            pair[0].lerp_(pair[1], 0.2)


class TakingTurns(Recipe):
    def loss_at(self, model, batch, steps_done):
        model[0].requires_grad_(steps_done % 3 == 2)
        model[2].requires_grad_(steps_done % 3 != 2)
        return super().loss_at(model, batch, steps_done)

    def plain_optimizers(self, model, total_steps):
        return [torch.optim.AdamW(model[i].parameters(), lr=0.02, eps=1e-4) for i in (0, 2)]


class HomeMade(Recipe):
    """Also keeps a counter that `checkpointed` doesn't name."""

    updates = 0

    def plain_optimizers(self, model, total_steps):
        inner = torch.optim.Adam(model[2].parameters(), lr=0.02, eps=1e-4)
        return [Untidy(model[0].parameters(), lr=0.2), Lookahead(inner)]

    def plain_after_update(self, model, steps_done):
        self.updates += 1
        model[2].bias.add_(0.1 / self.updates)


class Unfreezing(Recipe):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model

    def plain_optimizers(self, model, total_steps):
        self.optimizer = torch.optim.SGD(model[2].parameters(), lr=0.05, momentum=0.9)
        return [self.optimizer]

    def plain_after_update(self, model, steps_done):
        if steps_done == 3:
            model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.02})


class Plateau(Recipe):
    checkpointed = ("plateau",)

    def plain_optimizers(self, model, total_steps):
        optimizers = super().plain_optimizers(model, total_steps)
        self.plateau = lr_scheduler.ReduceLROnPlateau(
            optimizers[0], factor=0.5, patience=1, threshold=0.2
        )
        return optimizers

    def after_evaluation(self, model, results):
        if self.has_stalled(results["loss"]):
            gradsum.stop()

    def has_stalled(self, loss):
        self.plateau.step(loss)
        return self.plateau.get_last_lr()[0] < 0.02


class Stamped:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        now = gradsum.progress()
        assert now.record is None
        return torch.ones(4), torch.ones(1), now.steps_done, now.epochs_done


class Observing(Recipe):
    def dataset(self, split):
        return Stamped() if split == "train" else None

    def step(self, model, batch):
        now = gradsum.progress()
        metrics = {"data_step": batch[2].float(), "data_epoch": batch[3].float()}
        metrics["step"] = torch.full_like(metrics["data_step"], now.steps_done)
        return gradsum.Output(losses={"error": self.loss_at(model, batch, 0)}, metrics=metrics)

    def after_update(self, model):
        now = gradsum.progress()
        if now.is_leader:
            with (self.folder / "seen").open("a") as file:
                totals = now.steps_per_epoch, now.total_steps
                print(now.steps_done, now.epochs_done, *totals, now.record["step"], file=file)


class UnnamedScheduler(Averaging):
    checkpointed = ()


class UnnamedAverage(Recipe):
    def plain_optimizers(self, model, total_steps):
        self.average = torch.optim.swa_utils.AveragedModel(model)
        return super().plain_optimizers(model, total_steps)

    def plain_after_update(self, model, steps_done):
        self.average.update_parameters(model)


class Unusual(nn.Module):
    """Has each kind of parameter that only the devices can train, and two that share a gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.wide = nn.Linear(4, 1, dtype=torch.float64)
        self.filter = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.first, self.second = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(4))
        self.average = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.register_buffer("updates", torch.zeros(2))

    def forward(self, x):
        if self.training:
            self.wide.weight.data.clamp_(-0.3, 0.3)
        x = torch.fft.irfft(torch.fft.rfft(x) * self.filter, 4)
        return self.wide((x + (self.first.view(1, 4) + self.second.view(1, 4))).double()).float()


class UnusualParameters(Recipe):
    def model(self):
        return Unusual()


class WritingThroughNumPy(UnusualParameters):
    def plain_after_update(self, model, steps_done):
        # No dispatcher sees these writes.
        model.average.numpy()[...] += model.first.detach().numpy()
        model.updates.numpy()[...] += 1


class OnTheJobsOptimizer(WritingThroughNumPy):
    def configure_optimizers(self, model):
        return None

    def plain_optimizers(self, model, total_steps):
        return [torch.optim.Adam(model.parameters(), lr=0.05)]


class ClampingLater(gradsum.Task):
    model, dataset, step = Recipe.model, Recipe.dataset, Recipe.step
    plain_optimizers, plain_after_update = Recipe.plain_optimizers, Recipe.plain_after_update

    def loss_at(self, model, batch, steps_done):
        if steps_done >= 4 and model.training:
            model[0].weight.data.clamp_(-0.2, 0.2)
        return Recipe.loss_at(self, model, batch, steps_done)


class KeepingGradients(Recipe):
    def plain_optimizers(self, model, total_steps):
        self.last = {}
        return super().plain_optimizers(model, total_steps)

    def plain_after_update(self, model, steps_done):
        for name, parameter in model.named_parameters():
            if name in self.last:
                parameter.sub_(self.last[name], alpha=0.02)
            self.last[name] = parameter.grad


class LeadersAverage(Recipe):
    checkpointed = ("average",)

    def plain_optimizers(self, model, total_steps):
        self.average = torch.optim.swa_utils.AveragedModel(model)
        return super().plain_optimizers(model, total_steps)

    def after_update(self, model):
        if gradsum.progress().is_leader:
            self.average.update_parameters(model)


class LeadersModes(Recipe):
    def after_update(self, model):
        if gradsum.progress().is_leader:
            model[1].eval()


class Scaled(torch.utils.data.Dataset):
    def __init__(self, samples, task):
        self.samples, self.task, self.is_noisy = samples, task, True

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        x, y = self.samples[index]
        return x * self.task.scale, y


class Curriculum(Recipe):
    scale = 1.0

    def dataset(self, split):
        vars(self)[split] = Scaled(super().dataset(split), self)
        return vars(self)[split]

    def after_update(self, model):
        self.scale /= 2


class CurriculumInCollate(Recipe):
    """Each batch says how many updates there had been when it was made."""

    checkpointed = ("updates",)
    updates = 0

    def collate(self, samples):
        return [*super().collate(samples), self.updates]

    def step(self, model, batch):
        late_by = torch.tensor(float(gradsum.progress().steps_done - batch[2]))
        return gradsum.Output({"loss": super().step(model, batch)}, {"late_by": late_by})

    def after_update(self, model):
        self.updates += 1


class CountingSample(Mapping):
    """Its last field says how many updates its process had made when it was collated."""

    updates = 0

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __getitem__(self, key):
        return getattr(self, key)

    def __iter__(self):
        return iter(("x", "y", "updates"))

    def __len__(self):
        return 3


class DefaultCollate(Recipe):
    def dataset(self, split):
        return (
            [CountingSample(*each) for each in super().dataset(split)] if split == "train" else None
        )

    def step(self, model, batch):
        late_by = (CountingSample.updates - batch["updates"]).float()
        loss = super().step(model, [batch["x"], batch["y"]])
        return gradsum.Output({"loss": loss}, {"late_by": late_by})

    def after_update(self, model):
        CountingSample.updates += 1


class ChangingTheDataset(Curriculum):
    def after_update(self, model):
        self.train.is_noisy = False
