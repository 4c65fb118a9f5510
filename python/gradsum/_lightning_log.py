"""A LightningModule's `self.log`: what is recorded for a step, and what for an epoch."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch

import gradsum
from gradsum._lightning_module import Module
from gradsum._metric_states import is_metric

_HOOKS_OF_A_TRAINING_BATCH = {
    *("training_step", "on_train_batch_start", "on_train_batch_end", "optimizer_step"),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping"),
}
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class Entry(NamedTuple):
    """One call of `log`."""

    name: str
    on_step: bool
    on_epoch: bool
    reduction: str
    # The path of a torchmetrics object in the module, or "" for a number.
    metric: str
    value: Any = None
    batch_size: Any = None


class _BatchSizes:
    """Tells a batch_size that counts something in each call from one that is a constant."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._varies, self._is_samples = False, True

    def is_count(self, size: float, samples: int) -> bool:
        self._first = size if self._first is None else self._first
        self._varies |= size != self._first
        self._is_samples &= size == samples
        return self._varies or self._is_samples


class LogCalls:
    """Takes the place of `log` on the module."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._entries: list[Entry] = []
        self._batch_sizes: defaultdict[str, _BatchSizes] = defaultdict(_BatchSizes)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *_: Any,
        batch_size: int | None = None,
        **others: Any,
    ) -> None:
        by_step = self._module.hook in _HOOKS_OF_A_TRAINING_BATCH
        reduction = _REDUCTIONS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
        if reduction is None:
            raise gradsum.InputError(f'self.log("{name}") needs mean, sum, max or min as reduce_fx')
        on_step = by_step if on_step is None else on_step
        on_epoch = not by_step if on_epoch is None else on_epoch
        metric = self._path_of(value, name) if isinstance(value, torch.nn.Module) else ""
        number = None if metric else _single_number(value, name)
        self._entries.append(Entry(name, on_step, on_epoch, reduction, metric, number, batch_size))

    def take(self) -> list[Entry]:
        entries, self._entries = self._entries, []
        return entries

    @contextlib.contextmanager
    def in_step(self) -> Iterator[dict[str, Any]]:
        """The dict gets the calls, in the form in which gradsum joins them over the batch."""
        earlier = self.take()
        collect: dict[str, Any] = {"self.log": {}, "log settings": {}}
        try:
            yield collect
            for entry in self._entries:
                key = entry.name
                while key in collect["self.log"]:
                    key += " again"
                collect["self.log"][key] = _joinable(entry)
                collect["log settings"][key] = (*entry[:5], self._batch_size_of(entry))
        finally:
            self._entries = earlier

    def _batch_size_of(self, entry: Entry) -> list[Any] | None:
        """The batch_size, and whether it is a count. A list must have an entry for each sample."""
        if entry.batch_size is None or not entry.on_epoch:
            return None
        size, samples = float(entry.batch_size), gradsum.progress().samples or 1
        return [(size, self._batch_sizes[entry.name].is_count(size, samples))] + [None] * (
            samples - 1
        )

    def _path_of(self, metric: object, name: str) -> str:
        for path, each in self._module.module.named_modules():
            if each is metric and is_metric(each):
                return str(path)
        raise gradsum.InputError(
            f'self.log("{name}") needs a number, or one torchmetrics object that is an attribute '
            "of the module. For a MetricCollection, use self.log_dict"
        )


def entries_in(collected: dict[str, Any]) -> list[Entry]:
    """What LogCalls.in_step gave, for the whole batch."""
    entries = []
    for key, value in collected.get("self.log", {}).items():
        *settings, sizes = collected["log settings"][key]
        batch_size = None
        if sizes is not None:
            values, are_counts = zip(*filter(None, sizes), strict=True)
            batch_size = sum(values) if any(are_counts) or len(set(values)) > 1 else values[0]
        entries.append(Entry._make([*settings, value, batch_size]))
    return entries


class EpochValues:
    """Adds up an epoch's entries, in a dict of plain data that can go into checkpoints."""

    def __init__(self, module: Module, totals: dict[str, dict[str, Any]]) -> None:
        self._hooks, self._module, self._totals = module, module.module, totals

    def add(self, entries: list[Entry], samples: int) -> dict[str, float]:
        """Return the values that are to be recorded for this step."""
        for entry in entries:
            if entry.on_epoch:
                self._add(entry, samples if entry.batch_size is None else float(entry.batch_size))
        values = {entry.name: self._step_value(entry) for entry in entries if entry.on_step}
        return {name: _as_float(value, name) for name, value in values.items() if value is not None}

    def values(self, names: set[str] | None = None) -> dict[str, tuple[float, bool]]:
        """Each name's value, and whether the name also has a value for each step."""
        values = {}
        for name, total in self._totals.items():
            if names is not None and name not in names:
                continue
            if total["metric"]:
                value = _as_float(self._module.get_submodule(total["metric"]).compute(), name)
            else:
                value = total["value"] / total["weight"] if total["weight"] else float("nan")
            values[name] = value, total["on_step"]
        return values

    def end(self, hook: str, calls: LogCalls) -> dict[str, tuple[float, bool]]:
        """Run the hook for the epoch's end, and return `values` with what it has logged."""
        # First, since the hook may reset a metric object.
        before = self.values()
        self._hooks.call(hook)
        self.add(entries := calls.take(), 1)
        results = before | self.values({entry.name for entry in entries})
        for total in self._totals.values():
            if total["metric"]:
                self._module.get_submodule(total["metric"]).reset()
        self._totals.clear()
        return results

    def _add(self, entry: Entry, weight: float) -> None:
        is_first = entry.name not in self._totals
        total = self._totals.setdefault(
            entry.name, {"metric": entry.metric, "on_step": entry.on_step, "value": 0, "weight": 0}
        )
        if entry.metric:
            return
        value = _as_float(entry.value, entry.name)
        if entry.reduction == "mean":
            total["value"] += value * weight
            total["weight"] += weight
            return
        reduce: Any = {"sum": sum, "max": max, "min": min}[entry.reduction]
        total.update(value=value if is_first else reduce([total["value"], value]), weight=1)

    def _step_value(self, entry: Entry) -> Any:
        return (
            self._module.get_submodule(entry.metric)._forward_cache if entry.metric else entry.value
        )


def with_both_names(values: Mapping[str, tuple[float, bool]]) -> dict[str, float]:
    """Lightning adds "_epoch" to a name that also has values for each step."""
    forked = {f"{name}_epoch": value for name, (value, has_steps) in values.items() if has_steps}
    return {name: value for name, (value, _) in values.items()} | forked


def _single_number(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.reshape(()) if value.dim() > 0 else value
    if isinstance(value, gradsum.Mean | gradsum.Sum):
        return value
    return _as_float(value, name)


def _as_float(value: Any, name: str) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return float(value.detach())
    if isinstance(value, Real):
        return float(value)
    shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
    raise gradsum.InputError(
        f'self.log("{name}") needs one number, but has a {type(value).__name__}{shape}'
    )


def _joinable(entry: Entry) -> Any:
    """A sum over an epoch is taken for a sum over the samples too."""
    is_sum = entry.reduction == "sum" and isinstance(entry.value, float | torch.Tensor)
    return gradsum.Sum(entry.value) if is_sum else entry.value
