#!/usr/bin/env python3
"""Times gradsum and PyTorch DDP in turns, on the same model, data, global batch and cores.

The settings with several hosts need root. Those on a GPU are left out where there is none.
"""

import argparse
import json
import math
import os
from pathlib import Path

import torch

from chart import draw_chart
from comparison import compare, show, show_heading
from models import make_model
from processes import run_benchmark
from settings import SETTINGS, Ddp, Gradsum, Placement, Setting
from training_run import make_parser, new_run_folder, positive_int

# Of one float. int8 has a scale for each block.
WIRE_BYTES = {"": 4, "fp32": 4, "bf16": 2, "int8": 1 + 2 / 128}


def parse_flags() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=positive_int, default=7, help="turns for each side")
    parser.add_argument("--seconds", type=positive_int, default=3, help="the length of a turn")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    return parser.parse_args()


def wire_limit(setting: Setting, side: Ddp | Gradsum) -> float | None:
    """The least time that the links allow a step, where docs/performance.md gives one."""
    per_float = WIRE_BYTES.get(side.hook if isinstance(side, Ddp) else side.wire)
    if setting.megabits in (0, math.inf) or per_float is None:
        return None
    model = make_model(setting.model, list(setting.hidden))
    seconds = sum(p.numel() for p in model.parameters()) * per_float / (setting.megabits * 1e6 / 8)
    if isinstance(side, Gradsum) and setting.placement is Placement.OWN_HOSTS:
        return seconds
    return 2 * (setting.workers - 1) / setting.workers * seconds


def main() -> bool:
    flags = parse_flags()
    record = new_run_folder("versus-ddp") / "results.json"
    print(f"The machine has {len(os.sched_getaffinity(0))} cores. Times are in ms.")
    show_heading()
    measured, missed = [], []
    for name in flags.only:
        setting = SETTINGS[name]
        print(f"{name}: {setting.title}; target {setting.target}", flush=True)
        if setting.on_gpu and not torch.cuda.is_available():
            print("  not measured: there is no GPU")
            continue
        results = compare(setting, flags.bin, flags.rounds, flags.seconds, wire_limit)
        for result in results:
            show(result)
        ours = results[1]
        if min(ours["round_ratios"]) <= setting.target <= max(ours["round_ratios"]):
            print("  the target is within the spread of the rounds")
        if ours["ratio"] < setting.target:
            missed.append(name)
        measured.append({"title": setting.title, "target": setting.target, "results": results})
        record.write_text(json.dumps(measured, indent=2) + "\n")
    if measured and flags.chart:
        flags.chart.write_text(draw_chart(measured))
    if measured:
        print(f"wrote {record}")
        print(f"FAIL: under target in {', '.join(missed)}" if missed else "PASS")
    return not missed


if __name__ == "__main__":
    run_benchmark(main)
