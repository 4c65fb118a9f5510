"""A Python task's attributes as the C++ step loop sees them."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from gradsum._attributes import Attributes, Change
from gradsum._model import Model


@dataclass
class ModelAttributes:
    """Keeps the model in step with what is done to its attributes."""

    _attributes: Attributes
    _model: Model

    def mark(self) -> None:
        self._attributes.mark()

    def changes(self) -> list[Change]:
        if self._attributes.any_replaced_in_model():
            self._model.settle_buffers()
        self._model.settle_extra_state()
        return self._attributes.changes()

    def undo(self, carried: Collection[str]) -> None:
        self._attributes.undo(carried)

    def set(self, name: str, value: bytes | None) -> None:
        self._attributes.set(name, value)
        owner = self._attributes.owner_of(name)
        if name.rpartition(".")[2] == "training" and isinstance(owner, torch.nn.Module):
            self._model.keep_mode(owner)

    def ignore(self, name: str) -> None:
        self._attributes.ignore(name)
