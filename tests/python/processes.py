"""Runs the built programs, each in a process group of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

BIN = Path(os.environ.get("GRADSUM_BIN", Path(__file__).parents[2] / "build/bin")).absolute()
TASKS = Path(__file__).parent / "tasks"
DEADLINE_SECONDS = 240


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.05)


def living_processes(session):
    """Loaders leave their parent's process group, but not its session."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, their_session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(their_session) == session and state != "Z":
                found.append(int(stat.parent.name))
    return found


class Process:
    def __init__(self, folder, program, *arguments):
        stem = folder / f"{program}-{time.monotonic_ns()}"
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".err")
        on_gpus = any(str(word).startswith("--gpus") for word in arguments)
        hidden = {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.popen = subprocess.Popen(
                [BIN / program, *map(str, arguments)],
                cwd=folder,
                env=os.environ | hidden | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in living_processes(self.popen.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.popen.wait(DEADLINE_SECONDS)

    @property
    def output(self):
        return self._stdout.read_text()

    @property
    def log(self):
        return self._stderr.read_text()

    def wait_for(self, condition, what):
        wait_until(lambda: condition() or self.popen.poll() is not None, what)
        assert condition(), self.log

    def finish(self, *exit_codes):
        """Wait until it has exited as expected, and everything that it started is gone."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(DEADLINE_SECONDS)
        assert self.popen.returncode in (exit_codes or (0,)), self.log
        wait_until(lambda: not living_processes(self.popen.pid), "its children are gone")
        return self


class Job:
    """A job file in `folder`, for a task in tasks/, or with "./" for one beside it."""

    def __init__(self, folder, task, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.file, self.out = folder, folder / "job.yaml", folder / "run"
        self.settings = {
            "task": task if task.startswith("./") else str(TASKS / task),
            "shuffle": False,
            "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9},
            **settings,
        }
        # A task with its own optimizers passes optimizer=None.
        written = {k: v for k, v in self.settings.items() if (k, v) != ("optimizer", None)}
        self.file.write_text(json.dumps(written))

    def start(self, program, *arguments):
        return Process(self.folder, program, *arguments)

    def gradsum(self, *arguments, exit_code=0):
        with self.start("gradsum", *arguments) as process:
            return process.finish(exit_code)

    def train(self, flags, exit_code=0):
        # --out is relative, to show that loading a task leaves the working directory alone.
        return self.gradsum("train", self.file, "--out", "run", *flags.split(), exit_code=exit_code)

    @contextlib.contextmanager
    def serve(self, *flags):
        """Yield a server that has no worker yet, and its address."""
        address = self.out / "address"
        with self.start(
            "server", self.file, "--out", self.out, "--listen", "127.0.0.1:0", *flags
        ) as server:
            server.wait_for(lambda: address.exists() and address.read_text(), "the server listens")
            yield server, address.read_text().strip()

    def train_and_lose_a_worker(self, devices="--cpus=1"):
        """Run to the end on two workers, of which the task kills one."""
        with self.serve("--min-workers", 2) as (server, address):
            command = ["worker", "--server", address, devices, "--threads", 1]
            with self.start(*command) as first, self.start(*command) as second:
                server.finish()
                codes = {w.finish(0, -signal.SIGKILL).popen.returncode for w in (first, second)}
        assert codes == {0, -signal.SIGKILL}, server.log

    def checkpoints(self):
        folders = self.out.glob("checkpoints/step-*")
        return sorted(int(folder.name.removeprefix("step-")) for folder in folders)

    def copy_as_of(self, step, folder):
        """Copy a finished job, as if it had crashed with its latest checkpoint at `step`."""
        assert step in self.checkpoints()
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        copy = Job(folder, **self.settings)
        (copy.out / "model.safetensors").unlink()
        for later in copy.checkpoints():
            if later > step:
                shutil.rmtree(copy.out / f"checkpoints/step-{later:08}")
        return copy

    def records(self, split):
        lines = (self.out / "metrics.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if record["split"] == split]
