"""Refuses a task whose `checkpointed` is wrong or incomplete."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from gradsum._contents import THOROUGH, entries_of
from gradsum._errors import InputError, suggest, type_name
from gradsum._known_objects import KnownObjects, Owner
from gradsum._optimizers import is_scheduler
from gradsum._task import Task


def checkpointed_names(task: Task) -> list[str]:
    """Also gives the task its own attribute where only its class has one."""
    names: Any = task.checkpointed
    if isinstance(names, str):
        raise InputError(f'the task\'s checkpointed is a string; write checkpointed = ("{names}",)')
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InputError(
            'the task\'s checkpointed must be a tuple of attribute names, such as ("schedule",)'
        )
    for name in names:
        if name in vars(task):
            continue
        if not hasattr(type(task), name):
            hint = suggest(name, vars(task).keys() - {"folder"})
            raise InputError(
                f'the task\'s checkpointed names "{name}", but the task has no such attribute'
                f"{f'; {hint}' if hint.endswith('?') else ''}\n"
                "Fix: set it in the constructor or in configure_optimizers, if only to None"
            )
        if hasattr(value := getattr(type(task), name), "__get__"):
            raise InputError(
                f'the task\'s checkpointed names "{name}", which is a property or a method; '
                "name the attribute that holds the value"
            )
        vars(task)[name] = value
    return sorted(set(names))


def check_named_value(name: str, value: object, is_data: Callable[[object], bool]) -> None:
    """`is_data` tells whether a value is stored by its contents."""
    for leaf in _leaves(value, depth=0):
        is_record = dataclasses.is_dataclass(leaf) or isinstance(leaf, SimpleNamespace)
        if not (has_state_dict(leaf) or is_record or is_data(leaf)):
            raise not_storable(f"self.{name}", type_name(leaf))


def has_state_dict(value: object) -> bool:
    return all(hasattr(type(value), method) for method in ("state_dict", "load_state_dict"))


def not_storable(path: str, what: str) -> InputError:
    return InputError(
        f'"{path}" holds {what}, which can\'t be stored as plain data, so a checkpoint or a worker '
        "that joins would lose it.\nFix: keep state in numbers, strings, tensors and containers of "
        "them, or in an object with state_dict and load_state_dict. Make functions and such "
        "objects in configure_optimizers"
    )


def check_all_named(known: KnownObjects, trained: Iterable[torch.Tensor], task: Task) -> None:
    """`trained` has the optimizers' parameters that are not the model's."""
    trained_ids = set(map(id, trained))
    for owner in known.owners:
        if owner.is_declared or not owner.path.startswith("self."):
            continue
        if is_scheduler(owner.value):
            raise not_named(owner, "is a scheduler", task)
        if isinstance(owner.value, nn.Module) and trained_ids & {
            *map(id, owner.value.parameters())
        }:
            raise not_named(owner, "is a module that an optimizer trains", task)


def not_named(owner: Owner, problem: str, task: Task) -> InputError:
    name = owner.path.split(".")[1].partition("[")[0]
    names = ", ".join(f'"{each}"' for each in (*task.checkpointed, name))
    return InputError(
        f'the task\'s "{name}" {problem}, but it is not named in checkpointed, which says what '
        "checkpoints and workers that join must get.\n"
        f"Fix: write checkpointed = ({names}{'' if task.checkpointed else ','}) in the task's class"
    )


def _leaves(value: object, depth: int) -> Iterator[object]:
    entries = entries_of(value, THOROUGH.entries)
    if not entries or depth > 8:
        yield value
        return
    for entry in entries:
        yield from _leaves(entry, depth + 1)
