#!/usr/bin/env python3
"""Trains the Fashion-MNIST examples on two workers, and checks their test accuracy.

With --wires, it compares the MLP's accuracy on each wire format instead.
"""

import json
import statistics
from pathlib import Path

from processes import Processes, run_benchmark
from training_run import CHECKOUT, make_parser, new_run_folder

# The MLP 256-128-100 and the two-convolution net in the data set's own benchmark table.
PUBLISHED = {"fashion_mnist.yaml": 0.8833, "fashion_mnist_cnn.yaml": 0.916}
RUN_SECONDS = 3600
SEEDS = (0, 1, 2)
MOST_LOST = 0.003


def train(programs: Path, job: str, *overrides: str) -> float:
    folder = new_run_folder(Path(job).stem)
    command: list[str | Path] = [
        programs / "gradsum",
        "train",
        CHECKOUT / "examples" / job,
        *overrides,
    ]
    with Processes(folder) as processes:
        processes.start("train", [*command, "--out", folder / "out", "--workers=2", "--cpus=1"])
        processes.wait_all(RUN_SECONDS)
    last_record = (folder / "out/metrics.jsonl").read_text().splitlines()[-1]
    return float(json.loads(last_record)["metric/accuracy"])


def compare_wires(programs: Path) -> bool:
    means = {}
    for wire in ("fp32", "bf16", "int8"):
        runs = [train(programs, "fashion_mnist.yaml", f"wire={wire}", f"seed={s}") for s in SEEDS]
        means[wire] = statistics.mean(runs)
        print(f"{wire}  mean {means[wire]:.4f} of", *(f"{run:.4f}" for run in runs), flush=True)
    passed = all(abs(mean - means["fp32"]) <= MOST_LOST for mean in means.values())
    print("PASS" if passed else f"FAIL: a mean is over {MOST_LOST} from fp32's")
    return passed


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument("--wires", action="store_true", help="compare the wire formats")
    flags = parser.parse_args()
    programs = flags.bin
    if flags.wires:
        return compare_wires(programs)
    passed = True
    for job, published in PUBLISHED.items():
        accuracy = train(programs, job)
        print(f"{job:24} {accuracy:.4f}  published {published:.4f}", flush=True)
        passed &= accuracy >= published
    print("PASS" if passed else "FAIL: under a published figure")
    return passed


if __name__ == "__main__":
    run_benchmark(main)
