"""Lightning's loop for `fit`, cut into the pieces that a task's methods run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch

import gradsum
from gradsum._lightning_attributes import StepAttributes
from gradsum._lightning_log import Entry, EpochValues, LogCalls, entries_in, with_both_names
from gradsum._lightning_module import MissingBatch, Module
from gradsum._lightning_optimizers import OwnOptimizerStep, configure, step_schedulers
from gradsum._lightning_trainer import Trainer
from gradsum._lightning_validation import Validation


class Position(TypedDict):
    """The loop's state, as plain data."""

    epoch: int
    epoch_has_started: bool
    steps_before_epoch: int
    # The steps after which the schedulers, and then the rest of the loop's body, have run.
    steps_scheduled: int
    steps_finished: int
    # For EpochValues.
    totals: dict[str, dict[str, Any]]
    # The last value that was logged under each name.
    latest: dict[str, float]


def starting_position() -> Position:
    return Position(
        epoch=0,
        epoch_has_started=False,
        steps_before_epoch=0,
        steps_scheduled=0,
        steps_finished=0,
        totals={},
        latest={},
    )


class Fit:
    def __init__(self, task: Any, module: Module) -> None:
        self.task, self.module = task, module
        self._calls = LogCalls(module)
        self._attributes = StepAttributes(module.module)
        self.validation = Validation(module, self._calls, self._attributes)
        self._trainer = Trainer(self)
        self._left_in_eval: list[Any] = []
        # Within one step's hooks.
        self._batch_idx: int | None = None
        self._names_in_record: set[str] = set()

    @property
    def position(self) -> Position:
        """Loading a checkpoint may replace the dict."""
        position: Position = self.task._lightning_position
        return position

    @property
    def batch_idx(self) -> int:
        if self._batch_idx is not None:
            return self._batch_idx
        return gradsum.progress().steps_done - self.position["steps_before_epoch"]

    def latest_values(self) -> dict[str, float]:
        return self.position["latest"] | self.validation.values_so_far()

    def set_up(self) -> None:
        self.module.check()
        self._attach()
        self.module.call("prepare_data")
        self.module.call("setup", "fit")
        self.module.call("configure_model")
        self._attach()
        # Lightning keeps every part's mode. gradsum keeps the modes that a hook sets.
        root = self.module.module
        self._left_in_eval = [m for m in root.modules() if not m.training and m is not root]
        for each in root.modules():
            each.training = True

    def begin(self) -> Any:
        """Return the optimizer."""
        for each in self._left_in_eval:
            each.training = False
        optimizers, configs = configure(self.module)
        self._trainer.optimizers, self._trainer.lr_scheduler_configs = optimizers, configs
        self.task._lightning_schedulers = [config.scheduler for config in configs]
        for hook in ("on_fit_start", "on_train_start"):
            self.module.call(hook)
        self._start_epoch()
        EpochValues(self.module, self.position["totals"]).add(self._calls.take(), 1)
        if not optimizers or not self.module.defines("optimizer_step"):
            return optimizers or None
        return OwnOptimizerStep(optimizers[0], self._optimizer_step, self._loss)

    def training_step(self, batch: Any) -> gradsum.Output:
        with self._calls.in_step() as collect:
            # A finished run has been given more epochs.
            if not self.position["epoch_has_started"]:
                self.module.call("on_train_epoch_start")
            with self._attributes.taken(collect, validates=False):
                batch = self.module.prepare_batch(batch)
                if self.module.call("on_train_batch_start", batch, self.batch_idx) == -1:
                    raise gradsum.InputError(
                        "on_train_batch_start returns -1, but gradsum can't cut an epoch short; "
                        "give the task a sample_order with fewer samples"
                    )
                output = self.module.call_step("training_step", batch, self.batch_idx)
        if isinstance(output, gradsum.Output):
            return dataclasses.replace(output, collect={**output.collect, **collect})
        if isinstance(output, Mapping) and "loss" not in output:
            raise gradsum.InputError('training_step returned a dict with no "loss"')
        outputs = dict(output) if isinstance(output, Mapping) else {"loss": output}
        loss = outputs.pop("loss")
        if self.module.defines("on_train_batch_end"):
            collect["outputs"] = outputs
        return gradsum.Output(losses={} if loss is None else {"loss": loss}, collect=collect)

    def before_optimizer_step(self) -> None:
        self.position["epoch_has_started"] = True
        # It is kept, since the count of steps goes up before the last of this step's hooks.
        self._batch_idx = gradsum.progress().steps_done - self.position["steps_before_epoch"]
        self._names_in_record = set()
        (collected,) = gradsum.collected()
        self._attributes.apply(collected)
        self._record(entries_in(collected))
        optimizer = next(iter(self._trainer.optimizers), None)
        self.module.call("on_before_zero_grad", optimizer)
        if self.module.defines("on_before_backward"):
            self.module.call("on_before_backward", self._loss())
        self.module.call("on_after_backward")
        self.module.call("on_before_optimizer_step", optimizer)
        if self.module.defines("configure_gradient_clipping"):
            no_settings = {"gradient_clip_val": None, "gradient_clip_algorithm": None}
            self.module.call("configure_gradient_clipping", optimizer, **no_settings)
        if optimizer is not None:
            # Lightning's clipping covers only the optimizer's parameters.
            trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for parameter in self.module.module.parameters():
                if id(parameter) not in trained:
                    parameter.grad = None

    def after_optimizer_step(self) -> None:
        self._step_schedulers()
        if self.module.defines("on_train_batch_end"):
            outputs = {"loss": self._loss(), **gradsum.collected()[0].get("outputs", {})}
            batch = MissingBatch("on_train_batch_end")
            self.module.call("on_train_batch_end", outputs, batch, self.batch_idx)
        self._record(self._calls.take())
        if not gradsum.progress().evaluation_is_next:
            self._finish_step()
        self._batch_idx = None

    def after_validation(self, results: Mapping[str, Any]) -> None:
        metrics = {k.removeprefix("metric/"): v for k, v in results.items() if "metric/" in k}
        self.position["latest"] |= metrics
        self._names_in_record = set(metrics)
        if self.position["steps_finished"] < gradsum.progress().steps_done:
            # No hook has run for a step that was skipped.
            self._step_schedulers()
            self._finish_step()

    def checkpoint(self) -> dict[str, Any]:
        module = self.module.module
        checkpoint = {
            "epoch": self.position["epoch"],
            "global_step": self.position["steps_finished"],
            "pytorch-lightning_version": self.module.library().__version__,
            "state_dict": module.state_dict(),
        }
        if module.hparams:
            checkpoint[module.CHECKPOINT_HYPER_PARAMS_NAME] = getattr(module, "_hparams_name", None)
            checkpoint[module.CHECKPOINT_HYPER_PARAMS_KEY] = dict(module.hparams)
        self.module.call("on_save_checkpoint", checkpoint)
        return checkpoint

    def _attach(self) -> None:
        for each in self.module.with_inner():
            each.trainer = self._trainer
            # Not the bound method, which a deep copy of the module would copy with all of this.
            vars(each)["log"] = lambda *args, **kwargs: self._calls.log(*args, **kwargs)

    def _loss(self) -> torch.Tensor:
        return torch.tensor(_last_record()["loss"], device=self.module.module.device)

    def _optimizer_step(self, optimizer: Any, closure: Callable[[], Any]) -> None:
        epoch = self.position["epoch"]
        self.module.call("optimizer_step", epoch, self.batch_idx, optimizer, closure)

    def _record(self, entries: list[Entry]) -> None:
        totals = EpochValues(self.module, self.position["totals"])
        values = totals.add(entries, _last_record()["samples"])
        for name, value in values.items():
            gradsum.log(name, value)
        self._names_in_record |= values.keys()
        forked = {entry.name for entry in entries if entry.on_epoch} & values.keys()
        self.position["latest"] |= values | {f"{name}_step": values[name] for name in forked}

    def _step_schedulers(self) -> None:
        now = gradsum.progress()
        if self.position["steps_scheduled"] == now.steps_done:
            return
        self.position["steps_scheduled"] = now.steps_done
        step_schedulers(self.module, "step", now.steps_done - self.position["steps_before_epoch"])
        if now.epochs_done > self.position["epoch"]:
            step_schedulers(self.module, "epoch", self.position["epoch"] + 1)

    def _finish_step(self) -> None:
        """What Lightning does after a step and any validation that follows it."""
        now, position = gradsum.progress(), self.position
        position["steps_finished"] = now.steps_done
        batches = now.steps_done - position["steps_before_epoch"]
        step_schedulers(self.module, "step", batches, position["latest"])
        epoch_is_over = now.epochs_done > position["epoch"]
        if epoch_is_over or now.training_is_done or self._trainer.should_stop:
            self._end_training_epoch()
        if epoch_is_over:
            step_schedulers(self.module, "epoch", position["epoch"] + 1, position["latest"])
            position["epoch"], position["steps_before_epoch"] = now.epochs_done, now.steps_done
            position["epoch_has_started"] = False
        if now.training_is_done or self._trainer.should_stop:
            self._end_training()
        elif epoch_is_over:
            self._start_epoch()
        self._record(self._calls.take())

    def _start_epoch(self) -> None:
        self.position["epoch_has_started"] = True
        self.module.call("on_train_epoch_start")

    def _end_training_epoch(self) -> None:
        values = EpochValues(self.module, self.position["totals"])
        self.position["latest"] |= with_both_names(values.values())
        results = values.end("on_train_epoch_end", self._calls)
        self.position["latest"] |= with_both_names(results)
        for name, (value, has_steps) in results.items():
            own = f"{name}_epoch" if has_steps else name
            gradsum.log(f"{name}_train_epoch" if own in self._names_in_record else own, value)

    def _end_training(self) -> None:
        if self._trainer.should_stop:
            self._trainer.should_stop = False
            gradsum.stop()
        self.module.call("on_train_end")
        self.module.call("on_fit_end")
        self.module.call("teardown", "fit")


def _last_record() -> dict[str, Any]:
    return gradsum.progress().record or {}
