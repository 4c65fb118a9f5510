"""Saves and loads what a task's optimizers and hooks keep outside the model's state_dict.

The unit is one attribute of a known object. Declared state, which is the optimizers and what
`checkpointed` names, must be storable. Any other attribute is saved if it has changed since the
start and is storable, so that a logger or an open file is no obstacle.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradsum._contents import THOROUGH, entries_of, memory_of
from gradsum._errors import InputError, printable
from gradsum._known_objects import KnownObjects, Owner
from gradsum._model import Model
from gradsum._optimizers import Optimizers, is_scheduler
from gradsum._progress import progress
from gradsum._start_value import ABSENT, StartValue
from gradsum._state_checks import (
    check_all_named,
    check_named_value,
    checkpointed_names,
    has_state_dict,
    not_named,
    not_storable,
)
from gradsum._state_tensors import TensorReader, TensorWriter
from gradsum._state_tree import MissingObjectError, StateReader, StateWriter
from gradsum._task import Task
from gradsum._tree import NotPlainError

_FORMAT = 1
# An optimizer's settings that suit one kind of device.
_DEVICE_SETTINGS = ("fused", "foreach", "capturable")


@dataclass
class _Table:
    """One dict of an owner's attributes."""

    owner: Owner
    live: dict[str, Any]
    # The keys that are saved even if unchanged.
    always: set[str] = field(default_factory=set)
    start: dict[str, StartValue] = field(default_factory=dict)

    def keys_to_save(self) -> Iterator[str]:
        for key in dict.fromkeys([*self.live, *self.start]):
            if self.owner.belongs_to_torch(key):
                continue
            start = None if key in self.always else self.start.get(key)
            if start is None or start.differs_from(self.live.get(key, ABSENT)):
                yield key


