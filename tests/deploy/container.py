"""Runs a pod's container as a local process, with the build folder in place of the image.

It has the pod's command, arguments, environment, user, volumes and read-only root.
"""

import base64
import contextlib
import os
import re
from pathlib import Path

from processes import BIN
from programs import CHECKOUT, daemon

IMAGE = ["/usr", "/bin", "/lib", "/lib64", "/etc", "/sys"]
IMAGE += [CHECKOUT / name for name in (".venv", "build", "python")]


def expand(word, environment):
    """As the kubelet does: $(NAME) is a variable, and $$ is $."""

    def replace(match):
        return environment.get(match[1], match[0]) if match[1] else "$"

    return re.sub(r"\$\$|\$\(([^)]*)\)", replace, word)


def project(folder, files):
    """Lays out a ConfigMap or Secret as the kubelet does, through two links."""
    (folder / "..2000_01_01").mkdir()
    (folder / "..data").symlink_to("..2000_01_01")
    for name, content in files.items():
        (folder / "..data" / name).write_bytes(content)
        (folder / name).symlink_to(f"..data/{name}")


class Container:
    def __init__(self, pod, folder, get, claims):
        """`get(kind, name)` reads an object, and `claims` has a folder for each claim."""
        self._spec, self._folder, self._get, self._claims = pod["spec"], folder, get, claims
        (self.spec,) = self._spec["containers"]
        self.log = folder / "log"
        self._environment = {"PATH": f"{BIN}:/usr/bin:/bin"}
        for variable in self.spec["env"]:
            self._environment[variable["name"]] = self._value_of(variable, pod)
        self._mounts = [w for mount in self.spec["volumeMounts"] for w in self._mount(mount)]

    def start(self, network, hosts_file):
        words = [expand(w, self._environment) for w in self.spec["command"] + self.spec["args"]]
        return daemon(self.log, *self.enter(network, hosts_file), *words)

    def enter(self, network, hosts_file):
        """The words that run a command inside."""
        user = self._spec["securityContext"]
        words = ["ip", "netns", "exec", network, "bwrap", "--die-with-parent", "--unshare-pid"]
        words += ["--unshare-ipc", "--unshare-uts", "--hostname", self._spec["hostname"]]
        # Made here, these are open to the pod's user even if the real ones are not.
        for folder in [*reversed(CHECKOUT.parents), CHECKOUT]:
            words += ["--dir", folder]
        for folder in IMAGE:
            words += ["--ro-bind", folder, folder]
        (self._folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        words += ["--ro-bind", self._folder / "resolv.conf", os.path.realpath("/etc/resolv.conf")]
        words += ["--ro-bind", hosts_file, "/etc/hosts", "--proc", "/proc", "--dev", "/dev"]
        words += ["--dir", "/code", *self._mounts, "--remount-ro", "/", "--chdir", "/code"]
        words += [
            "--clearenv",
            *(w for pair in self._environment.items() for w in ("--setenv", *pair)),
        ]
        words += ["setpriv", f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}"]
        return [*words, "--clear-groups", "--no-new-privs"]

    def _secret(self, name):
        return {k: base64.b64decode(v) for k, v in self._get("secrets", name)["data"].items()}

    def _value_of(self, variable, pod):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secret(name)[key].decode()
            case {"name": "JOB_COMPLETION_INDEX"}:
                return pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"]
        return expand(variable["value"], self._environment)

    def _mount(self, mount):
        (volume,) = (v for v in self._spec["volumes"] if v["name"] == mount["name"])
        source = self._folder / volume["name"]
        source.mkdir()
        match volume:
            case {"emptyDir": {"medium": "Memory"}}:
                return ["--perms", "1777", "--tmpfs", mount["mountPath"]]
            case {"emptyDir": _}:
                source.chmod(0o1777)
            case {"configMap": {"name": name}}:
                files = self._get("configmaps", name)["data"]
                project(source, {file: text.encode() for file, text in files.items()})
            case {"secret": {"secretName": name, "items": items}}:
                project(source, {item["path"]: self._secret(name)[item["key"]] for item in items})
            case {"secret": {"secretName": name}}:
                project(source, self._secret(name))
            case {"persistentVolumeClaim": {"claimName": name}}:
                assert self._get("persistentvolumeclaims", name), f"no claim {name}"
                source = self._claims / name
                source.mkdir(exist_ok=True)
                if group := self._spec["securityContext"].get("fsGroup"):
                    os.chown(source, -1, group)
                    source.chmod(0o2775)
            case _:
                raise NotImplementedError(volume)
        return ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]


def signal_main_process(sandbox, number):
    """The command is bubblewrap's grandchild, under a process 1 of its own."""
    with contextlib.suppress(OSError, IndexError):
        pid = sandbox.pid
        for _ in range(2):
            pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
        os.kill(pid, number)
