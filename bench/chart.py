"""Draws versus_ddp.py's ratios as an SVG bar chart."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_LABELS, _BARS, _ROW, _TOP = 370, 400, 28, 36


def draw_chart(settings: Sequence[Mapping[str, Any]]) -> str:
    ratios = [setting["results"][1]["ratio"] for setting in settings]
    most: float = math.ceil(2 * max(ratios)) / 2
    bottom = _TOP + _ROW * len(settings)

    def x(ratio: float) -> float:
        return round(_LABELS + _BARS * ratio / most, 1)

    def text(left: float, y: float, anchor: str, words: str) -> str:
        return f'<text x="{left}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{x(most) + 60}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(_LABELS, 20, "start", "Samples/s as a multiple of DDP's."),
    ]
    for whole in range(int(most) + 1):
        parts.append(f'<path d="M{x(whole)} {_TOP}V{bottom}" stroke="#bbb"/>')
        parts.append(text(x(whole), bottom + 16, "middle", str(whole)))
    for row, (setting, ratio) in enumerate(zip(settings, ratios, strict=True)):
        top = _TOP + _ROW * row
        colour = "#3b7ea8" if ratio >= 1 else "#d9822b"
        parts += [
            text(_LABELS - 8, top + 18, "end", setting["title"]),
            f'<path d="M{_LABELS} {top + 14}H{x(ratio)}" stroke="{colour}" stroke-width="16"/>',
            text(x(ratio) + 6, top + 18, "start", f"{ratio:.2f}"),
        ]
    return "\n".join([*parts, "</svg>\n"])
