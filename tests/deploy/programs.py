"""Runs other projects' programs, which scripts/check-deploy puts on PATH."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
from pathlib import Path

from processes import DEADLINE_SECONDS

CHECKOUT = Path(__file__).resolve().parents[2]


def run(*command, succeeds=True, timeout=DEADLINE_SECONDS, **options):
    """Return its standard output or, if it is meant to fail, its errors."""
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    told = f"{shlex.join(command)}\n{done.stdout[-4000:]}\n{done.stderr[-8000:]}"
    assert (done.returncode == 0) == succeeds, told
    return done.stdout if succeeds else done.stderr


@contextlib.contextmanager
def daemon(log, *command, **options):
    with log.open("a") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(DEADLINE_SECONDS)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


@contextlib.contextmanager
def network_namespace(name):
    """Yield the name of a new one. Whatever still runs in it is killed afterwards."""
    name = f"gradsum-{os.getpid()}-{name}"
    run("ip", "netns", "add", name)
    try:
        run("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        for pid in run("ip", "netns", "pids", name).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        run("ip", "netns", "delete", name)
