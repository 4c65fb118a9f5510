"""Lightning's validation loop. Its batches run on any device, and its end on one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gradsum
from gradsum._lightning_attributes import StepAttributes
from gradsum._lightning_log import EpochValues, LogCalls, entries_in, with_both_names
from gradsum._lightning_module import Module
from gradsum._metric_states import is_metric

_START_HOOKS = ("on_validation_start", "on_validation_epoch_start")


class Validation:
    def __init__(self, module: Module, calls: LogCalls, attributes: StepAttributes) -> None:
        self._module, self._calls, self._attributes = module, calls, attributes
        self.is_running = False
        # Set while `end` runs.
        self._values: EpochValues | None = None

    def values_so_far(self) -> dict[str, float]:
        return with_both_names(self._values.values()) if self._values else {}

    def step(self, batch: Any, batch_idx: int) -> gradsum.Output:
        module = self._module
        if not module.defines("validation_step"):
            raise gradsum.InputError(
                "the LightningModule has no validation_step, so the task's "
                'dataset("eval") must return None'
            )
        with self._running():
            # What a call changes doesn't last, so each batch needs these hooks.
            with self._calls.in_step():
                self._start(resets_metrics=batch_idx == 0)
            with self._calls.in_step() as collect, self._attributes.taken(collect, validates=True):
                batch = module.prepare_batch(batch)
                module.call("on_validation_batch_start", batch, batch_idx)
                output = module.call_step("validation_step", batch, batch_idx)
                module.call("on_validation_batch_end", output, batch, batch_idx)
        return gradsum.Output(collect={**collect, "samples": gradsum.progress().samples})

    def end(self) -> dict[str, float]:
        """Return the metrics. The metric objects have been updated by now."""
        with self._running():
            values = self._values = EpochValues(self._module, {})
            self._start(resets_metrics=False)
            values.add(self._calls.take(), 1)
            for collected in gradsum.collected():
                self._attributes.apply(collected)
                # An evaluation has one record, so every value is taken over the epoch.
                entries = [entry._replace(on_epoch=True) for entry in entries_in(collected)]
                values.add(entries, collected["samples"])
            results = values.end("on_validation_epoch_end", self._calls)
            self._module.call("on_validation_end")
        return with_both_names(results)

    def _start(self, resets_metrics: bool) -> None:
        """Metric objects keep their updates, so only the first batch may reset them."""
        hooks = list(filter(self._module.defines, _START_HOOKS))
        with contextlib.ExitStack() as stack:
            if hooks and not resets_metrics:
                for metric in filter(is_metric, self._module.module.modules()):
                    stack.enter_context(_without_reset(metric))
            for hook in hooks:
                self._module.call(hook)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.is_running = True
        try:
            yield
        finally:
            self.is_running, self._values = False, None


@contextlib.contextmanager
def _without_reset(metric: Any) -> Iterator[None]:
    attributes = vars(metric)
    own, attributes["reset"] = attributes.get("reset"), lambda: None
    try:
        yield
    finally:
        attributes["reset"] = own
        if own is None:
            del attributes["reset"]
