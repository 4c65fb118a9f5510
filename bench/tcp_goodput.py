"""What one plain TCP connection carries between two hosts. Also the program at both its ends."""

import socket
import sys
import time
from pathlib import Path

from network import Host
from processes import Processes

_PORT = 7099
_WARM_UP_SECONDS = 0.5
_MEASURE_SECONDS = 3.0
_TIMEOUT_SECONDS = 30.0
_BLOCK_BYTES = 256 * 1024


def measure_goodput(sender: Host, receiver: Host, log_dir: Path) -> float:
    """Returns bytes per second, as the receiver counts them after slow start."""
    with Processes(log_dir) as processes:
        log = processes.log("tcp-receiver")
        program = (sys.executable, __file__)
        processes.start("tcp-receiver", receiver.command(*program, "receive", receiver.address))
        processes.wait_until(lambda: bool(log.read_text()), "a TCP listener", _TIMEOUT_SECONDS)
        processes.start("tcp-sender", sender.command(*program, "send", receiver.address))
        processes.wait_all(_TIMEOUT_SECONDS)
    return float(log.read_text().split()[-1])


def _send(address: str) -> None:
    block = bytes(_BLOCK_BYTES)
    with socket.create_connection((address, _PORT)) as connection:
        end = time.monotonic() + _WARM_UP_SECONDS + _MEASURE_SECONDS
        while time.monotonic() < end:
            connection.sendall(block)


def _receive(address: str) -> None:
    block = bytearray(_BLOCK_BYTES)
    with socket.create_server((address, _PORT)) as listener:
        print("listening", flush=True)
        connection, _ = listener.accept()
    with connection:
        warm = time.monotonic() + _WARM_UP_SECONDS
        while time.monotonic() < warm:
            connection.recv_into(block)
        start, total = time.monotonic(), 0
        while size := connection.recv_into(block):
            total += size
        print(total / (time.monotonic() - start))


if __name__ == "__main__":
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    {"send": _send, "receive": _receive}[sys.argv[1]](sys.argv[2])
