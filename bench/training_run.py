"""A benchmark's training run: its job file, its command lines and what it leaves behind."""

import argparse
import json
import math
import secrets
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from network import Host
from processes import BenchmarkError, Processes

CHECKOUT = Path(__file__).resolve().parent.parent

LEARNING_RATE = 1e-4
RECOMMENDER_LEARNING_RATE = 0.01
HIDDEN_1M_PARAMETERS = (768, 512)
HIDDEN_10M_PARAMETERS = (2048, 2048, 2048)
HIDDEN_100M_PARAMETERS = (7168, 7168, 6144)


@dataclass(frozen=True)
class Table:
    """The recommender's table: a gradsum.Embedding, or an nn.Embedding of which each has a copy."""

    kind: Literal["sharded", "sparse", "dense"]
    rows: int

    def __str__(self) -> str:
        module = "gradsum.Embedding" if self.kind == "sharded" else f"{self.kind} nn.Embedding"
        return f"{module}, {self.rows / 1e6:g}M rows"


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--bin", type=Path, default=CHECKOUT / "build/bin", help="folder of server and worker"
    )
    return parser


def new_run_folder(name: str) -> Path:
    runs = CHECKOUT / "runs"
    runs.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-", dir=runs))


def native_job(hidden: Sequence[int], **keys: object) -> dict[str, Any]:
    """An MLP on Fashion-MNIST, as the built-in task."""
    args = {"model": "mlp", "hidden": hidden, "data": "/usr/share/datasets/fashion-mnist"}
    return {"task": "classify", "args": args, **keys}


def python_job(model: str, hidden: Sequence[int], **keys: object) -> dict[str, Any]:
    task = f"{CHECKOUT}/bench/task.py:{'Matcher' if model == 'towers' else 'Classifier'}"
    return {"task": task, "args": {"model": model, "hidden": hidden}, **keys}


def recommender_job(table: Table, **keys: object) -> dict[str, Any]:
    """It uses SGD, as DLRM does. With Adagrad's sums, each of DDP's ranks would hold two tables."""
    task = f"{CHECKOUT}/bench/clicks_task.py:Recommender"
    optimizer = {"name": "sgd", "lr": RECOMMENDER_LEARNING_RATE}
    return {"task": task, "args": asdict(table), "optimizer": optimizer, **keys}


