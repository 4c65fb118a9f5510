"""Hosts on one switch with rate-limited links, made of network namespaces. Needs root."""

import json
import math
import os
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from typing import Self

from processes import BenchmarkError

# A real port has no burst. tbf needs one to pass a 64 KiB offloaded segment whole and to make up
# for a late timer. This one is 2 ms at 500 Mbit/s, and is all that a link can gain over its rate
# in any interval: 0.3% of a 40 MB step.
BURST_BYTES = 128 * 1024
# About what one congested port gets of a top-of-rack switch's shared buffer: 17 ms at 500 Mbit/s.
# Senders that converge on a port can overflow it and lose packets, as they would there.
QUEUE_BYTES = 1024 * 1024

_SUBNET = IPv4Network("10.77.0.0/16")


@dataclass(frozen=True)
class Host:
    name: str
    namespace: str
    address: str

    def command(self, *words: str | Path) -> list[str | Path]:
        """The command line that runs `words` on this host."""
        return ["ip", "netns", "exec", self.namespace, *words]


class Network:
    """The switch has a namespace too, so the machine's own network is untouched.

    Leaving the `with` block removes the namespaces, and the links with them.
    """

    def __init__(self, bits_per_second: float, congestion_control: str) -> None:
        self._route = f"{_SUBNET} dev eth0 congctl {congestion_control}"
        self._shaper = f"tbf rate {bits_per_second:.0f}bit burst {BURST_BYTES} limit {QUEUE_BYTES}"
        if math.isinf(bits_per_second):
            self._shaper = "noqueue"
        self._hosts: list[Host] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if os.geteuid() != 0:
            raise BenchmarkError("making network namespaces needs root; run this with sudo")
        with self._cleanup:
            self._switch = self._add_namespace("switch")
            _run(f"ip -n {self._switch} link add bridge0 up type bridge")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._cleanup.close()

    def add_host(self, name: str) -> Host:
        number = len(self._hosts) + 1
        host = Host(name, self._add_namespace(name), str(_SUBNET[number]))
        switch, port = self._switch, f"port{number}"
        _run(f"ip -n {switch} link add {port} type veth peer name eth0 netns {host.namespace}")
        _run(f"ip -n {switch} link set {port} master bridge0 up")
        _run(f"ip -n {host.namespace} address add {host.address}/{_SUBNET.prefixlen} dev eth0")
        _run(f"ip -n {host.namespace} link set eth0 up")
        _run(f"ip -n {host.namespace} link set lo up")
        # A namespace would inherit the machine's congestion control, and results vary with it.
        _run(f"ip -n {host.namespace} route replace {self._route}")
        # A queue limits only what leaves a device, so each end of the link gets one.
        _run(f"tc -n {host.namespace} qdisc add dev eth0 root {self._shaper}")
        _run(f"tc -n {switch} qdisc add dev {port} root {self._shaper}")
        self._hosts.append(host)
        return host

    def dropped_packets(self) -> int:
        """How many packets the switch's full queues have dropped so far."""
        queues = json.loads(_run(f"tc -n {self._switch} -json -statistics qdisc show"))
        return sum(queue["drops"] for queue in queues)

    def _add_namespace(self, name: str) -> str:
        namespace = f"gradsum-{os.getpid()}-{name}"
        # Registered first, so that a signal between the two lines can't leak the namespace.
        self._cleanup.callback(_delete_namespace, namespace)
        _run(f"ip netns add {namespace}")
        return namespace


def _delete_namespace(namespace: str) -> None:
    if Path("/run/netns", namespace).exists():
        _run(f"ip netns delete {namespace}")


def _run(command: str) -> str:
    result = subprocess.run(
        command.split(), capture_output=True, text=True, timeout=30, start_new_session=True
    )
    if result.returncode != 0:
        raise BenchmarkError(f"`{command}` failed: {result.stderr.strip()}")
    return result.stdout
