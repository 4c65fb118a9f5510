"""Turns exceptions into the text that the server logs."""

import difflib
import gc
import importlib
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

_HIDDEN_FRAMES = (f"{Path(__file__).parent}/", "<frozen importlib", importlib.__file__)


class InputError(Exception):
    """A mistake in the job or its data. The user sees the message alone, and the job exits 2."""


class TrainingError(Exception):
    """A job that gradsum.train started has failed, or was stopped from outside."""


class DescribedError(Exception):
    """An error that another process has already put into words."""


class HostError(DescribedError):
    """A described error that might not occur on another host."""


def describe(error: BaseException) -> tuple[bool, str]:
    """Return whether `error` is a user's mistake, and its text."""
    if isinstance(error, InputError | DescribedError):
        return isinstance(error, InputError), printable(str(error))
    trace = traceback.TracebackException.from_exception(error)
    _hide_own_frames(trace)
    lines = [f"{type(error).__name__}: {trace}".removesuffix(": ")]
    if isinstance(error, SystemExit):
        lines.append("the task called sys.exit()")
    lines += getattr(error, "__notes__", [])
    trace.__notes__ = None
    if trace.stack or trace.__cause__ or trace.__context__ or isinstance(error, SyntaxError):
        lines.append("".join(trace.format()).rstrip())
    return False, printable("\n".join(lines))


def raise_with_context(error: BaseException, context: str) -> NoReturn:
    """An InputError is shown without its notes, so it gets the context in its message."""
    if isinstance(error, InputError):
        raise InputError(f"{context}: {error}") from error
    error.add_note(context)
    raise error


def is_out_of_memory(error: BaseException) -> bool:
    import torch  # slow, and a loader imports this module before it is tied to its parent

    return isinstance(error, torch.OutOfMemoryError)


def may_be_the_hosts_fault(error: BaseException) -> bool:
    return isinstance(error, HostError | OSError | MemoryError)


def free_tensors(error: BaseException) -> None:
    """Let go of what the failed pass's frames hold."""
    traceback.clear_frames(error.__traceback__)
    gc.collect()


def suggest(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    if not by_lower_case:
        return "none is expected"
    if nearest := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f'did you mean "{by_lower_case[nearest[0]]}"?'
    return f"expected one of: {', '.join(by_lower_case.values())}"


def type_name(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _hide_own_frames(trace: traceback.TracebackException) -> None:
    trace.stack[:] = [f for f in trace.stack if not f.filename.startswith(_HIDDEN_FRAMES)]
    for linked in (trace.__cause__, trace.__context__, *(trace.exceptions or ())):
        if linked is not None:
            _hide_own_frames(linked)


def printable(text: str) -> str:
    # A file name that isn't UTF-8 leaves surrogates, which a protobuf string can't hold.
    return text.encode(errors="backslashreplace").decode()