class TrainingRun:
    """A job in a new folder under runs/. By default it uses AdamW and writes no checkpoints.

    Its servers use plain text, as DDP does, unless it is `encrypted`.
    """

    def __init__(
        self,
        name: str,
        programs: Path,
        job: Mapping[str, Any],
        *flags: str,
        encrypted: bool = False,
    ) -> None:
        self._programs = programs
        if not all((programs / program).exists() for program in ("gradsum", "server", "worker")):
            raise BenchmarkError(f"gradsum's programs are not in {programs}; run scripts/setup")

        self.folder = new_run_folder(name)
        self._out = self.folder / "out"
        self._metrics = self._out / "metrics.jsonl"
        self._metrics_bytes_read = 0
        self._commit_times: list[float] = []
        self._worker_counts: list[int] = []
        self._least_grad_norm = math.inf
        self._evaluations: list[dict[str, Any]] = []

        defaults = {"optimizer": {"name": "adamw", "lr": LEARNING_RATE}, "checkpoint": False}
        job_file = self.folder / "job.yaml"
        job_file.write_text(json.dumps({**defaults, **job}, indent=2) + "\n")  # JSON is YAML.
        self._job_flags: list[str | Path] = [job_file, "--out", self._out, *flags]
        self._token_flags: list[str | Path] = []
        if encrypted:
            self._token_flags = ["--token-file", self.folder / "token"]
            (self.folder / "token").touch(0o600)
            (self.folder / "token").write_text(secrets.token_hex())
        self._server: list[str | Path] = [
            programs / "server",
            *(self._token_flags or ["--insecure"]),
        ]

    def train_command(self, *flags: str) -> list[str | Path]:
        return [self._programs / "gradsum", "train", *self._job_flags, "--threads=1", *flags]

    def coordinator_command(self, listen: str, *, shards: int, workers: int) -> list[str | Path]:
        flags = ["--listen", listen, "--shards", str(shards), "--min-workers", str(workers)]
        return [*self._server, *self._job_flags, *flags]

    def shard_command(self, coordinator: str, listen: str) -> list[str | Path]:
        return [*self._server, "--join", coordinator, "--listen", listen]

    def worker_command(self, coordinator: str, devices: str = "--cpus=1") -> list[str | Path]:
        flags = ["--server", coordinator, devices, "--threads=1"]
        return [self._programs / "worker", *flags, *self._token_flags]

    def start_shards(self, processes: Processes, hosts: Sequence[Host], workers: int) -> str:
        """Starts a shard on each host, and returns the address of the first, the coordinator."""
        command = self.coordinator_command(
            f"{hosts[0].address}:0", shards=len(hosts), workers=workers
        )
        coordinator = self._start_server(processes, hosts[0].command(*command))
        for i, host in enumerate(hosts[1:], 1):
            command = self.shard_command(coordinator, listen=f"{host.address}:0")
            processes.start(f"shard{i}", host.command(*command))
        return coordinator

    def start_server_on_loopback(self, processes: Processes, workers: int, shards: int = 1) -> str:
        any_port = "127.0.0.1:0"
        command = self.coordinator_command(any_port, shards=shards, workers=workers)
        coordinator = self._start_server(processes, command)
        for i in range(1, shards):
            processes.start(f"shard{i}", self.shard_command(coordinator, listen=any_port))
        return coordinator

    def _start_server(self, processes: Processes, command: Sequence[str | Path]) -> str:
        processes.start("server", command)
        processes.wait_until(self.is_listening, "the server's address", 120)
        return self.address()

    def start_on_loopback(self, processes: Processes, workers: int, shards: int = 1) -> None:
        """Starts the shards, and workers named worker0, worker1 and so on."""
        address = self.start_server_on_loopback(processes, workers, shards)
        for i in range(workers):
            processes.start(f"worker{i}", self.worker_command(address))

    def is_listening(self) -> bool:
        return (self._out / "address").exists()

    def address(self) -> str:
        return (self._out / "address").read_text().strip()

    def commit_times(self) -> Sequence[float]:
        """When each step so far committed. Reads only new lines, so it is cheap to poll."""
        if self._metrics.exists():
            with self._metrics.open("rb") as lines:
                lines.seek(self._metrics_bytes_read)
                for line in lines:
                    if not line.endswith(b"\n"):
                        break
                    self._metrics_bytes_read += len(line)
                    record = json.loads(line)
                    if record["split"] == "train":
                        self._commit_times.append(record["time"])
                        self._worker_counts.append(record["workers"])
                        norm = record.get("grad_norm") or math.inf
                        self._least_grad_norm = min(self._least_grad_norm, norm)
                    else:
                        self._evaluations.append(record)
        return self._commit_times

    def reread_commit_times(self) -> Sequence[float]:
        """For a log that a restarted server may have cut back."""
        records = map(json.loads, self._metrics.read_text().split("\n")[:-1])
        return [record["time"] for record in records if record["split"] == "train"]

    def least_grad_norm(self) -> float:
        self.commit_times()
        return self._least_grad_norm

    def first_step_seconds(self) -> float:
        with self._metrics.open("rb") as lines:
            record = json.loads(lines.readline())
        return float(sum(value for key, value in record.items() if key.startswith("seconds/")))

    def worker_counts(self) -> Sequence[int]:
        """How many workers had a share in each step so far."""
        self.commit_times()
        return self._worker_counts

    def evaluations(self) -> Sequence[Mapping[str, Any]]:
        """The record of each evaluation so far."""
        self.commit_times()
        return self._evaluations

    def delete_model(self) -> None:
        (self._out / "model.safetensors").unlink()

    def model_bytes(self) -> int:
        """The size of the final weights. An MLP has no buffers, so it is the gradient's too."""
        with (self._out / "model.safetensors").open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        spans = (tensor["data_offsets"] for tensor in header.values())
        return sum(end - begin for begin, end in spans)
