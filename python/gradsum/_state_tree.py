"""The values in a task's saved state, as trees.

Besides plain data, a tree has references to known objects, and a value that appears twice stays
one value. An object that was made after the start is stored as its class's name and its attributes.
"""

import contextlib
import enum
import io
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradsum._contents import CONTAINERS, GENERATORS, refill
from gradsum._holders import has_attributes, is_users_class
from gradsum._known_objects import KnownObjects, class_name
from gradsum._state_tensors import TensorReader, TensorWriter
from gradsum._tensor_bytes import bytes_of, from_bytes
from gradsum._tree import DTYPES, NotPlainError, TreeReader, TreeWriter

_KINDS = (list, dict, set, deque, OrderedDict, Counter, defaultdict)
_BUILT_IN = {class_name(kind): kind for kind in (*_KINDS, int, float)}
_MOST_INLINE_BYTES = 256


class MissingObjectError(Exception):
    """A tree refers to an object or a class that this device's task doesn't have."""


class StateWriter(TreeWriter):
    def __init__(self, known: KnownObjects, tensors: TensorWriter) -> None:
        self._known = known
        self._tensors = tensors
        # Also keeps each value alive, so that its id stays its own.
        self._written: dict[int, tuple[int, object]] = {}

    def write_whole(self, value: object) -> Any:
        """Like `write`, but a NotPlainError leaves nothing behind."""
        values, storages = len(self._written), len(self._tensors.storages)
        try:
            return self.write(value)
        except (NotPlainError, RecursionError) as error:
            while len(self._written) > values:
                self._written.popitem()
            self._tensors.drop_from(storages)
            raise error if isinstance(error, NotPlainError) else NotPlainError(value) from None

    def put(self, data: bytes | memoryview) -> Any:
        if len(data) <= _MOST_INLINE_BYTES:
            return data.hex()
        return self._tensors.add(from_bytes(bytearray(data), torch.uint8))

    def write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str, bytes, tuple, torch.Size):
            return super().write(value)
        if (tree := self._write_immutable(value)) is not None:
            return tree
        if id(value) in self._written:
            return ["again", self._written[id(value)][0]]
        path = self._known.path_of(value)
        has_contents = isinstance(value, (torch.Tensor, np.ndarray, *CONTAINERS, *GENERATORS))
        if path is not None and not has_contents:
            if _hides_state(value):
                raise NotPlainError(value)
            return ["known", path]
        number = len(self._written)
        self._written[id(value)] = number, value
        return ["first", number, path, self._write_mutable(value, is_known=path is not None)]

    def _write_immutable(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return super().write(value)
        if isinstance(value, enum.Enum) and self._known.find_class(class_name(type(value))):
            return ["enum", class_name(type(value)), value.name]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", self._class_of(value), *map(self.write, value)]
        match value:
            case torch.dtype():
                return ["dtype", str(value)]
            case torch.device():
                return ["device", value.type == "cpu"]
            case complex():
                return ["complex", value.real, value.imag]
            case range():
                return ["range", value.start, value.stop, value.step]
            case frozenset():
                return ["frozenset", *map(self.write, value)]
            case Path():
                return ["path", str(value)]
            case type() if class_name(value) in _BUILT_IN:
                return ["class", class_name(value)]
        return None

    def _write_mutable(self, value: Any, is_known: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return ["tensor", self._tensors.write(value)]
        if isinstance(value, np.ndarray):
            return super().write(value)
        if isinstance(value, GENERATORS):
            return ["generator", *self._write_generator(value, is_known)]
        if isinstance(value, CONTAINERS):
            # The argument that an empty one is made with. A known one exists already.
            option = None
            if type(value) in (deque, defaultdict) and not is_known:
                option = self.write(
                    getattr(value, "maxlen" if type(value) is deque else "default_factory")
                )
            name = class_name(type(value)) if type(value) in _KINDS else self._class_of(value)
            parts = (
                (p for item in value.items() for p in item) if isinstance(value, dict) else value
            )
            return ["container", name, option, *map(self.write, parts)]
        name = self._class_of(value)
        if not _can_be_made(type(value)):
            raise NotPlainError(value)
        return ["object", name, {key: self.write(entry) for key, entry in vars(value).items()}]

    def _write_generator(self, generator: Any, is_known: bool) -> tuple[str, Any]:
        if isinstance(generator, torch.Generator):
            return generator.device.type, self.put(generator.get_state().numpy().tobytes())
        if isinstance(generator, random.SystemRandom):
            return "system", None
        if isinstance(generator, random.Random):
            return "python", self.write(generator.getstate())
        if isinstance(generator, np.random.RandomState):
            return "legacy", self.write(generator.get_state(legacy=False))
        if not is_known and not isinstance(generator.bit_generator, np.random.PCG64):
            raise NotPlainError(generator)
        return "numpy", self.write(generator.bit_generator.state)

    def _class_of(self, value: object) -> str:
        if self._known.find_class(name := class_name(type(value))) is not type(value):
            raise NotPlainError(value)
        return name


class StateReader(TreeReader):
    def __init__(self, known: KnownObjects, tensors: TensorReader, in_place: bool) -> None:
        """With `in_place`, known containers, tensors and generators are filled, not made anew."""
        self._known = known
        self._tensors = tensors
        self._in_place = in_place
        self._values: dict[int, Any] = {}

    def take(self, block: Any) -> bytearray:
        if isinstance(block, str):
            return bytearray.fromhex(block)
        return bytearray(bytes_of(self._tensors.saved[block].clone()))

    def read(self, tree: Any) -> Any:
        match tree:
            case ["first", number, path, contents]:
                self._values[number] = self._read_mutable(number, self._known.find(path), contents)
                return self._values[number]
            case ["again", number]:
                if number not in self._values:
                    raise MissingObjectError("a value that could not be loaded")
                return self._values[number]
            case ["known", path]:
                if (found := self._known.find(path)) is None:
                    raise MissingObjectError(path)
                return found
            case ["enum", name, member]:
                return self._class(name, enum.Enum)[member]
            case ["namedtuple", name, *entries]:
                return tuple.__new__(self._class(name, tuple), map(self.read, entries))
            case ["dtype", name]:
                return DTYPES[name]
            case ["device", is_cpu]:
                stays = is_cpu and not self._tensors.saved_on_cpu
                return torch.device("cpu") if stays else self._tensors.device
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["range", *bounds]:
                return range(*bounds)
            case ["frozenset", *entries]:
                return frozenset(map(self.read, entries))
            case ["path", text]:
                return Path(text)
            case ["class", name]:
                return _BUILT_IN[name]
        return super().read(tree)

    def _read_mutable(self, number: int, known: Any, contents: Any) -> Any:
        own = known if self._in_place else None
        match contents:
            case ["tensor", tree]:
                return self._tensors.read(tree, own if isinstance(own, torch.Tensor) else None)
            case ["generator", kind, state]:
                return self._read_generator(own, kind, state)
            case ["container", name, option, *parts]:
                if own is None or class_name(type(own)) != name:
                    own = self._empty_container(name, self.read(option), known)
                self._values[number] = own
                own.clear()  # first, so that a device never holds old and new tensors at once
                entries = list(map(self.read, parts))
                if isinstance(own, dict):
                    refill(own, dict(zip(entries[::2], entries[1::2], strict=True)))
                else:
                    refill(own, entries)
                return own
            case ["object", name, attributes]:
                if not _can_be_made(kind := self._class(name, object)):
                    raise MissingObjectError(name)
                made = self._values[number] = _new(kind)
                vars(made).update({key: self.read(tree) for key, tree in attributes.items()})
                return made
        array = super().read(contents)
        if isinstance(own, np.ndarray) and (own.shape, own.dtype) == (array.shape, array.dtype):
            with contextlib.suppress(ValueError):  # it is read-only
                own[...] = array
                return own
        return array

    def _empty_container(self, name: str, option: Any, known: Any) -> Any:
        kind: Any = _BUILT_IN.get(name) or self._class(name, CONTAINERS)
        if kind is deque:
            return deque(maxlen=getattr(known, "maxlen", option))
        if kind is defaultdict:
            return defaultdict(getattr(known, "default_factory", option))
        return kind.__new__(kind)

    def _read_generator(self, own: Any, kind: str, state: Any) -> Any:
        if kind == "system":
            return own or random.SystemRandom()
        if kind == "python":
            (own := own or random.Random()).setstate(self.read(state))
        elif kind == "legacy":
            (own := own or np.random.RandomState()).set_state(self.read(state))
        elif kind == "numpy":
            (own := own or np.random.default_rng()).bit_generator.state = self.read(state)
        else:
            own = own or torch.Generator("cpu" if kind == "cpu" else self._tensors.device)
            data = self.take(state)
            if own.device.type == kind:
                own.set_state(from_bytes(data, torch.uint8))
            else:
                # Another kind of device has another algorithm, so its draws can't go on.
                own.manual_seed(random.Random(data).getrandbits(63))
        return own

    def _class(self, name: str, base: type | tuple[type, ...]) -> Any:
        if (kind := self._known.find_class(name)) is None or not issubclass(kind, base):
            raise MissingObjectError(name)
        return kind


def _hides_state(value: object) -> bool:
    """Whether it may change in a way that shows neither in attributes nor in a state_dict."""
    if isinstance(value, Iterator | bytearray):
        return not isinstance(value, io.IOBase)
    kind = type(value)
    return is_users_class(kind) and _has_slots(kind) and not hasattr(kind, "state_dict")


def _has_slots(kind: type) -> bool:
    return any(vars(base).get("__slots__") for base in kind.__mro__)


def _can_be_made(kind: type) -> bool:
    """Whether an object is nothing but its attributes, and making one runs none of its code."""
    if not has_attributes(kind) or _has_slots(kind) or hasattr(kind, "__del__"):
        return False
    try:
        _new(kind)
    except TypeError:
        return False  # it derives from a built-in type
    return True


def _new(kind: Any) -> Any:
    return kind() if class_name(kind) == "types:SimpleNamespace" else object.__new__(kind)
