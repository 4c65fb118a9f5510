"""A loader process: python -m gradsum._loader_main SOCKET_FD PARENT_PID.

It receives a TaskSpec, and then answers each request with its samples or an error. While it
reads past samples of a stream, it sends None now and then.
"""

import contextlib
import faulthandler
import os
import signal
import socket
import sys

from gradsum._errors import DescribedError, HostError, InputError, describe, may_be_the_hosts_fault
from gradsum._parent_death import signal_when_parent_dies


def _portable(error: BaseException) -> Exception:
    is_input_error, text = describe(error)
    if is_input_error:
        return InputError(text)
    return HostError(text) if may_be_the_hosts_fault(error) else DescribedError(text)


def _serve(pipe: socket.socket) -> None:
    # Importing torch is slow, so these imports wait until this process is tied to its parent.
    from gradsum._loaders import name_samples
    from gradsum._pipe import encode, receive, send
    from gradsum._samples import Samples
    from gradsum._stream_cursor import heartbeat
    from gradsum._stream_reader import Ask, StreamReaders
    from gradsum._task_loading import load_task

    def answer(source: Samples, streams: StreamReaders) -> memoryview:
        request = receive(pipe)
        try:
            samples = streams.answer(request) if isinstance(request, Ask) else source.fetch(request)
        except BaseException as error:
            return encode(_portable(error))
        try:
            return encode(samples)
        except Exception as error:
            problem = f"a loader can't pickle one of {name_samples(request)}: {error}"
            return encode(InputError(f"{problem}; return plain data, or use --loaders 0"))

    spec = receive(pipe)
    try:
        source = Samples(load_task(spec)[0], spec)
    except BaseException as error:
        error.add_note("in a loader process, which builds the task's datasets but not its model")
        failure = encode(_portable(error))
        while True:
            receive(pipe)
            send(pipe, failure)
    streams = StreamReaders(source.streams)
    heartbeat.callback = lambda: send(pipe, encode(None))
    while True:
        send(pipe, answer(source, streams))


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    signal_when_parent_dies(signal.SIGKILL)
    if os.getppid() != parent:
        return
    if sys.stderr is not None:
        faulthandler.enable()
    # A scheduler sends SIGTERM to every process, but the worker needs samples to finish its step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as pipe, contextlib.suppress(ConnectionError):
        _serve(pipe)


if __name__ == "__main__":
    main()