class TaskState:
    def __init__(
        self,
        task: Task,
        model: Model,
        datasets: list[Any],
        optimizers: Optimizers,
        older: Container[int],
        is_local: Callable[[dict[str, Any], str], bool],
    ) -> None:
        """Call it right after configure_optimizers.

        `older` has the ids of the attributes' values from before that call. `is_local` tells
        whether each device keeps its own value of an attribute, as of a cache.
        """
        self._task, self._model, self._is_local = task, model, is_local
        self._tensors = {name: tensor for name, tensor, _ in reversed(model.state)}
        self.names = checkpointed_names(task)
        self.known = KnownObjects(task, model.module, datasets)
        declared = {f"optimizers[{i}]": each for i, each in enumerate(optimizers.all)}
        self.known.explore(declared | {f"self.{name}": vars(task)[name] for name in self.names})
        check_all_named(self.known, optimizers.parameters_outside_model(), task)
        writer = self._new_writer()
        for name in self.names:
            check_named_value(name, vars(task)[name], lambda value: _is_data(value, writer))

        self._model_memory = set(map(memory_of, self._tensors.values()))
        self._tables: dict[str, _Table] = {}
        # Declared state comes first, so that it never refers to a value that a load may skip.
        for owner in sorted(self.known.owners, key=lambda o: not self._is_required(o)):
            for kind, live in owner.tables().items():
                table = self._tables[f"{owner.path}:{kind}"] = _Table(owner, live)
                for key, value in live.items():
                    if owner.belongs_to_torch(key):
                        continue
                    if self._is_always_saved(owner, key, value, older):
                        table.always.add(key)
                    if key not in table.always or _is_unnamed_module(owner):
                        table.start[key] = StartValue(value, self._model_memory)

    def save(self) -> tuple[str, list[torch.Tensor]]:
        tensors = TensorWriter(self._tensors)
        writer = StateWriter(self.known, tensors)
        entries = [(n, t, key) for n, t in self._tables.items() for key in t.keys_to_save()]
        attributes = []
        for name, table, key in sorted(entries, key=lambda entry: not self._must_keep(*entry[1:])):
            with contextlib.suppress(NotPlainError):
                attributes.append([name, key, *self._write_attribute(table, key, writer)])
        tree = {
            "format": _FORMAT,
            "device": self._model.device.type,
            "classes": {o.path: type(o.value).__name__ for o in self._declared()},
            "modes": self._model.kept_modes(),
            "attributes": attributes,
            "state_dicts": {
                owner.path: self._write_state_dict(owner, tensors)
                for owner in self._declared()
                if _has_own_state_dict(owner.value)
            },
        }
        return json.dumps(tree, separators=(",", ":")), tensors.storages

    def load(self, text: str, storages: list[torch.Tensor]) -> None:
        tree = json.loads(text)
        self._check_fits(tree)

        def reader(in_place: bool, may_keep: bool = False) -> StateReader:
            on_cpu = tree["device"] == "cpu"
            tensors = TensorReader(
                storages, self._tensors, self._model.device, saved_on_cpu=on_cpu, may_keep=may_keep
            )
            return StateReader(self.known, tensors, in_place)

        moved = tree["device"] != self._model.device.type
        with _placed_as_torch_does(self._all_optimizers() if moved else []):
            self._reset_all_but({(name, key) for name, key, *_ in tree["attributes"]})
            if tree["state_dicts"]:
                # load_state_dict may need the groups that a hook has added.
                self._read_attributes(tree["attributes"], reader(in_place=True))
            for path, state in tree["state_dicts"].items():
                if (owner := self.known.find(path)) is not None:
                    with _reading(path):
                        owner.load_state_dict(reader(in_place=False).read(state))
            # Last, because load_state_dict may leave things out, or round them to another dtype.
            self._read_attributes(tree["attributes"], reader(in_place=True, may_keep=True))
        self._model.load_modes(tree["modes"])

    def _new_writer(self) -> StateWriter:
        return StateWriter(self.known, TensorWriter(self._tensors))

    def _declared(self) -> list[Owner]:
        return [owner for owner in self.known.owners if owner.is_declared]

    def _all_optimizers(self) -> list[Optimizer]:
        return [owner.value for owner in self.known.owners if isinstance(owner.value, Optimizer)]

    def _is_required(self, owner: Owner) -> bool:
        """Whether its attributes are the only record of state that must not be lost."""
        if isinstance(owner.value, Optimizer) and not owner.is_declared:
            return True
        return owner.is_declared and not _has_own_state_dict(owner.value)

    def _must_keep(self, table: _Table, key: str) -> bool:
        if table.owner.value is self._task:
            return key in self.names
        return self._is_required(table.owner)

    def _is_always_saved(self, owner: Owner, key: str, value: Any, older: Container[int]) -> bool:
        """A resumed run's configure_optimizers may see other weights than the first run's did."""
        if owner.value is self._task and key in self.names:
            return True
        if isinstance(owner.value, Optimizer) and key in ("state", "param_groups"):
            return True
        is_new = id(owner.value) not in older
        if is_new and self._is_required(owner) and not isinstance(owner.value, nn.Module):
            return True
        is_suspect = owner.is_declared or id(value) not in older
        return is_suspect and _holds_tensors(value, self._model_memory)

    def _write_attribute(self, table: _Table, key: str, writer: StateWriter) -> list[Any]:
        """Return no tree for a deleted attribute. Raise NotPlainError for one to leave out."""
        owner, value = table.owner, table.live.get(key, ABSENT)
        must_keep = self._must_keep(table, key)
        if not must_keep and self._is_local(table.live, key):
            raise NotPlainError(value)
        # A module's plain attributes don't count, since a metric object keeps its sums there.
        if not must_keep and key in table.start and table.live is not vars(owner.value):
            self._check_early_change(owner, table.start[key], value)
        try:
            return [] if value is ABSENT else [writer.write_whole(value)]
        except NotPlainError as error:
            is_trained = isinstance(value, nn.Module | Optimizer) or is_scheduler(value)
            if must_keep or (is_trained and owner.value is self._task):
                raise not_storable(printable(f"{owner.path}.{key}"), str(error)) from None
            raise

    def _check_early_change(self, owner: Owner, start: StartValue, value: object) -> None:
        """A module that first changes later is saved all the same, which beats ending the job."""
        is_weight = _is_unnamed_module(owner) and isinstance(value, torch.Tensor)
        is_early = progress().steps_done <= 1 and not start.was_overwritten
        if is_weight and is_early and start.differs_from(value):
            raise not_named(owner, "is a module that a hook changes", self._task)

    def _write_state_dict(self, owner: Owner, tensors: TensorWriter) -> Any:
        try:
            return StateWriter(self.known, tensors).write_whole(owner.value.state_dict())
        except NotPlainError as error:
            raise not_storable(f"{owner.path}.state_dict()", str(error)) from None

    def _check_fits(self, tree: dict[str, Any]) -> None:
        if tree["format"] != _FORMAT:
            raise InputError("the saved state of the task comes from a later release of gradsum")
        for owner in self._declared():
            now = type(owner.value).__name__
            if (saved := tree["classes"].get(owner.path, now)) != now:
                raise InputError(
                    f'"{owner.path}" is a {now}, but the saved state is that of a {saved}; '
                    "start a new run, with the old run's weights as its init"
                )

    def _reset_all_but(self, saved: Collection[tuple[str, str]]) -> None:
        """An attribute that was not saved has its start value, though not yet on this device."""
        writer = self._new_writer()
        for name, table in self._tables.items():
            for key in list(table.keys_to_save()):
                if (name, key) in saved or key in table.always or self._is_local(table.live, key):
                    continue
                with contextlib.suppress(NotPlainError):  # a device keeps its own open files
                    writer.write_whole(table.live.get(key))
                    if key in table.start:
                        table.start[key].restore_containers()
                        table.live[key] = table.start[key].value
                    else:
                        del table.live[key]

    def _read_attributes(self, attributes: list[Any], reader: StateReader) -> None:
        for name, key, *tree in attributes:
            table = self._tables.get(name)
            if table is None:
                continue  # such as a tracker that only the leader has
            must_keep = self._must_keep(table, key)
            with _reading(name) if must_keep else contextlib.suppress(MissingObjectError):
                if tree:
                    table.live[key] = reader.read(tree[0])
                else:
                    table.live.pop(key, None)
                if key in table.start:
                    table.start[key].was_overwritten = True


