"""A benchmark's training run: its job file, its command lines and what it leaves behind."""

import argparse
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from processes import BenchmarkError, Processes

CHECKOUT = Path(__file__).resolve().parent.parent

HIDDEN_1M_PARAMETERS = (768, 512)
HIDDEN_10M_PARAMETERS = (2048, 2048, 2048)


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
    folder = CHECKOUT / "runs" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder.mkdir(parents=True)
    return folder


class TrainingRun:
    """An AdamW job on a Fashion-MNIST MLP, in a new folder under runs/."""

    def __init__(
        self,
        name: str,
        programs: Path,
        *,
        hidden: Sequence[int],
        batch_size: int,
        steps: int,
        checkpoint: Mapping[str, int] | None = None,
    ) -> None:
        self._server = programs / "server"
        self._worker = programs / "worker"
        if not (self._server.exists() and self._worker.exists()):
            raise BenchmarkError(f"no server and worker in {programs}; run scripts/setup")

        self.folder = new_run_folder(name)
        self._out = self.folder / "out"
        self._metrics = self._out / "metrics.jsonl"
        self._metrics_bytes_read = 0
        self._commit_times: list[float] = []
        self._worker_counts: list[int] = []

        job = {
            "task": "classify",
            "args": {"model": "mlp", "hidden": hidden, "data": "/usr/share/datasets/fashion-mnist"},
            "batch_size": batch_size,
            "steps": steps,
            "optimizer": {"name": "adamw", "lr": 1e-4},
            "checkpoint": checkpoint or False,
        }
        self._job = self.folder / "job.yaml"
        self._job.write_text(json.dumps(job, indent=2) + "\n")  # JSON is YAML.

    def coordinator_command(self, listen: str, *, shards: int, workers: int) -> list[str | Path]:
        sizes = ["--shards", str(shards), "--min-workers", str(workers)]
        return [self._server, self._job, "--out", self._out, "--listen", listen, *sizes]

    def shard_command(self, coordinator: str, listen: str) -> list[str | Path]:
        return [self._server, "--join", coordinator, "--listen", listen]

    def worker_command(self, coordinator: str) -> list[str | Path]:
        return [self._worker, "--server", coordinator, "--cpus", "1", "--threads", "1"]

    def start_on_loopback(self, processes: Processes, workers: int) -> None:
        """Starts one server, and workers named worker0, worker1 and so on."""
        processes.start(
            "server", self.coordinator_command("127.0.0.1:0", shards=1, workers=workers)
        )
        processes.wait_until(self.is_listening, "the server's address", 120)
        for i in range(workers):
            processes.start(f"worker{i}", self.worker_command(self.address()))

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
        return self._commit_times

    def worker_counts(self) -> Sequence[int]:
        """How many workers had a share in each step so far."""
        self.commit_times()
        return self._worker_counts

    def model_bytes(self) -> int:
        """The size of the final weights. An MLP has no buffers, so it is the gradient's too."""
        with (self._out / "model.safetensors").open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        spans = (tensor["data_offsets"] for tensor in header.values())
        return sum(end - begin for begin, end in spans)
