"""Carries what a LightningModule's step leaves in its attributes to the hooks at an epoch's end.

Lists that grow and counters can be put together from the devices' parts. Counters are found in the
code: an attribute that the step only adds to can't affect the step.
"""

import contextlib
import dis
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np
import torch

from gradsum import _lightning_lists as lists
from gradsum._class_digest import code_of
from gradsum._errors import InputError
from gradsum._holders import has_attributes
from gradsum._metric_states import is_collection, is_metric

_EPOCH_HOOKS = (
    *("on_train_epoch_start", "on_train_epoch_end", "on_train_end"),
    *("on_validation_start", "on_validation_epoch_start"),
    *("on_validation_epoch_end", "on_validation_end"),
)
_TRAINING_HOOKS = ("on_train_batch_start", "training_step")
_VALIDATION_HOOKS = ("on_validation_batch_start", "validation_step", "on_validation_batch_end")
_DEEPEST = 4
_ABSENT = object()


class _Uses:
    """How often some of a module's methods, and the methods that they call, use each attribute."""

    def __init__(self, module: object, methods: Iterable[str]) -> None:
        self.reads: Counter[str] = Counter()
        self.writes: Counter[str] = Counter()
        self.additions: Counter[str] = Counter()
        self.constant_additions: set[str] = set()
        pending, seen = set(methods), set()
        while pending:
            seen.add(name := pending.pop())
            for kind in filter(_is_users, type(module).__mro__):
                if code := code_of(vars(kind).get(name)):
                    self._count(code)
            pending |= self.reads.keys() - seen

    def counters(self) -> set[str]:
        return {
            n for n, count in self.additions.items() if self.reads[n] == self.writes[n] == count
        }

    def _count(self, code: CodeType) -> None:
        before: list[dis.Instruction] = []
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self.reads[name] += 1
            elif instruction.opname == "STORE_ATTR":
                self.writes[name] += 1
                # `a.b += c` ends with the operand, the addition, a swap and the store.
                if len(before) > 2 and before[-2].argrepr == "+=":
                    self.additions[name] += 1
                    if before[-3].opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                        self.constant_additions.add(name)
            elif isinstance(name, CodeType):
                self._count(name)
            if instruction.opname != "EXTENDED_ARG":
                before.append(instruction)


class StepAttributes:
    def __init__(self, module: Any) -> None:
        self._module = module
        hooks = _Uses(module, _EPOCH_HOOKS)
        self._for_hooks = hooks.reads.keys() | hooks.writes.keys()
        training, validation = _Uses(module, _TRAINING_HOOKS), _Uses(module, _VALIDATION_HOOKS)
        # A count of steps is state like any other, and must not be added up over a batch's parts.
        self._training_counters = training.counters() - training.constant_additions
        self._validation_counters = validation.counters()
        self._assigned = (validation.writes.keys() - validation.reads.keys()) & self._for_hooks

    @contextlib.contextmanager
    def taken(self, collect: dict[str, Any], validates: bool) -> Iterator[None]:
        """Surrounds a step, and moves its changes into `collect`."""
        attributes = vars(self._module)
        counters = self._validation_counters if validates else self._training_counters
        counters = {n for n in counters & self._for_hooks if _is_number(attributes.get(n))}
        assigned = self._assigned if validates else set()
        # In training, gradsum's own rule for state judges the other changes.
        watched = self._for_hooks if validates else set()
        fingerprints = {name: self._fingerprint(name) for name in watched}
        before = {name: attributes.get(name, _ABSENT) for name in (*counters, *assigned)}
        attributes.update(dict.fromkeys(counters, 0))
        with lists.additions_taken(self._module) as additions:
            yield
        changed = {n: attributes[n] for n in before if attributes.get(n, _ABSENT) is not before[n]}
        collect["list"] = additions
        collect["counter"] = {name: attributes[name] for name in sorted(counters)}
        collect["attribute"] = {name: changed[name] for name in sorted(assigned & changed.keys())}
        for name, value in before.items():
            attributes[name] = value
            if value is _ABSENT:
                del attributes[name]
        for name in sorted(watched):
            if self._fingerprint(name) != fingerprints[name]:
                raise InputError(
                    f"validation_step changes self.{name} for a hook to read, but each device sees "
                    "only some of the batches.\nFix: append each batch's value to a list, or keep "
                    "it in a torchmetrics object. A number or a tensor may be changed only as a "
                    "whole, with +="
                )

    def apply(self, collected: dict[str, Any]) -> None:
        """Make one batch's changes."""
        for name, additions in collected.get("list", {}).items():
            lists.add(getattr(self._module, name), additions)
        for name, value in collected.get("counter", {}).items():
            setattr(self._module, name, getattr(self._module, name) + value)
        for name, value in collected.get("attribute", {}).items():
            setattr(self._module, name, value)

    def _fingerprint(self, name: str) -> Any:
        module = self._module
        tables = vars(module) | module._buffers | module._modules
        return _fingerprint(tables.get(name), _DEEPEST)


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("lightning", "pytorch_lightning", "torch")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | torch.Tensor | np.ndarray | np.number)


def _fingerprint(value: Any, depth: int) -> Any:
    """Differs once the value has been changed."""
    if isinstance(value, torch.Tensor):
        return id(value), value._version
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    # A part with parameters computes the outputs, and may keep a cache.
    is_network = isinstance(value, torch.nn.Module) and any(True for _ in value.parameters())
    if depth == 0 or is_network or is_metric(value) or is_collection(value):
        return id(value)
    if isinstance(value, dict):
        return [(key, _fingerprint(entry, depth - 1)) for key, entry in value.items()]
    if isinstance(value, Sequence | Set):
        return len(value), [_fingerprint(entry, depth - 1) for entry in islice(value, 64)]
    if has_attributes(type(value)) and not type(value).__module__.startswith("gradsum."):
        return _fingerprint(vars(value), depth - 1)
    return id(value)
