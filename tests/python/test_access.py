"""With no set-up, only the job's own user gets in, and nothing crosses a link in clear."""

import contextlib
import os
import socket
import subprocess
import threading

import pytest

from forked import NETWORK, Job
from processes import BIN, DEADLINE_SECONDS

ONE = ["--cpus", 1, "--threads", 1]
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
SECRET = "a-made-up-secret"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "token").write_text(SECRET)
    return Job(tmp_path, "operations.py:Line", batch_size=8, epochs=1)


def status_as_nobody(address):
    command = [BIN / "gradsum", "status", "--server", address, "--connect-timeout", "60"]
    return subprocess.run(
        command, cwd="/", capture_output=True, text=True, timeout=DEADLINE_SECONDS, **NOBODY
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
@pytest.mark.parametrize("flags", [[], ["--insecure"]])
def test_another_user_gets_in_on_loopback_only_if_the_server_is_insecure(job, flags):
    if not all(folder.stat().st_mode & 1 for folder in BIN.parents):
        pytest.skip("other users can't reach the programs")
    with job.serve(*flags) as (_, address):
        job.gradsum("status", "--server", address)
        other = status_as_nobody(address)
    assert other.returncode == (0 if flags else 2), other.stderr
    assert flags or "the same user" in other.stderr


@contextlib.contextmanager
def wiretap(address):
    """Yield an address that leads to `address`, and all the bytes that pass."""
    seen, relay = bytearray(), socket.create_server(("127.0.0.1", 0))

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen.extend(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with contextlib.suppress(OSError), contextlib.ExitStack() as links:
            while True:
                near = links.enter_context(relay.accept()[0])
                far = links.enter_context(socket.create_connection(address.split(":")))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with relay:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{relay.getsockname()[1]}", seen
        relay.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("flags", [[], ["--token-file", "token"], ["--insecure"]])
def test_a_link_can_be_read_only_if_the_server_is_insecure(job, flags):
    with job.serve(*flags) as (server, address), wiretap(address) as (tapped, seen):
        own = [] if flags == ["--insecure"] else flags
        with job.start("worker", "--server", tapped, NETWORK, *ONE, *own) as worker:
            worker.finish()
        server.finish()
    assert (b"operations.py:Line" in seen) == (flags == ["--insecure"])
    assert SECRET.encode() not in seen


def test_a_worker_with_a_token_refuses_a_server_without_it(job):
    with job.serve("--insecure") as (server, address):
        with job.start("worker", "--server", address, "--token-file", "token", *ONE) as worker:
            assert "the same token" in worker.finish(2).log
        assert "joined" not in server.log
