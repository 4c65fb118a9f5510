#!/usr/bin/env python3
"""Times gradsum and PyTorch DDP in turns, on the same model, data, global batch and cores.

The settings with several hosts need root. Those on a GPU are left out where there is none.
"""

import argparse
import json
import os
import secrets
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from arena import Arena
from chart import draw_chart
from contender import Turn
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
    if not setting.megabits or per_float is None:
        return None
    model = make_model(setting.model, list(setting.hidden))
    seconds = sum(p.numel() for p in model.parameters()) * per_float / (setting.megabits * 1e6 / 8)
    if isinstance(side, Gradsum) and setting.placement is Placement.OWN_HOSTS:
        return seconds
    return 2 * (setting.workers - 1) / setting.workers * seconds


def summarize(rounds: Sequence[Turn], baseline: Sequence[Turn]) -> dict[str, Any]:
    low, median, high = statistics.quantiles([s for turn in rounds for s in turn.steps], n=4)
    return {
        "median": median,
        "quartiles": [low, high],
        "ratio": statistics.median(s for turn in baseline for s in turn.steps) / median,
        # By the mean, which an occasional slow one lengthens too.
        "round_ratios": [
            statistics.mean(theirs.steps) / statistics.mean(turn.steps)
            for turn, theirs in zip(rounds, baseline, strict=True)
        ],
        "busy_cores": statistics.mean(turn.busy_cores for turn in rounds),
        "stolen_cores": statistics.mean(turn.stolen_cores for turn in rounds),
    }


def compare(setting: Setting, flags: argparse.Namespace) -> list[dict[str, Any]]:
    """The baseline's result comes first, then ours."""
    sides = [setting.baseline, setting.ours, *setting.beside]
    turns: dict[Ddp | Gradsum, list[Turn]] = {side: [] for side in sides}
    with Arena(setting, flags.bin) as arena:
        running = {side: arena.start(side) for side in sides}
        for _ in range(flags.rounds):
            for side, contender in running.items():
                turns[side].append(contender.take_turn(flags.seconds))
    results = []
    for side in sides:
        name = str(side)
        if isinstance(side, Ddp):
            name = "plain loop" if setting.workers == 1 else f"{name} ({arena.tuning(side)})"
        facts = {
            "name": name,
            "hosts": arena.hosts(side),
            "wire_limit": wire_limit(setting, side),
        }
        results.append(facts | summarize(turns[side], turns[setting.baseline]))
    return results


def show(result: dict[str, Any]) -> None:
    def ms(seconds: float | None) -> str:
        return "-" if seconds is None else f"{seconds * 1e3:.{2 if seconds < 0.01 else 0}f}"

    ratios = result["round_ratios"]
    print(
        f"  {result['name']:38}{result['hosts']:6}{result['busy_cores']:7.2f}"
        f"{result['stolen_cores']:8.2f}{ms(result['median']):>9}"
        f"{'-'.join(map(ms, result['quartiles'])):>12}{ms(result['wire_limit']):>12}"
        f"{result['ratio']:7.2f}  {min(ratios):.2f}-{max(ratios):.2f}",
        flush=True,
    )


def main() -> bool:
    flags = parse_flags()
    os.environ["GRADSUM_TOKEN"] = secrets.token_hex()
    record = new_run_folder("versus-ddp") / "results.json"
    print(f"The machine has {len(os.sched_getaffinity(0))} cores. Times are in ms.")
    print(f"{'':40} hosts  cores  stolen   median   quartiles  wire limit  ratio  by round")
    measured, missed = [], []
    for name in flags.only:
        setting = SETTINGS[name]
        print(f"{name}: {setting.title}; target {setting.target}", flush=True)
        if setting.on_gpu and not torch.cuda.is_available():
            print("  not measured: there is no GPU")
            continue
        results = compare(setting, flags)
        for result in results:
            show(result)
        if results[1]["ratio"] < setting.target:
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
