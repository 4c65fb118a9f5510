"""Processes that fetch samples ahead of the step that needs them."""

import math
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from gradsum._errors import HostError
from gradsum._pipe import encode, receive, send
from gradsum._samples import Request
from gradsum._stream_cursor import heartbeat
from gradsum._stream_reader import Answer, Ask
from gradsum._task_loading import TaskSpec

_ONE_THREAD_AND_NO_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Bounds the size of a message, and the work that a changed plan wastes.
_MOST_SAMPLES_IN_A_PIECE = 32
_SECONDS_BETWEEN_LOOKS = 0.25
# Counting looks, not the clock, spares a loader that was stopped and continued with its worker.
_MOST_LOOKS_WHILE_FROZEN = 10

_Piece = Future[list[Any]]
_Queue = SimpleQueue[tuple[Request, _Piece] | None]
_Result = TypeVar("_Result")


def name_samples(request: Request | Ask) -> str:
    if isinstance(request, Ask):
        first, last = request.wanted[0], request.wanted[-1]
        return f"the samples {first} to {last} of the {request.split} stream"
    return f"the samples {request[1]} of the {request[0]} set"


class Loaders:
    """Cuts each request into pieces, so that all loaders work on the request needed first.

    The processes die with the thread that constructs this object.
    """

    def __init__(self, spec: TaskSpec, count: int) -> None:
        self._queue: _Queue = SimpleQueue()
        self._ahead: list[tuple[Request, list[_Piece]]] = []
        self._loaders = [_Loader(spec, self._queue) for _ in range(count)]

    def prefetch(self, requests: Sequence[Request]) -> None:
        ahead = [(request, self._claim(request)) for request in requests]
        for _, pieces in self._ahead:
            for piece in pieces:
                piece.cancel()
        self._ahead = ahead

    def fetch(self, request: Request) -> list[Any]:
        return [sample for piece in self.wait_for(self._claim(request)) for sample in piece]

    def ask(self, reader: int, ask: Ask) -> Future[Answer]:
        """Asks with the same `reader` go to the same process, which answers them in order."""
        loader = self._loaders[reader % len(self._loaders)]
        return loader.in_order.submit(loader.fetch, ask)

    def wait_for(self, pending: list[Future[_Result]]) -> list[_Result]:
        while wait(pending, _SECONDS_BETWEEN_LOOKS).not_done:
            for loader in self._loaders:
                loader.give_up_if_lost()
                if loader.has_read_past:
                    loader.has_read_past = False
                    heartbeat.callback()
        return [future.result() for future in pending]

    def close(self) -> None:
        self.prefetch([])
        for _ in self._loaders:
            self._queue.put(None)
        for loader in self._loaders:
            loader.kill()
        for loader in self._loaders:
            loader.join()
        self._loaders = []

    def _claim(self, request: Request) -> list[_Piece]:
        """Take the request's pieces from the prefetched requests, or start loading them."""
        for position, (started, _) in enumerate(self._ahead):
            if started == request:
                return self._ahead.pop(position)[1]
        split, indices, seeds, progress = request
        size = min(math.ceil(len(indices) / len(self._loaders)), _MOST_SAMPLES_IN_A_PIECE)
        pieces: list[_Piece] = []
        for start in range(0, len(indices), size):
            pieces.append(Future())
            part = slice(start, start + size)
            self._queue.put(((split, indices[part], seeds[part], progress), pieces[-1]))
        return pieces


class _Loader:
    """One process, and the thread that feeds it while the step loop is busy elsewhere."""

    def __init__(self, spec: TaskSpec, queue: _Queue) -> None:
        self._pipe, theirs = socket.socketpair()
        self._pipe.setblocking(True)  # whatever socket.setdefaulttimeout says
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid())]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "gradsum._loader_main", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD_AND_NO_GPU | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the worker, which may still want to finish a step
            )
        send(self._pipe, encode(spec))
        self._looks_while_frozen = 0
        self.has_read_past = False
        self._turn = threading.Lock()
        self.in_order = ThreadPoolExecutor(1)
        self._thread = threading.Thread(target=self._feed, args=[queue], daemon=True)
        self._thread.start()

    def kill(self) -> None:
        self._process.kill()
        self._pipe.shutdown(socket.SHUT_RDWR)

    def give_up_if_lost(self) -> None:
        """A loader that has died leaves its pipe open if it had forked."""
        try:
            state = os.waitid(
                os.P_PID, self._process.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            )
        except ChildProcessError:
            self.kill()  # it has died, and been waited for
            return
        frozen = state is not None and state.si_code == os.CLD_STOPPED
        self._looks_while_frozen = self._looks_while_frozen + 1 if frozen else 0
        if (state and not frozen) or self._looks_while_frozen > _MOST_LOOKS_WHILE_FROZEN:
            self.kill()

    def join(self) -> None:
        self._thread.join()
        self.in_order.shutdown(cancel_futures=True)
        self._process.wait()
        self._pipe.close()

    def _feed(self, queue: _Queue) -> None:
        for request, piece in iter(queue.get, None):
            if piece.set_running_or_notify_cancel():
                try:
                    piece.set_result(self.fetch(request))
                except BaseException as error:
                    piece.set_exception(error)

    def fetch(self, request: Request | Ask) -> Any:
        try:
            with self._turn:
                send(self._pipe, encode(request))
                while (reply := receive(self._pipe)) is None:
                    self.has_read_past = True
        except ConnectionError:
            self._process.kill()
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            how += ", as if it had crashed or run out of memory,"
            if self._looks_while_frozen > _MOST_LOOKS_WHILE_FROZEN:
                how = "was frozen"
            raise HostError(
                f"loader process {self._process.pid} {how} before it had loaded "
                + name_samples(request)
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply
