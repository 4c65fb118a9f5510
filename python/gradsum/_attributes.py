"""The state of a model and its task that is outside the state_dict.

worker/task/workload.h has the contracts, and ModelState decides what lasts.
"""

import enum
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsum import _core
from gradsum._contents import (
    GENERATORS,
    IN_EVERY_STEP,
    THOROUGH,
    Contents,
    generator_state,
    memory_of,
    refill,
)
from gradsum._errors import InputError, printable
from gradsum._holders import Holder
from gradsum._plain_bytes import decode, encode
from gradsum._tree import NotPlainError

_ABSENT = object()
_PLAIN = (type(None), bool, int, float, str, np.generic)
# The first byte of a stored value says where its tensors belong.
_ON_DEVICE, _ON_HOST = b"d", b"h"


class Obstacle(enum.IntEnum):
    NONE = 0
    NOT_STORABLE = 1
    OUTSIDE_MODEL = 2
    GENERATOR = 3


class Change(NamedTuple):
    """The C++ binding reads the fields by position."""

    name: str
    value: bytes
    identity: int
    is_plain: bool
    was_rebuilt: bool
    obstacle: Obstacle


class _Slots:
    """A holder's attributes as they were at the last mark."""

    def __init__(self, holder: Holder) -> None:
        self.holder, self.live = holder, holder.attributes
        self.ignored: set[str] = set()
        self.before: dict[str, Any] = {}
        # It is compared by itself, and not in the one comparison that covers all the others.
        self.is_apart = False

    def replaced(self) -> list[str]:
        live, before = self.live, self.before
        if len(live) == len(before) and all(map(operator.is_, live.values(), before.values())):
            return []
        keys = (*live, *(key for key in before if key not in live))
        return [
            key
            for key in keys
            if key not in self.ignored and live.get(key, _ABSENT) is not before.get(key, _ABSENT)
        ]

    def name(self, key: str) -> str:
        return printable(f"{self.holder.prefix}{key}")


_Slot = tuple[_Slots, str]


