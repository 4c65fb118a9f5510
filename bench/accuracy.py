#!/usr/bin/env python3
"""Trains the Fashion-MNIST examples on two workers, and checks their test accuracy."""

import json
from pathlib import Path

from processes import Processes, run_benchmark
from training_run import CHECKOUT, make_parser, new_run_folder

# The MLP 256-128-100 and the two-convolution net in the data set's own benchmark table.
PUBLISHED = {"fashion_mnist.yaml": 0.8833, "fashion_mnist_cnn.yaml": 0.916}
RUN_SECONDS = 3600


def train(programs: Path, job: str) -> float:
    folder = new_run_folder(Path(job).stem)
    command: list[str | Path] = [programs / "gradsum", "train", CHECKOUT / "examples" / job]
    with Processes(folder) as processes:
        processes.start("train", [*command, "--out", folder / "out", "--workers=2", "--cpus=1"])
        processes.wait_all(RUN_SECONDS)
    last_record = (folder / "out/metrics.jsonl").read_text().splitlines()[-1]
    return float(json.loads(last_record)["metric/accuracy"])


def main() -> bool:
    programs = make_parser(__doc__).parse_args().bin
    passed = True
    for job, published in PUBLISHED.items():
        accuracy = train(programs, job)
        print(f"{job:24} {accuracy:.4f}  published {published:.4f}", flush=True)
        passed &= accuracy >= published
    print("PASS" if passed else "FAIL: under a published figure")
    return passed


if __name__ == "__main__":
    run_benchmark(main)
