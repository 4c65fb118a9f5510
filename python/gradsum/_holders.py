"""Finds the objects whose attributes a step may keep state in."""

import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast

from torch import nn

from gradsum._contents import entries_of
from gradsum._metric_states import is_metric

# How many references in a row to follow from the model or the task.
_DEEPEST = 2
MODULES_OWN = frozenset(vars(nn.Module())) - {"training"}


class Holder(NamedTuple):
    """The attributes of one object."""

    prefix: str
    owner: object
    attributes: dict[str, Any]
    # The attributes that belong to torch.
    skipped: frozenset[str]
    is_in_model: bool


def find_holders(model: nn.Module, task: object, unwatched: list[Any]) -> list[Holder]:
    """The model's holders come first. The task's holders have the prefix "self."."""
    seen = {*map(id, unwatched), id(task)}
    holders = list(_of_module(model, "", True, seen))
    holders.append(Holder("self.", task, vars(task), frozenset(), False))
    level = holders
    for _ in range(_DEEPEST):
        level = [found for holder in level for found in _referred_to(holder, seen)]
        holders = holders + level
    return holders


def _of_module(root: nn.Module, prefix: str, is_in_model: bool, seen: set[int]) -> Iterator[Holder]:
    for name, module in root.named_modules():
        if id(module) in seen:
            continue
        seen.add(id(module))
        path = f"{prefix}{name}.".removeprefix(".") if name else prefix
        # torch.compile's wrapper only passes attributes on.
        if "_orig_mod" in module._modules:
            continue
        path = path.replace("_orig_mod.", "")
        # The Collector looks after a metric object's state.
        yield Holder(
            path, module, {} if is_metric(module) else vars(module), MODULES_OWN, is_in_model
        )
        for tensors in (module._buffers, module._parameters):
            if isinstance(tensors, dict):  # TorchScript has its own kind
                yield Holder(path, module, tensors, frozenset(), is_in_model)


def _referred_to(holder: Holder, seen: set[int]) -> Iterator[Holder]:
    for key, value in list(holder.attributes.items()):
        if key in holder.skipped:
            continue
        entries = ((f"{key}[{i}]", entry) for i, entry in enumerate(entries_of(value)))
        for name, found in ((key, value), *entries):
            prefix = f"{holder.prefix}{name}."
            if isinstance(found, nn.Module):
                yield from _of_module(found, prefix, False, seen)
            elif id(found) not in seen and may_hold_state(cast(Any, type(found))):
                seen.add(id(found))
                yield Holder(prefix, found, vars(found), frozenset(), holder.is_in_model)


@functools.cache
def may_hold_state(kind: Any) -> bool:
    """A library's objects, such as loggers, are skipped unless they have a state_dict."""
    if not has_attributes(kind):
        return False
    return kind is SimpleNamespace or hasattr(kind, "state_dict") or is_users_class(kind)


def has_attributes(kind: type) -> bool:
    """Whether its objects are data with a __dict__, and not code."""
    is_code = issubclass(kind, type | ModuleType | FunctionType | MethodType)
    return kind.__dictoffset__ != 0 and not is_code


def is_users_class(kind: type) -> bool:
    if kind.__module__.startswith("gradsum."):
        return False
    # A class that gradsum.train has brought from a script or a notebook.
    if kind.__module__ == "__main__":
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is not None and not (
        "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))
    )
