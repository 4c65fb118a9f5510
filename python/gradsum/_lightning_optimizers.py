"""A LightningModule's optimizer and schedulers, stepped when Lightning's Trainer steps them."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradsum._errors import InputError
from gradsum._lightning_module import Module


def configure(module: Module) -> tuple[list[Any], list[Any]]:
    """Return the optimizer, if there is one, and Lightning's LRSchedulerConfigs."""
    if not module.defines("configure_optimizers"):
        return [], []
    returned = module.call("configure_optimizers")
    if returned is None:
        return [], []
    # Lightning's own reading of the many forms that the hook may return.
    forms = module.library("core.optimizer")
    optimizers, schedulers, monitor = forms._configure_optimizers(returned)
    if len(optimizers) > 1:
        raise InputError(
            "configure_optimizers returns several optimizers, which Lightning allows only with "
            "manual optimization; derive the task from gradsum.Task, which steps all of them"
        )
    return optimizers, forms._configure_schedulers_automatic_opt(schedulers, monitor)


def step_schedulers(
    module: Module, interval: str, count: int, monitored: Mapping[str, float] | None = None
) -> None:
    """`count` is of the batches in the epoch, or of the epochs. Plateaus get `monitored`."""
    for config in module.module.trainer.lr_scheduler_configs:
        is_due = config.interval == interval and count % config.frequency == 0
        if not is_due or config.reduce_on_plateau != (monitored is not None):
            continue
        if monitored is None:
            module.call("lr_scheduler_step", config.scheduler, None)
        elif config.monitor in monitored:
            value = torch.tensor(monitored[config.monitor])
            module.call("lr_scheduler_step", config.scheduler, value)
        elif config.strict:
            raise InputError(
                f'a scheduler monitors "{config.monitor}", but the module has logged only '
                f"{', '.join(monitored) or 'nothing'} so far. Log it, have the job evaluate "
                'before the scheduler\'s step, or give the scheduler "strict": False'
            )


class OwnOptimizerStep:
    """An optimizer whose step is the module's optimizer_step."""

    def __init__(
        self, optimizer: Any, step: Callable[[Any, Any], None], loss: Callable[[], Any]
    ) -> None:
        """`step` gets the optimizer and a closure, which returns what `loss` gives."""
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise _needs_new_gradients(type(optimizer).__name__)
        self.optimizer, self._step, self._loss = optimizer, step, loss

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    def step(self) -> None:
        calls = itertools.count()

        def closure() -> Any:
            if next(calls) > 0:
                raise _needs_new_gradients("optimizer_step")
            return self._loss()

        self._step(self.optimizer, closure)


def _needs_new_gradients(who: str) -> InputError:
    return InputError(
        f"{who} runs the training step several times for one update, but gradsum computes one "
        "gradient for each batch.\nFix: use an optimizer that needs only the parameters' grad"
    )
