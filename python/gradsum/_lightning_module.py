"""Calls a LightningModule's hooks, and refuses a module that needs what gradsum can't give."""

import importlib
import inspect
from types import ModuleType
from typing import Any

from gradsum._errors import InputError

_CANNOT_HONOUR = {
    "backward": "gradsum runs backward itself. Change the gradients in on_before_optimizer_step",
    "optimizer_zero_grad": "gradsum clears the gradients after each step. Remove it",
    "configure_callbacks": "gradsum runs no callbacks. Move their code into the module's hooks",
    "configure_sharded_model": "each device has the whole model. Build it in configure_model",
    "on_validation_model_eval": "gradsum calls eval() itself. Set modes in on_validation_start",
}
_LOGGER_METHODS = ("experiment", "log_metrics", "log_image", "log_hyperparams", "log_dir", "name")


class Module:
    def __init__(self, model: Any) -> None:
        self.module = getattr(model, "_orig_mod", model)
        bases = [kind for kind in type(self.module).__mro__ if kind.__name__ == "LightningModule"]
        if not bases:
            raise InputError(
                f"the task's model() returned a {type(self.module).__name__}, which is not a "
                "LightningModule; derive the task from gradsum.Task, and define step"
            )
        self._base = bases[-1]
        # The hook that is running, which decides the defaults of `log`.
        self.hook = ""

    def library(self, name: str = "") -> ModuleType:
        """A module of whichever Lightning package this module is from."""
        package = self._base.__module__.removesuffix(".core.module")
        return importlib.import_module(f"{package}.{name}".rstrip("."))

    def with_inner(self) -> list[Any]:
        return [each for each in self.module.modules() if isinstance(each, self._base)]

    def defines(self, hook: str) -> bool:
        own = getattr(self.module, hook, None)
        return getattr(own, "__func__", own) is not getattr(self._base, hook, None)

    def check(self) -> None:
        name = type(self.module).__name__
        if not self.module.automatic_optimization:
            raise InputError(
                f"{name} sets automatic_optimization = False, but each device has only a share's "
                "gradient until training_step has returned.\nFix: derive the task from "
                "gradsum.Task, whose optimizers may take turns, as in the GAN example"
            )
        if not self.defines("training_step"):
            raise InputError(f"{name} has no training_step")
        if "dataloader_iter" in inspect.signature(self.module.training_step).parameters:
            raise InputError(
                f"the training_step of {name} takes a dataloader_iter, but gradsum makes the "
                "batches; take a batch"
            )
        for hook, reason in _CANNOT_HONOUR.items():
            if self.defines(hook):
                raise InputError(f"{name} defines {hook}, but {reason}")

    def call(self, hook: str, *args: Any, **kwargs: Any) -> Any:
        outer, self.hook = self.hook, hook
        try:
            return getattr(self.module, hook)(*args, **kwargs)
        except AttributeError as error:
            if error.obj is not None or error.name not in _LOGGER_METHODS or self.module.logger:
                raise
            raise InputError(
                f"{hook} uses self.logger.{error.name}, but the module has no logger.\nFix: set "
                "self.logger to a Lightning logger in the task's constructor"
            ) from error
        finally:
            self.hook = outer

    def call_step(self, hook: str, batch: Any, batch_idx: int) -> Any:
        """As in Lightning, a step may leave batch_idx out."""
        try:
            inspect.signature(getattr(self.module, hook)).bind(batch, batch_idx)
        except TypeError:
            return self.call(hook, batch)
        return self.call(hook, batch, batch_idx)

    def prepare_batch(self, batch: Any) -> Any:
        if self.defines("on_before_batch_transfer") or self.defines("transfer_batch_to_device"):
            batch = self.call("on_before_batch_transfer", batch, 0)
            batch = self.call("transfer_batch_to_device", batch, self.module.device, 0)
        return self.call("on_after_batch_transfer", batch, 0)


class MissingBatch:
    """Stands for the batch in a hook that runs when no device has all of it."""

    def __init__(self, hook: str) -> None:
        self._hook = hook

    def _refuse(self, *_: object) -> Any:
        raise InputError(
            f"{self._hook} uses its batch, but the batch is spread over the devices.\nFix: return "
            "what the hook needs from the step in a dict, and take it from `outputs`"
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse
