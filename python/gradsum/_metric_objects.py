"""The torchmetrics objects that a task and its model hold."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from gradsum._errors import InputError
from gradsum._holders import Holder
from gradsum._metric_states import (
    State,
    changes_undone,
    is_collection,
    is_metric,
    load_state,
    read_state,
)
from gradsum._plain_bytes import encode


class MetricObjects:
    def __init__(self, holders: Iterable[Holder]) -> None:
        owners = {id(holder.owner): holder for holder in reversed(list(holders))}
        self._modules = {key for key, h in owners.items() if isinstance(h.owner, nn.Module)}
        self.all: dict[str, Any] = {}
        for holder in reversed(owners.values()):
            if is_metric(holder.owner):
                self.all[holder.prefix.removesuffix(".")] = holder.owner
            elif is_collection(holder.owner):
                # Its metrics would share states, in groups that depend on a device's first samples.
                vars(holder.owner).update(_enable_compute_groups=False, _groups_checked=False)
        self._hook = register_module_module_registration_hook(self._refuse_late_metric)

    def close(self) -> None:
        self._hook.remove()

    def name_of(self, metric: object) -> str:
        for name, each in self.all.items():
            if each is metric:
                return name
        raise InputError(
            f"the step returns a {type(metric).__name__} that neither the task nor the model "
            "holds; make it in the constructor, and keep it in an attribute"
        )

    @contextlib.contextmanager
    def changes_noted(self, undo: Iterable[str]) -> Iterator[dict[str, State]]:
        """The dict gets the states that change inside. Those in `undo` are then restored."""
        before = {name: encode(read_state(metric)) for name, metric in self.all.items()}
        changed: dict[str, State] = {}
        with contextlib.ExitStack() as stack:
            for name in undo:
                stack.enter_context(changes_undone(self.all[name], afresh=False))
            yield changed
            for name, metric in self.all.items():
                if encode(state := read_state(metric)) != before[name]:
                    changed[name] = state

    def load(self, states: dict[str, State]) -> None:
        for name, state in states.items():
            load_state(self.all[name], state)

    def _refuse_late_metric(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if id(parent) not in self._modules or child is None:
            return
        known = set(map(id, self.all.values()))
        if any(is_metric(m) and id(m) not in known for m in cast(Any, child).modules()):
            raise InputError(
                f'the metric object "{name}" is made after training has begun, so checkpoints and '
                "workers that join would lack it.\nFix: make it in the constructor, and call its "
                "reset() here"
            )
