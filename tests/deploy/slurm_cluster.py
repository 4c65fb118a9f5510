"""A real Slurm of two nodes, each a network namespace with a host name of its own."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

from processes import BIN, wait_until
from programs import daemon, network_namespace, run

ADDRESSES = {"node1": "10.79.0.1", "node2": "10.79.0.2"}
# A second network, which no host name leads to.
FAST_ADDRESSES = {"node1": "10.79.1.1", "node2": "10.79.1.2"}

CONFIG = """\
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=node[1-2] CPUs=4 Gres=gpu:a100:2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=10
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""

# Slurm wants a device file for each GPU, but doesn't open it.
GPUS = "Name=gpu Type=a100 File=/dev/full,/dev/zero Flags=nvidia_gpu_env\n"


class Slurm:
    def __init__(self, networks, folder):
        self._networks, self._hosts = networks, folder / "hosts"
        path = f"{BIN}:{os.environ['PATH']}"
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}

    def on(self, node):
        """The words that run a command there."""
        script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        enter = ["ip", "netns", "exec", self._networks[node], "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", script, node, self._hosts]

    def run(self, *command, env=None, **options):
        return run(*self.on("node1"), *command, env=self.environment | (env or {}), **options)

    def processes(self, node, flag):
        """Return the ids of gradsum's processes there that have this flag."""
        found = []
        for pid in run("ip", "netns", "pids", self._networks[node]).split():
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if flag in words and Path(words[0]).name not in ("bash", "srun"):
                    found.append(int(pid))
        return found

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_for_end(self, job):
        ends = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        wait_until(lambda: self.show(job)["JobState"] in ends, "the job has ended")
        return self.show(job)


@contextlib.contextmanager
def slurm_cluster():
    with contextlib.ExitStack() as stack:
        # A socket's path must be short, and munge wants it open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        networks = {node: stack.enter_context(network_namespace(node)) for node in ADDRESSES}
        for link, addresses in (("eth0", ADDRESSES), ("fast0", FAST_ADDRESSES)):
            cable = f"link add {link} type veth peer name {link} netns {networks['node2']}"
            run("ip", "-n", networks["node1"], *cable.split())
            for node, address in addresses.items():
                run("ip", "-n", networks[node], "address", "add", f"{address}/24", "dev", link)
                run("ip", "-n", networks[node], "link", "set", link, "up")
        hosts = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text(GPUS)
        # No plug-in uses cgroups, but slurmd would look for them to learn their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        slurm = Slurm(networks, folder)

        def start(program, *flags, node="node1"):
            command = [*slurm.on(node), program, *flags]
            stack.enter_context(daemon(folder / "log", *command, env=slurm.environment))

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munge listens")
        start("slurmctld", "-D")
        for node in ADDRESSES:
            start("slurmd", "-D", node=node)
        try:
            wait_until(lambda: slurm.run("sinfo", "-h", "-o%t").strip() == "idle", "Slurm is up")
            yield slurm
        finally:
            print((folder / "log").read_text())
