"""The commands that pip installs. Each becomes the native program, so a server holds no Python."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from gradsum._torch_match import require_matching_torch


def library_path() -> str:
    """The GPU backend links the CUDA runtime and NCCL that torch's wheel depends on."""
    torch = require_matching_torch()
    folders = [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib"))]
    search_path = [*map(str, folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.pathsep.join(search_path)


def _become(*subcommand: str) -> NoReturn:
    os.environ["LD_LIBRARY_PATH"] = library_path()
    os.environ.setdefault("GRADSUM_PYTHON", sys.executable)
    # Python ignores this signal, and exec would pass that on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    program = str(Path(__file__).parent / "bin/gradsum")
    os.execv(program, [program, *subcommand, *sys.argv[1:]])


def gradsum() -> NoReturn:
    _become()


def server() -> NoReturn:
    _become("server")


def worker() -> NoReturn:
    _become("worker")
