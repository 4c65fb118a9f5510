"""A task's own optimizers: checks them, steps them, and keeps `step` away from them."""

import contextlib
import inspect
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradsum._errors import InputError, type_name

_HOW_TO_RETURN = """\
Fix: return the optimizers alone, and keep a scheduler on the task:

    checkpointed = ("schedule",)

    def configure_optimizers(self, model):
        optimizer = torch.optim.AdamW(model.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
        return optimizer

    def after_update(self, model):
        self.schedule.step()"""


def is_optimizer(value: object) -> bool:
    """Wrappers and home-made optimizers need not derive from torch's class."""
    if isinstance(value, LRScheduler | type) or not callable(getattr(value, "step", None)):
        return False
    return hasattr(value, "param_groups") or hasattr(value, "state_dict")


def is_scheduler(value: object) -> bool:
    return isinstance(value, LRScheduler) or (
        isinstance(getattr(value, "__dict__", {}).get("optimizer"), Optimizer)
        and hasattr(type(value), "step")
        and not hasattr(value, "zero_grad")
    )


class Optimizers:
    def __init__(self, returned: object, model_tensors: Iterable[torch.Tensor]) -> None:
        """`returned` is the result of configure_optimizers."""
        self.all = [] if returned is None else _as_list(returned)
        self._in_model = set(map(id, model_tensors))
        self._schedulers: list[Any] = []
        self._in_task_step = False
        for optimizer in self.all:
            _check_kind(optimizer)
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                optimizer.register_step_pre_hook(self._refuse_in_task_step)
        self._checked_groups = 0
        self._check_new_groups()

    def learning_rate(self) -> float:
        """NaN if the optimizer has none."""
        rate = next((group.get("lr") for group in self._groups()), None)
        return math.nan if rate is None else float(rate)

    def parameters_outside_model(self) -> list[torch.Tensor]:
        parameters = (p for group in self._groups() for p in group["params"])
        return [p for p in parameters if id(p) not in self._in_model]

    def step(self) -> None:
        self._check_new_groups()
        for optimizer in self.all:
            try:
                optimizer.step()
            except Exception as error:
                if "closure" in str(error).lower():
                    raise _needs_closure(optimizer) from error
                error.add_note(f"in the step of the task's optimizer {type(optimizer).__name__}")
                raise

    def guard(self, schedulers: list[Any]) -> None:
        """Have `left_alone` watch these too."""
        self._schedulers = schedulers

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """Surrounds the task's step, which a device may call any number of times for one update."""
        before, self._in_task_step = self._schedule_position(), True
        try:
            yield
        finally:
            self._in_task_step = False
        if self._schedule_position() != before:
            raise InputError(
                "the task's step advances a scheduler or sets a learning rate, but a device may "
                "call step several times for one update, or not at all.\n"
                "Fix: do that in after_update or before_update. In a LightningModule, do it in "
                "optimizer_step"
            )

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all for group in _groups_of(optimizer)]

    def _schedule_position(self) -> list[object]:
        rates = (group.get("lr") for group in self._groups())
        # Reading a tensor's value would wait for its GPU.
        return [
            *((id(r), r._version) if isinstance(r, torch.Tensor) else r for r in rates),
            *(getattr(scheduler, "last_epoch", None) for scheduler in self._schedulers),
        ]

    def _refuse_in_task_step(self, *_: object) -> None:
        if self._in_task_step:
            raise InputError(
                "the task's step calls an optimizer's step, but it has only a share's gradient.\n"
                "Fix: only return the loss. gradsum steps every optimizer after the batch"
            )

    def _check_new_groups(self) -> None:
        if (count := len(self._groups())) == self._checked_groups:
            return
        self._checked_groups = count
        for parameter in self.parameters_outside_model():
            if parameter.requires_grad:
                raise InputError(
                    f"an optimizer has a parameter of shape {list(parameter.shape)} that is not "
                    "the model's, so its gradient would not be summed over the devices.\n"
                    "Fix: make it a parameter of the model, or its module a submodule. If you set "
                    "its grad yourself, as for a master copy, call requires_grad_(False) on it"
                )


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    if hasattr(optimizer, "param_groups"):
        return list(optimizer.param_groups)
    inner = (v for v in getattr(optimizer, "__dict__", {}).values() if isinstance(v, Optimizer))
    return [group for each in inner for group in _groups_of(each)]


def _as_list(returned: object) -> list[Any]:
    is_sequence = isinstance(returned, list | tuple) and len(returned) > 0
    entries = list(returned) if is_sequence else [returned]  # type: ignore[call-overload]
    for entry in entries:
        if not is_optimizer(entry):
            what = f"a {type(returned).__name__} that holds " if is_sequence else ""
            raise InputError(
                f"the task's configure_optimizers returned {what}{type_name(entry)}, but it must "
                f"return an optimizer or a list of optimizers.\n{_HOW_TO_RETURN}"
            )
    if len(set(map(id, entries))) < len(entries):
        raise InputError("the task's configure_optimizers returned the same optimizer twice")
    return list(entries)


def _check_kind(optimizer: Any) -> None:
    # The class's method, since a scheduler hides the signature of the object's own.
    step = getattr(type(optimizer), "step", None)
    if inspect.isfunction(step):
        try:
            inspect.signature(step).bind(optimizer)
        except TypeError:
            raise _needs_closure(optimizer) from None
    has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
    if has_modes and not isinstance(optimizer, nn.Module):
        raise InputError(
            f"the optimizer {type(optimizer).__name__} has train() and eval(), which swap the "
            "model's weights, so evaluation and the final model would have the wrong ones.\n"
            "Fix: use an optimizer without modes. To evaluate averaged weights, keep a frozen copy "
            "in the model, and update it in after_update"
        )


def _needs_closure(optimizer: object) -> InputError:
    return InputError(
        f"the step of the optimizer {type(optimizer).__name__} needs a closure or another "
        "argument, but gradsum computes one gradient for each batch and calls step() with none.\n"
        "Fix: use an optimizer that needs only the parameters' grad"
    )
