"""Times a setting's sides in turns, and prints a row for each."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from arena import Arena
from contender import Turn
from settings import Ddp, Gradsum, Setting

WireLimit = Callable[[Setting, Ddp | Gradsum], float | None]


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


def compare(
    setting: Setting, programs: Path, rounds: int, seconds: float, wire_limit: WireLimit
) -> list[dict[str, Any]]:
    """The baseline's result comes first, then ours."""
    sides = [setting.baseline, setting.ours, *setting.beside]
    turns: dict[Ddp | Gradsum, list[Turn]] = {side: [] for side in sides}
    with Arena(setting, programs) as arena:
        running = {side: arena.start(side) for side in sides}
        for _ in range(rounds):
            for side, contender in running.items():
                turns[side].append(contender.take_turn(seconds))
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


def show_heading(name_width: int = 44) -> None:
    columns = "hosts  cores  stolen   median   quartiles  wire limit  ratio  by round"
    print(f"  {'':{name_width}} {columns}", flush=True)


def show(result: dict[str, Any], name_width: int = 44) -> None:
    def ms(seconds: float | None) -> str:
        return "-" if seconds is None else f"{seconds * 1e3:.{2 if seconds < 0.01 else 0}f}"

    ratios = result["round_ratios"]
    print(
        f"  {result['name']:{name_width}}{result['hosts']:6}{result['busy_cores']:7.2f}"
        f"{result['stolen_cores']:8.2f}{ms(result['median']):>9}"
        f"{'-'.join(map(ms, result['quartiles'])):>12}{ms(result['wire_limit']):>12}"
        f"{result['ratio']:7.2f}  {min(ratios):.2f}-{max(ratios):.2f}",
        flush=True,
    )
