"""A task for a LightningModule, from `lightning` or from `pytorch_lightning`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import gradsum
from gradsum._lightning_fit import Fit, starting_position
from gradsum._lightning_module import Module

__all__ = ["Task"]

_STATE = ("_lightning_position", "_lightning_schedulers")


class Task(gradsum.Task):
    """Define `model`, which returns a LightningModule with automatic optimization, and `dataset`.

    A subclass that defines one of the hooks must call this class's hook too.
    """

    checkpointed = _STATE

    logger: Any = None
    """A Lightning logger, for the module's own use of `self.logger`."""
    datamodule: Any = None
    """For the module's own use of `self.trainer.datamodule`."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not isinstance(cls.checkpointed, str):
            cls.checkpointed = tuple(dict.fromkeys([*cls.checkpointed, *_STATE]))  # type: ignore[assignment]

    def after_model(self, model: Any) -> None:
        self._lightning_position = starting_position()
        self._lightning_schedulers: list[Any] = []
        # A plain attribute of the task, so that it commits wherever the module sets it.
        self._lightning_should_stop = False
        self._fit = Fit(self, Module(model))
        self._fit.set_up()

    def configure_optimizers(self, model: Any) -> Any:
        return self._fit.begin()

    def step(self, model: Any, batch: Any) -> gradsum.Output:
        batch_number = gradsum.progress().eval_batch
        if batch_number is None:
            return self._fit.training_step(batch)
        return self._fit.validation.step(batch, batch_number)

    def before_update(self, model: Any) -> None:
        self._fit.before_optimizer_step()

    def after_update(self, model: Any) -> None:
        self._fit.after_optimizer_step()

    def evaluate(self, predictions: list[Any]) -> Mapping[str, float]:
        return self._fit.validation.end()

    def after_evaluation(self, model: Any, results: dict[str, Any]) -> None:
        self._fit.after_validation(results)

    def save(self, model: Any, folder: Path) -> None:
        """Write model.ckpt, for the module's load_from_checkpoint."""
        torch.save(self._fit.checkpoint(), folder / "model.ckpt")
