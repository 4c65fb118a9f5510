#!/usr/bin/env python3
"""Times gradsum with a token, and so encrypted, in turns with gradsum in plain text. Needs root."""

import math
from dataclasses import replace

from comparison import compare, show, show_heading
from processes import run_benchmark
from settings import SETTINGS, Gradsum
from training_run import make_parser, positive_int

_SHAPED = replace(SETTINGS["own-hosts"], baseline=Gradsum(), ours=Gradsum(encrypted=True))
_UNSHAPED = replace(
    _SHAPED,
    title="10M MLP, 2 workers, 2 shards on own hosts, unshaped",
    workers=2,
    megabits=math.inf,
)


def main() -> bool:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=positive_int, default=7, help="turns for each side")
    flags = parser.parse_args()
    show_heading()
    for setting in (_SHAPED, _UNSHAPED):
        print(setting.title, flush=True)
        for result in compare(setting, flags.bin, flags.rounds, 3, lambda *_: None):
            show(result)
    return True


if __name__ == "__main__":
    run_benchmark(main)