def _is_unnamed_module(owner: Owner) -> bool:
    is_module = isinstance(owner.value, nn.Module)
    return is_module and owner.path.startswith("self.") and not owner.is_declared


def _has_own_state_dict(value: Any) -> bool:
    """torch's methods for optimizers and modules give nothing that the attributes don't."""
    if isinstance(value, torch.jit.ScriptModule):
        return True
    stock = (Optimizer.state_dict, nn.Module.state_dict)
    return has_state_dict(value) and type(value).state_dict not in stock


def _is_data(value: object, writer: StateWriter) -> bool:
    with contextlib.suppress(NotPlainError):
        tree = writer.write_whole(value)
        return not (isinstance(tree, list) and tree[0] == "known")
    return False


def _holds_tensors(value: object, model_memory: Container[int | None], depth: int = 0) -> bool:
    if isinstance(value, torch.Tensor):
        return memory_of(value) not in model_memory
    entries = entries_of(value, THOROUGH.entries) if depth < 6 else ()
    return any(_holds_tensors(entry, model_memory, depth + 1) for entry in entries)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except MissingObjectError as error:
        raise InputError(
            f'the saved state of "{path.partition(":")[0]}" refers to {error}, which this task '
            "doesn't have; every device and every resumed run must build the same objects"
        ) from None


@contextlib.contextmanager
def _placed_as_torch_does(optimizers: list[Optimizer]) -> Iterator[None]:
    """Surrounds a load of state from another kind of device."""
    settings = [
        [{key: group[key] for key in _DEVICE_SETTINGS if key in group} for group in o.param_groups]
        for o in optimizers
    ]
    yield
    for optimizer, own in zip(optimizers, settings, strict=True):
        for index, group in enumerate(optimizer.param_groups):
            group.update(own[min(index, len(own) - 1)])
            on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                state = getattr(optimizer, "state", {}).get(parameter)
                if isinstance(state, dict) and isinstance(state.get("step"), torch.Tensor):
                    state["step"] = state["step"].to(parameter.device if on_device else "cpu")
