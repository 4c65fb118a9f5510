"""Reads, swaps and adds up the states of torchmetrics objects, without importing torchmetrics."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gradsum._pieces import moved

State = dict[str, Any]

_CACHES = ("_computed", "_forward_cache")
_BOOKKEEPING = (*vars(torch.nn.Module()), "_defaults", "_persistent", "_reductions", *_CACHES)
# By the name of a state's dist_reduce_fx. Each gets the state, an update's state and the default.
_REDUCTIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "dim_zero_sum": lambda state, more, default: state + (more - default.to(more.device)),
    "dim_zero_max": lambda state, more, _: torch.maximum(state, more),
    "dim_zero_min": lambda state, more, _: torch.minimum(state, more),
    "dim_zero_cat": lambda state, more, _: state.extend(more) or state,
}


def is_metric(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric)


def is_collection(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.MetricCollection)


def is_torchmetrics_own(metric: object) -> bool:
    return type(metric).__module__.startswith("torchmetrics.")


def adds_up(metric: Any) -> bool:
    """Whether the states of separate updates can be added, in place of sending their arguments."""
    # An aggregator's update may be given a mean, which only the whole batch decides.
    is_aggregator = isinstance(metric, sys.modules["torchmetrics.aggregation"].BaseAggregator)
    if is_aggregator or metric.full_state_update or len(_with_inner(metric)) > 1:
        return False
    # A user's own metric may keep data that it has not registered as a state.
    if not is_torchmetrics_own(metric) and _unregistered_containers(metric):
        return False
    return bool(metric._defaults) and all(
        (name := _reduction_of(metric, key)) in _REDUCTIONS
        and (name == "dim_zero_cat") == isinstance(default, list)
        for key, default in metric._defaults.items()
    )


def sum_of_sums(metric: Any, state: State) -> Any:
    keys = (key for key in state if _reduction_of(metric, key) == "dim_zero_sum")
    return sum((state[key] - metric._defaults[key].to(metric.device)).sum() for key in keys)


def add_state(metric: Any, state: State) -> None:
    for key, more in moved(state, metric.device).items():
        reduction = _REDUCTIONS[_reduction_of(metric, key)]
        setattr(metric, key, reduction(getattr(metric, key), more, metric._defaults[key]))
    metric._update_count += 1
    metric._computed = None


def read_state(metric: Any) -> State:
    """With the tensors and counters that a wrapper keeps beside its registered states."""
    return {
        key: value
        for key, value in vars(metric).items()
        if key in metric._defaults
        or (key not in _CACHES and type(value) in (torch.Tensor, int, float))
    }


def load_state(metric: Any, state: State) -> None:
    vars(metric).update(moved(state, metric.device), _computed=None)


def size_in_bytes(value: Any) -> int:
    return sum(getattr(leaf, "nbytes", 8) for leaf in tree_leaves(value))


@contextlib.contextmanager
def changes_undone(metric: Any, *, afresh: bool) -> Iterator[None]:
    """Inside, the metric has a copy of its state, or the state that a reset gives."""
    saved = [(each, dict(vars(each))) for each in _with_inner(metric)]
    for each, attributes in saved:
        vars(each).update({key: attributes[key].copy() for key in _unregistered_containers(each)})
        # ClasswiseWrapper has the `_defaults` of its inner metric, but not the states.
        for key in each._defaults.keys() & attributes.keys():
            value = each._defaults[key] if afresh else attributes[key]
            copy = list(value) if isinstance(value, list) else value.to(each.device, copy=True)
            setattr(each, key, copy)
        if afresh:
            vars(each).update(dict.fromkeys(_CACHES), _update_count=0)
    try:
        yield
    finally:
        # A new attribute stays, since some metrics note their input's type for compute.
        for each, attributes in saved:
            vars(each).update(attributes)


def _unregistered_containers(metric: Any) -> list[str]:
    return [
        key
        for key, value in vars(metric).items()
        if isinstance(value, list | dict | set) and key not in (*metric._defaults, *_BOOKKEEPING)
    ]


def _with_inner(metric: Any) -> list[Any]:
    return list(filter(is_metric, metric.modules()))


def _reduction_of(metric: Any, key: str) -> str:
    return getattr(metric._reductions[key], "__name__", "")
