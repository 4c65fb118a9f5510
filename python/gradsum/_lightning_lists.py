"""Collects what a LightningModule's step appends to its lists, for the hooks at an epoch's end."""

import contextlib
import copy
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Self

# Maps "append 0", "extend 1" and so on to the argument.
Additions = dict[str, Any]


class _NotingList(list[Any]):
    def __init__(self, entries: Iterable[Any] = ()) -> None:
        super().__init__(entries)
        self.additions: Additions = {}
        self._expected = list(self)

    def append(self, entry: Any) -> None:
        self.additions[f"append {len(self.additions)}"] = entry
        self._expected.append(entry)
        super().append(entry)

    def extend(self, entries: Iterable[Any]) -> None:
        more = self.additions[f"extend {len(self.additions)}"] = list(entries)
        self._expected += more
        super().extend(more)

    def __iadd__(self, entries: Iterable[Any]) -> Self:  # type: ignore[misc]
        self.extend(entries)
        return self

    def has_only_grown(self) -> bool:
        return len(self) == len(self._expected) and all(map(operator.is_, self, self._expected))


@contextlib.contextmanager
def additions_taken(module: object) -> Iterator[dict[str, Any]]:
    """Fills the dict at the end. Any other change to a list stays, as a change of state."""
    attributes = vars(module)
    originals = {name: value for name, value in attributes.items() if _may_collect(name, value)}
    noting = {name: _noting(value) for name, value in originals.items()}
    attributes.update(noting)
    taken: dict[str, Any] = {}
    try:
        yield taken
    finally:
        for name, stand_in in noting.items():
            if attributes.get(name) is not stand_in:
                continue
            attributes[name] = originals[name]
            if additions := _take(stand_in, originals[name]):
                taken[name] = additions


def add(target: Any, additions: dict[Any, Any]) -> None:
    for key, value in additions.items():
        if isinstance(target, dict):
            add(target.setdefault(key, []), value)
        else:
            getattr(target, key.partition(" ")[0])(value)


def _may_collect(name: str, value: object) -> bool:
    if type(value) is defaultdict and value.default_factory is list:
        return all(type(entry) is list for entry in value.values())
    if type(value) is dict and value:
        return all(type(entry) is list for entry in value.values())
    return type(value) is list and name != "_fabric_optimizers"


def _noting(value: Any) -> Any:
    if isinstance(value, list):
        return _NotingList(value)
    stand_in = copy.copy(value)
    stand_in.update({key: _NotingList(entries) for key, entries in value.items()})
    if isinstance(stand_in, defaultdict):
        stand_in.default_factory = _NotingList
    return stand_in


def _take(stand_in: Any, original: Any) -> dict[Any, Any]:
    lists = stand_in if isinstance(stand_in, dict) else {None: stand_in}
    keeps_keys = isinstance(original, list) or original.keys() <= lists.keys()
    if keeps_keys and all(
        isinstance(v, _NotingList) and v.has_only_grown() for v in lists.values()
    ):
        additions = {key: each.additions for key, each in lists.items() if each.additions}
        return additions if isinstance(stand_in, dict) else stand_in.additions
    if isinstance(original, list):
        original[:] = stand_in
    else:
        original.clear()
        original.update({k: list(v) if isinstance(v, _NotingList) else v for k, v in lists.items()})
    return {}
