"""Names the objects that a task has at its start, by the paths that lead to them.

Every device builds the same objects. So saved state can refer to one by its path, even to a
function or a file, and can be loaded into it in place.
"""

import sys
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from gradsum._contents import CONTAINERS, IN_EVERY_STEP, THOROUGH, entries_of
from gradsum._holders import MODULES_OWN, has_attributes, is_users_class, may_hold_state

# Values that have no identity worth keeping.
_ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_DEEPEST = 24


@dataclass
class Owner:
    """An object whose attributes may hold state."""

    path: str
    value: Any
    # It is part of an optimizer, or of an attribute in `checkpointed`.
    is_declared: bool
    is_in_model: bool = False

    def tables(self) -> dict[str, dict[str, Any]]:
        """The dicts that hold its attributes."""
        tables = {"attributes": getattr(self.value, "__dict__", None)}
        if isinstance(self.value, nn.Module):
            tables |= {"buffers": self.value._buffers, "parameters": self.value._parameters}
        # TorchScript has its own kind.
        return {name: table for name, table in tables.items() if isinstance(table, dict)}

    def belongs_to_torch(self, key: str) -> bool:
        if isinstance(self.value, nn.Module):
            # Model keeps the modes of its own modules.
            return key in MODULES_OWN or (key == "training" and self.is_in_model)
        return isinstance(self.value, torch.optim.Optimizer) and (
            key == "step" or (key.startswith("_optimizer_") and key.endswith("_hooks"))
        )


class KnownObjects:
    def __init__(self, task: object, model: nn.Module, datasets: Iterable[object]) -> None:
        self.owners: list[Owner] = []
        self._paths: dict[int, str] = {}
        self._objects: dict[str, Any] = {}
        # Weak, so that a tensor which a hook replaces is freed.
        self._tensors: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._classes: dict[str, type] = {}
        self._packages: set[str] = set()
        for index, dataset in enumerate(datasets):
            self._name(dataset, f"datasets[{index}]")
        self._undeclared = [self._own(task, "self", is_declared=False)]
        for name, module in model.named_modules(prefix="model"):
            path = name.replace("._orig_mod", "")
            path += "(compiled)" if "_orig_mod" in module._modules else ""
            self._undeclared.append(self._own(module, path, is_declared=False, is_in_model=True))
        # Some optimizers keep their state in attributes of the parameters.
        for name, parameter in model.named_parameters(prefix="model"):
            self._own(parameter, name.replace("._orig_mod", ""), False, is_in_model=True)

    def explore(self, declared: Mapping[str, object]) -> None:
        """Name what the `declared` values lead to, and then what the task and the model do."""
        roots = [(path, value) for path, value in declared.items() if has_attributes(type(value))]
        self._packages = {_package_of(type(value)) for _, value in roots if _has_state(value)}
        self._packages -= {"torch", *sys.stdlib_module_names}
        for path, value in declared.items():
            self._visit(value, path, True, depth=0)
        for owner in self._undeclared:
            self._visit_attributes(owner, depth=0)

    def path_of(self, value: object) -> str | None:
        path = self._paths.get(id(value))
        return path if path is not None and self.find(path) is value else None

    def find(self, path: str | None) -> Any:
        """None if this device has no such object."""
        return None if path is None else self._objects.get(path, self._tensors.get(path))

    def find_class(self, name: str) -> type | None:
        """A class of which a load may make an object. Nothing is imported."""
        if name in self._classes:
            return self._classes[name]
        module, _, inner = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in inner.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if not isinstance(found, type) or class_name(found) != name:
            return None
        is_torchs = module.startswith(("torch.nn.modules.", "torch.optim."))
        is_near = is_users_class(found) or _package_of(found) in self._packages
        return found if is_torchs or is_near or name == "types:SimpleNamespace" else None

    def _name(self, value: object, path: str) -> None:
        self._paths[id(value)] = path
        (self._tensors if isinstance(value, torch.Tensor) else self._objects)[path] = value

    def _own(self, value: Any, path: str, is_declared: bool, is_in_model: bool = False) -> Owner:
        self._name(value, path)
        self._classes[class_name(type(value))] = type(value)
        self.owners.append(Owner(path, value, is_declared, is_in_model))
        return self.owners[-1]

    def _visit(self, value: Any, path: str, declared: bool, depth: int) -> None:
        if isinstance(value, _ATOMS) or self.path_of(value) is not None:
            return
        self._name(value, path)
        if depth > _DEEPEST or isinstance(value, torch.Tensor | Enum | set):
            return
        if isinstance(value, (*CONTAINERS, tuple)):
            self._classes[class_name(type(value))] = type(value)
            entries = entries_of(value, (THOROUGH if declared else IN_EVERY_STEP).entries)
            keys = iter(value if isinstance(value, dict) else ())
            for index, entry in enumerate(entries):
                key = next(keys, None)
                label = repr(key) if isinstance(key, str) else index
                self._visit(entry, f"{path}[{label}]", declared, depth + 1)
        elif may_hold_state(cast(Any, type(value))) or (
            declared and self._is_part_of_declared(value)
        ):
            owner = self._own(value, path, declared)
            self._visit_attributes(owner, depth + 1)

    def _is_part_of_declared(self, value: object) -> bool:
        """Whether to look into a library's object that an optimizer or a named object holds."""
        if isinstance(value, type):
            return False
        is_near = has_attributes(type(value)) and _package_of(type(value)) in self._packages
        return is_near or _has_state(value)

    def _visit_attributes(self, owner: Owner, depth: int) -> None:
        items = [item for table in owner.tables().values() for item in table.items()]
        if isinstance(owner.value, nn.Module):
            items += owner.value.named_children()
        for key, value in items:
            # A module's hooks get names too, since a later copy of the module refers to them.
            if not owner.belongs_to_torch(key) or (key.endswith("_hooks") and value):
                self._visit(value, f"{owner.path}.{key}", owner.is_declared, depth)


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _has_state(value: object) -> bool:
    return any(callable(getattr(type(value), name, None)) for name in ("state_dict", "step"))


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
