"""What a LightningModule sees as `self.trainer`: a Trainer with one device."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

import gradsum

if TYPE_CHECKING:
    from gradsum._lightning_fit import Fit


class NotOfferedError(gradsum.InputError, AttributeError):
    """It is an AttributeError too, so that hasattr works."""


class Trainer:
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    sanity_checking = testing = predicting = fast_dev_run = barebones = False
    progress_bar_callback = checkpoint_callback = None
    # The job's clip_grad_norm comes after the module's hooks.
    gradient_clip_val = gradient_clip_algorithm = None
    callbacks = ()

    def __init__(self, fit: "Fit") -> None:
        self._fit = fit
        self.lightning_module = self.model = fit.module.module
        self.precision_plugin = fit.module.library("plugins.precision").Precision()
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        raise NotOfferedError(
            f"the LightningModule uses self.trainer.{name}, which gradsum doesn't have. "
            "Give that value to the module's constructor"
        )

    @property
    def current_epoch(self) -> int:
        return self._fit.position["epoch"]

    @property
    def global_step(self) -> int:
        return gradsum.progress().steps_done

    @property
    def estimated_stepping_batches(self) -> int:
        return _known(gradsum.progress().total_steps, "the number of steps")

    @property
    def max_steps(self) -> int:
        """As in Lightning, the limit that the job doesn't set is -1."""
        return -1 if gradsum.progress().total_epochs else self.estimated_stepping_batches

    @property
    def num_training_batches(self) -> int:
        return _known(gradsum.progress().steps_per_epoch, "the length of an epoch")

    @property
    def max_epochs(self) -> int:
        return gradsum.progress().total_epochs or -1

    @property
    def is_last_batch(self) -> bool:
        return self._fit.batch_idx + 1 == self.num_training_batches

    @property
    def validating(self) -> bool:
        return self._fit.validation.is_running

    evaluating = validating

    @property
    def training(self) -> bool:
        return not self.validating

    @property
    def is_global_zero(self) -> bool:
        """Every share of a batch must take the same branch, and only one device ends validation."""
        now = gradsum.progress()
        return now.is_leader or now.samples is not None or self.validating

    @property
    def global_rank(self) -> int:
        return 0 if self.is_global_zero else 1

    local_rank = node_rank = global_rank

    @property
    def should_stop(self) -> bool:
        return bool(self._fit.task._lightning_should_stop)

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._fit.task._lightning_should_stop = bool(value)

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(value) for name, value in self._fit.latest_values().items()}

    logged_metrics = callback_metrics

    @property
    def logger(self) -> Any:
        """One device writes, and not in a call that only tries the task out."""
        now = gradsum.progress()
        ends_validation = self.validating and now.samples is None
        if self._fit.task.logger is None or now.is_leader or ends_validation:
            return self._fit.task.logger
        return self._fit.module.library("loggers.logger").DummyLogger()

    @property
    def loggers(self) -> list[Any]:
        return [] if self.logger is None else [self.logger]

    @property
    def datamodule(self) -> Any:
        if self._fit.task.datamodule is None:
            raise gradsum.InputError(
                "the LightningModule uses self.trainer.datamodule.\n"
                "Fix: set self.datamodule in the task's constructor"
            )
        return self._fit.task.datamodule

    @property
    def strategy(self) -> SimpleNamespace:
        return SimpleNamespace(
            _lightning_optimizers=self.optimizers,
            root_device=self.lightning_module.device,
            barrier=lambda *_, **__: None,
            **dict.fromkeys(("all_gather", "reduce", "broadcast"), lambda value, *_, **__: value),
        )


def _known(count: int | None, what: str) -> int:
    if count is None:
        raise gradsum.InputError(
            f"the LightningModule asks self.trainer for {what}, which is not known in setup, nor "
            "with a stream that has no length. Ask in configure_optimizers, or give that number to "
            "the module's constructor"
        )
    return count
