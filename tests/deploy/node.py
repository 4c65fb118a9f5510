"""Stands in for the scheduler, kubelet and DNS of a cluster whose nodes have no GPU.

Each pod gets a network namespace and an address on a bridge. The real Job controller learns their
exit codes, so the chart's policies decide what happens next.
"""

import contextlib
import json
import signal
import subprocess
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from container import Container, signal_main_process
from processes import DEADLINE_SECONDS
from programs import network_namespace, run


@dataclass
class Pod:
    name: str
    role: str
    dns_name: str
    address: str
    container: Container
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    network: str = ""
    process: subprocess.Popen | None = None
    exit_code: int | None = None
    stopping: bool = False

    @property
    def log(self):
        return self.container.log.read_text()

    def signal(self, number):
        signal_main_process(self.process, number)


class Node:
    """Does nothing between calls of `wait_until`."""

    def __init__(self, api, namespace, folder):
        self._api, self._path, self._folder = api, f"/api/v1/namespaces/{namespace}", folder
        self.pods = {}
        # Pods beyond this many workers stay pending, as when no GPU is free.
        self.room_for_workers = 100
        self.claims = folder / "claims"
        self.claims.mkdir()
        self._hosts = folder / "hosts"
        self._resources = contextlib.ExitStack()

    def __enter__(self):
        self._switch = self._resources.enter_context(network_namespace("switch"))
        self._ip(self._switch, "link add bridge up type bridge")
        self._ip(self._switch, "address add 10.77.0.1/24 dev bridge")
        return self

    def __exit__(self, *error):
        self._resources.close()

    def get(self, kind, name=""):
        return self._api.call("GET", f"{self._path}/{kind}/{name}".rstrip("/"))

    def running(self, role):
        return [pod for pod in self.pods.values() if pod.role == role and pod.exit_code is None]

    def exit_codes(self, role):
        return [pod.exit_code for pod in self.pods.values() if pod.role == role]

    def wait_until(self, condition, what):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            for pod in self.get("pods")["items"]:
                self._tend(pod)
            if condition():
                return
            logs = "".join(f"\n{p.name} ({p.exit_code}):\n{p.log}" for p in self.pods.values())
            assert time.monotonic() < deadline, f"timed out waiting until {what}{logs}"
            time.sleep(0.2)

    def execute(self, pod, *command):
        return run(*pod.container.enter(pod.network, self._hosts), *command)

    def reach(self, *command):
        """Runs a command on the node itself, which reaches every pod."""
        return run("ip", "netns", "exec", self._switch, *command)

    def probe(self, pod, kind):
        probe = pod.container.spec[kind]["grpc"]
        request = json.dumps({"service": probe.get("service", "")})
        target = [f"{pod.address}:{probe['port']}", "grpc.health.v1.Health/Check"]
        return json.loads(self.reach("grpcurl", "-plaintext", "-d", request, *target))["status"]

    def _tend(self, found):
        name, deleted = found["metadata"]["name"], "deletionTimestamp" in found["metadata"]
        pod = self.pods.get(name)
        if pod is None:
            role = found["metadata"]["labels"]["app.kubernetes.io/component"]
            full = role == "worker" and len(self.running(role)) >= self.room_for_workers
            if not deleted and not full:
                self._start(found, role)
        elif pod.exit_code is None and pod.process.poll() is not None:
            pod.exit_code = pod.process.returncode
            pod.resources.close()
            self._publish_names()
            ended = {"exitCode": pod.exit_code, "finishedAt": f"{datetime.now(UTC):%FT%TZ}"}
            self._report(pod, "Failed" if pod.exit_code else "Succeeded", {"terminated": ended})
        elif deleted and pod.exit_code is not None:
            self._api.call("DELETE", f"{self._path}/pods/{name}?gracePeriodSeconds=0")
        elif deleted and not pod.stopping:
            pod.stopping = True
            pod.signal(signal.SIGTERM)

    def _start(self, found, role):
        name, spec, number = found["metadata"]["name"], found["spec"], len(self.pods) + 2
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        self._api.call("POST", f"{self._path}/pods/{name}/binding", binding)
        (self._folder / name).mkdir()
        container = Container(found, self._folder / name, self.get, self.claims)
        service = self.get("services", spec["subdomain"])["spec"]
        assert service["selector"].items() <= found["metadata"]["labels"].items()
        assert service["publishNotReadyAddresses"]
        dns_name = f"{spec['hostname']}.{spec['subdomain']}.{found['metadata']['namespace']}.svc"
        pod = self.pods[name] = Pod(name, role, dns_name, f"10.77.0.{number}", container)
        self._resources.callback(pod.resources.close)
        pod.network = pod.resources.enter_context(network_namespace(f"pod{number}"))
        self._ip(self._switch, f"link add p{number} type veth peer name eth0 netns {pod.network}")
        self._ip(self._switch, f"link set p{number} master bridge up")
        self._ip(pod.network, f"address add {pod.address}/24 dev eth0")
        self._ip(pod.network, "link set eth0 up")
        self._publish_names()
        pod.process = pod.resources.enter_context(container.start(pod.network, self._hosts))
        self._report(pod, "Running", {"running": {}})

    def _publish_names(self):
        alive = [pod for pod in self.pods.values() if pod.exit_code is None]
        lines = [f"{pod.address} {pod.dns_name}\n" for pod in alive]
        self._hosts.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def _report(self, pod, phase, state):
        spec = pod.container.spec
        status = {"name": spec["name"], "image": spec["image"], "state": state}
        patch = {"status": {"phase": phase, "containerStatuses": [status]}}
        self._api.call("PATCH", f"{self._path}/pods/{pod.name}/status", patch)

    @staticmethod
    def _ip(namespace, words):
        run("ip", "-n", namespace, *words.split())
