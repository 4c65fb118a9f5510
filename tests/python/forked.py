"""Runs commands in forks of one Python that has imported torch, which takes longer than most jobs.

A fork skips the native launcher and the interpreter's shutdown, and as a worker it can't rejoin,
which runs the command line again. Tests of those things use processes.Job.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from multiprocessing.context import ForkServerProcess
from unittest import mock

import processes

FORKED_COMMANDS = ("train", "verify", "eval", "worker")
NETWORK = "--no-shared-memory"
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    # The launcher sets these two.
    "PYTHONHASHSEED": "0",
    "PYTHONPATH": str(processes.BIN.parent / "python"),
}

# Autograd imports the second on first use.
multiprocessing.set_forkserver_preload(
    ["torch", "torch.fx.experimental.symbolic_shapes", "gradsum._core", "gradsum._workload"]
)


def run_gradsum(folder, arguments, environment, stdout, stderr):
    from gradsum.__main__ import main

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["gradsum", *arguments]
    sys.exit(main())


class Fork(ForkServerProcess):
    """Has the part of Popen's interface that processes.Process uses."""

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def wait(self, timeout):
        self.join(timeout)


class ForkedProcess(processes.Process):
    def __init__(self, folder, *arguments):
        stem = folder / f"gradsum-{time.monotonic_ns()}"
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".err")
        files = (self._stdout, self._stderr)
        for file in files:
            file.touch()
        words = list(map(str, arguments))
        self.popen = Fork(
            target=run_gradsum, args=(folder, words, os.environ | ENVIRONMENT, *files)
        )
        # The first start also starts the process that the forks are made of.
        with mock.patch.dict(os.environ, ENVIRONMENT):
            self.popen.start()

    def __exit__(self, *error):
        self.popen.kill()  # It may not have a session of its own yet.
        super().__exit__(*error)


class Job(processes.Job):
    def start(self, program, *arguments):
        words = arguments if program == "gradsum" else (program, *arguments)
        # GRADSUM_BIN names programs that this Python may not match.
        needs_python = words[0] in FORKED_COMMANDS or "--with-task" in words
        if needs_python and "GRADSUM_BIN" not in os.environ:
            return ForkedProcess(self.folder, *words)
        return super().start(program, *arguments)

    def copy_as_of(self, step, folder):
        return Job(folder, **super().copy_as_of(step, folder).settings)

    def train_apart(self, flags, exit_code=0):
        """Like `train`, whose workers and shards would each import torch. Returns the server.

        `exit_code` may be a tuple of the server's allowed ones.
        """
        codes = exit_code if isinstance(exit_code, tuple) else (exit_code,)
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for name in ("--workers", "--shards"):
            parser.add_argument(name, type=int, default=1)
        for name in ("--cpus", "--loaders", "--max-samples", "--bucket-size"):
            parser.add_argument(name, dest="own", action="append", type=f"{name}={{}}".format)
        parser.add_argument(NETWORK, dest="own", action="append_const", const=NETWORK)
        layout, rest = parser.parse_known_args(flags.split())

        sizes = ["--min-workers", layout.workers, "--shards", layout.shards]
        with self.serve(*sizes, *rest) as (server, address), contextlib.ExitStack() as stack:
            shard = ["server", "--join", address, "--listen", "127.0.0.1:0"]
            worker = ["worker", "--server", address, "--threads", 1, *layout.own]
            commands = [shard] * (layout.shards - 1) + [worker] * layout.workers
            running = [server, *(stack.enter_context(self.start(*words)) for words in commands)]
            # In the order that they end, as the others would wait for one that failed.
            while running:
                processes.wait_until(lambda: any(map(has_ended, running)), "a process ends")
                ended = next(filter(has_ended, running))
                running.remove(ended.finish(*codes))
                # A worker that comes after a refusal finds no server.
                if ended is server and server.popen.returncode != 0:
                    break
        return server


def has_ended(process):
    return process.popen.poll() is not None