class Attributes:
    def __init__(
        self, holders: Iterable[Holder], state: Iterable[torch.Tensor], device: torch.device
    ) -> None:
        self._device = device
        # A view of the state changes with it.
        self._watched_elsewhere = {None, *map(memory_of, state)}
        self._all: list[_Slots] = []
        self._by_prefix: dict[str, list[_Slots]] = {}
        self._contents: dict[_Slot, Contents] = {}
        # Compiled code may write to these attributes again unseen, so always compare them.
        self._written: set[_Slot] = set()
        # Large state outside the model that hooks change. Only trial calls look inside it.
        self._rarely_watched: set[_Slot] = set()
        self._thorough = False
        self._first_values: dict[str, bytes] = {}
        self.watch(holders)

    def watch(self, holders: Iterable[Holder], checkpointed: Collection[str] = ()) -> None:
        """Watch these holders from now on. `checkpointed` names attributes of the task."""
        earlier = {id(slots.live): slots for slots in self._all}
        self._all = [earlier.get(id(holder.attributes)) or _Slots(holder) for holder in holders]
        self._by_prefix, self._contents = {}, {}
        for slots in self._all:
            self._by_prefix.setdefault(slots.name(""), []).append(slots)
            for key in dict.fromkeys([*slots.live, *slots.before]):
                if key in slots.ignored:
                    continue
                root = re.match(r"self\.(\w+)", slots.name(key))
                if root and root[1] in checkpointed:
                    self._rarely_watched.add((slots, key))
                self._accept(slots, key)
        self._flatten()

    def set_thorough(self, thorough: bool) -> None:
        """Call it between steps."""
        self._thorough = thorough
        large = [slot for slot, contents in self._contents.items() if contents.is_large]
        self._accept_all([*large, *self._rarely_watched])

    def any_replaced_in_model(self) -> bool:
        return any(slots.holder.is_in_model for slots, _ in self._replaced())

    def mark(self) -> None:
        written = [slot for slot, contents in self._contents.items() if contents.was_written()]
        for slots, key in written:
            if self._contents[slots, key].is_large and not slots.holder.is_in_model:
                self._rarely_watched.add((slots, key))
        self._accept_all([*self._replaced(), *written])
        for slot in self._written & self._contents.keys():
            self._contents[slot].suspect()

    def accept(self, keys: Collection[str]) -> None:
        """Don't count what has been done to the attributes with these names, on any object."""
        self._accept_all([(slots, key) for slots, key in self._replaced() if key in keys])

    def accept_writes(self, everywhere: bool = False) -> None:
        """Drop the copies that `undo` restores, since `mark` can't see a write through `.data`."""
        watched = self._contents.keys()
        self._accept_all(list(watched if everywhere else self._written & watched))

    def changes(self) -> list[Change]:
        changed = dict.fromkeys(self._replaced())
        for (slots, key), contents in self._contents.items():
            if not contents.was_written():
                continue
            if contents.has_parameter and not slots.holder.is_in_model:
                raise InputError(
                    f'the step changes the parameter "{slots.name(key)}", which is outside the '
                    "model, where other devices and checkpoints don't get it.\nFix: make its "
                    "module a submodule of the model, and call requires_grad_(False) on it"
                )
            if contents.changed():
                self._written.add((slots, key))
                changed[slots, key] = None
        return [change for slot in changed if (change := self._describe(*slot))]

    def undo(self, carried: Collection[str]) -> None:
        for slots, key in list(self._replaced()):
            if slots.name(key) not in carried:
                _assign(slots.live, key, slots.before.get(key, _ABSENT))
        for (slots, key), contents in self._contents.items():
            if not carried or slots.name(key) not in carried:
                contents.undo()

    def set(self, name: str, stored: bytes | None) -> None:
        """Call `mark` before the next step."""
        slots, key = self._find(name)
        if slots is None or key in slots.ignored:
            return
        old = slots.live.get(key, _ABSENT)
        if name not in self._first_values and (first := self._encode(old)) is not None:
            self._first_values[name] = first
        stored = self._first_values.get(name) if stored is None else stored
        if stored is None:
            return
        value = self._decode(stored)
        # In place if possible, since the object may have other names too.
        if _has_same_form(old, value) and isinstance(old, torch.Tensor) and old.grad_fn is None:
            with torch.inference_mode(old.is_inference()):
                old.detach().copy_(value)
        elif isinstance(old, list | dict) and isinstance(old, type(value)):
            refill(old, value)
        else:
            _assign(slots.live, key, value)
        self._accept_all([(slots, key)])

    def ignore(self, name: str) -> None:
        slots, key = self._find(name)
        if slots is not None:
            slots.ignored.add(key)
            slots.is_apart = True
            slots.before.pop(key, None)
            self._contents.pop((slots, key), None)
            self._rarely_watched.discard((slots, key))
            self._flatten()

    def is_ignored(self, attributes: dict[str, Any], key: str) -> bool:
        return any(s.live is attributes and key in s.ignored for s in self._apart)

    def owner_of(self, name: str) -> object:
        slots, _ = self._find(name)
        return slots and slots.holder.owner

    def _find(self, name: str) -> tuple[_Slots | None, str]:
        prefix, dot, key = name.rpartition(".")
        candidates = self._by_prefix.get(prefix + dot, [])
        return next((s for s in candidates if key in s.live), next(iter(candidates), None)), key

    def _flatten(self) -> None:
        """Lists all values, so that one comparison can show that none was replaced, as is usual."""
        self._apart = [slots for slots in self._all if slots.is_apart]
        others = [slots for slots in self._all if not slots.is_apart]
        for slots in others:
            slots.before = {
                key: slots.before[key]
                for key in (*slots.live, *slots.before)
                if key in slots.before
            }
        self._dicts = [slots.live for slots in others]
        self._flat = [value for slots in others for value in slots.before.values()]

    def _replaced(self) -> Iterator[_Slot]:
        same = _core.have_values(self._dicts, self._flat)
        for slots in self._apart if same else self._all:
            yield from ((slots, key) for key in slots.replaced())

    def _accept_all(self, changed: list[_Slot]) -> None:
        moved = {
            slots
            for slots, key in changed
            if not slots.is_apart
            and slots.live.get(key, _ABSENT) is not slots.before.get(key, _ABSENT)
        }
        for slots, key in changed:
            self._accept(slots, key)
        for slots in moved:
            # So that a counter on the task doesn't have every step list the whole model again.
            slots.is_apart = not slots.holder.is_in_model
        if moved:
            self._flatten()

    def _accept(self, slots: _Slots, key: str) -> None:
        value = slots.live.get(key, _ABSENT)
        _assign(slots.before, key, value)
        self._contents.pop((slots, key), None)
        is_thorough = self._thorough or (slots, key) in self._written
        if not is_thorough and (slots, key) in self._rarely_watched:
            return
        limits = THOROUGH if is_thorough else IN_EVERY_STEP
        if key not in slots.holder.skipped and (
            contents := Contents(value, self._watched_elsewhere, limits)
        ):
            self._contents[slots, key] = contents

    def _describe(self, slots: _Slots, key: str) -> Change | None:
        old, value = slots.before.get(key, _ABSENT), slots.live.get(key, _ABSENT)
        stored, obstacle = self._encode(value), Obstacle.NONE
        is_plain = value is _ABSENT or isinstance(value, _PLAIN)
        if is_plain and isinstance(old, _PLAIN) and stored == self._encode(old):
            return None
        if value is old and self._contents[slots, key].drew():
            obstacle = Obstacle.GENERATOR
        elif stored is None:
            obstacle = Obstacle.NOT_STORABLE
        elif not is_plain and not slots.holder.is_in_model:
            obstacle = Obstacle.OUTSIDE_MODEL
        stored = _summary(value) if stored is None else stored
        return Change(
            slots.name(key), stored, id(value), is_plain, not _has_same_form(old, value), obstacle
        )

    def _encode(self, value: object) -> bytes | None:
        if value is _ABSENT:
            return b""
        try:
            encoded = encode(value)
        except (NotPlainError, RecursionError):
            return None
        leaves = [] if self._device.type == "cpu" else tree_leaves(value)
        on_host = any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in leaves)
        return (_ON_HOST if on_host else _ON_DEVICE) + encoded

    def _decode(self, stored: bytes) -> Any:
        if not stored:
            return _ABSENT
        device = self._device if stored.startswith(_ON_DEVICE) else "cpu"
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), decode(stored[1:]))


def _assign(attributes: dict[str, Any], key: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(key, None)
    else:
        attributes[key] = value


def _has_same_form(old: object, new: object) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return not (old.is_nested or new.is_nested) and (old.shape, old.dtype) == (
            new.shape,
            new.dtype,
        )
    if isinstance(old, list | dict | tuple) and isinstance(new, Sized):
        return old is not new and len(old) == len(new)
    return type(old) is type(new)


def _summary(value: object) -> bytes:
    """Shows at least that a value which can't be stored has grown."""
    if isinstance(value, GENERATORS):
        return generator_state(value)
    size = len(value) if isinstance(value, Sized) and not isinstance(value, torch.Tensor) else 0
    return f"{type(value).__name__} {size}".encode()
