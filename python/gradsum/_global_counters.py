"""Keeps the calls that only try a task out from advancing the counters in its file."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_MOST_ENTRIES = 1024
_NUMBERS = (int, float)


@contextlib.contextmanager
def counters_restored(module: ModuleType) -> Iterator[None]:
    """Covers numbers in global variables, and in short global lists and dicts."""
    values = _entries(vars(module)).values()
    places: list[Any] = [vars(module)]
    places += [v for v in values if isinstance(v, dict | list) and len(v) <= _MOST_ENTRIES]
    saved = [(place, _entries(place)) for place in places]
    try:
        yield
    finally:
        for place, before in saved:
            now = _entries(place)
            changed = [key for key in before if now.get(key) is not before[key]]
            # A number that was set along with something else may be the length of a cache.
            if now.keys() == before.keys() and all(type(before[k]) in _NUMBERS for k in changed):
                for key in changed:
                    place[key] = before[key]


def _entries(place: Any) -> dict[Any, Any]:
    entries = place.items() if isinstance(place, dict) else enumerate(place)
    return {key: value for key, value in entries if not str(key).startswith("__")}
