"""Names the place in a task that is calling an operator, alike on every device."""

import dis
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch

from gradsum._compiled_losses import running_node

_NOT_THE_TASKS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
_TRACE_LINE = re.compile(r'File "(.*)", line (\d+)')
_MOST_PATH_LETTERS = 200


def call_site() -> str:
    """The innermost line of the task, or of a library other than torch."""
    for frame in _frames():
        if node := running_node(frame):
            places = _TRACE_LINE.findall(node.meta.get("stack_trace") or "")
            places = [place for place in places if not place[0].startswith(_NOT_THE_TASKS)]
            return _site(*places[-1]) if places else ""
        if not frame.f_code.co_filename.startswith(_NOT_THE_TASKS):
            return _site(frame.f_code.co_filename, frame.f_lineno)
    return ""


def call_path() -> str:
    """The calls that led here, and the whole numbers and strings that their loops have bound."""
    values: list[object] = []
    for frame in _frames():
        code = frame.f_code
        # Compiled code has no loops left, and one device may run it while another doesn't.
        if code.co_name == "compile_wrapper":
            return ""
        if not code.co_filename.startswith(_NOT_THE_TASKS):
            running = (names for body, names in _loops_of(code) if frame.f_lasti in body)
            values += [frame.f_locals.get(name) for names in running for name in names]
            values.append(_position(code, frame.f_lasti))
    return ascii([value for value in values if isinstance(value, int | str)])[:_MOST_PATH_LETTERS]


def _frames() -> Iterator[FrameType]:
    """From the caller out to the task's method."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_qualname != "Workload._call":
        yield frame
        frame = frame.f_back


def _site(file: str, line: object) -> str:
    # Hosts may have the same file in different folders.
    return f"{ascii(Path(file).name)[1:-1]}:{line}"


@functools.cache
def _position(code: CodeType, offset: int) -> str:
    _, line, _, column = list(code.co_positions())[offset // 2]
    return f"{line}:{column}"


@functools.cache
def _loops_of(code: CodeType) -> list[tuple[range, list[str]]]:
    """Each loop's instructions, and the names that it binds."""
    loops: list[tuple[range, list[str]]] = []
    names: list[str] | None = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "FOR_ITER":
            loops.append((range(instruction.offset, instruction.argval), names := []))
        elif names is not None and instruction.opname.startswith("STORE_"):
            stored = instruction.argval
            names += stored if isinstance(stored, tuple) else [stored]
        elif instruction.opname not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            names = None
    return loops
