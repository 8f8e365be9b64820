"""Draws search.py's curves as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#8a9a00", "#cc79a7", "#000000", "#d55e00")
LEFT, TOP, WIDTH, HEIGHT = 60, 15, 480, 320
FIRST, LAST, LOWEST = 5, 200, 0.5


def _x(trials: float) -> float:
    return round(LEFT + WIDTH * math.log(trials / FIRST) / math.log(LAST / FIRST), 1)


def _y(fraction: float) -> float:
    return round(TOP + HEIGHT * (1 - max(fraction, LOWEST)) / (1 - LOWEST), 1)


def _text(x: float, y: float, text: object, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{escape(str(text))}</text>'


def draw(curves: Mapping[str, Sequence[float]]) -> str:
    """Kernel Tuner's strategies are grey, each with its own dashes."""
    parts, bottom = ['<rect width="800" height="385" fill="white"/>'], TOP + HEIGHT
    for trials in (5, 10, 25, 50, 100, 200):
        parts.append(f'<path d="M{_x(trials)} {TOP}V{bottom}" stroke="#e5e5e5"/>')
        parts.append(_text(_x(trials), bottom + 18, trials))
    for fraction in (0.5, 0.6, 0.7, 0.8, 0.9, 1.0):
        parts.append(f'<path d="M{LEFT} {_y(fraction)}h{WIDTH}" stroke="#e5e5e5"/>')
        parts.append(_text(LEFT - 8, _y(fraction) + 4, fraction, "end"))
    parts.append(_text(LEFT + WIDTH / 2, bottom + 40, "trials"))
    turned = ' transform="rotate(-90)"'
    parts.append(_text(-TOP - HEIGHT / 2, 18, "fraction of the optimum", more=turned))
    for n, (title, curve) in enumerate(curves.items()):
        pen = f'stroke="{COLOURS[n % len(COLOURS)]}" stroke-width="2"'
        if title.startswith("Kernel Tuner"):
            pen = f'stroke="#777" stroke-dasharray="{2 + 4 * (n % 3)} {2 + 3 * (n % 2)}"'
        points = " ".join(f"{_x(t)},{_y(curve[t - 1])}" for t in range(FIRST, len(curve) + 1))
        parts.append(f'<polyline points="{points}" fill="none" {pen}/>')
        parts.append(f'<path d="M{LEFT + WIDTH + 18} {TOP + 10 + 22 * n}h30" {pen}/>')
        parts.append(_text(LEFT + WIDTH + 54, TOP + 14 + 22 * n, title, "start"))
    head = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 385" font-family="sans-serif"'
    return "\n".join([f'<svg {head} font-size="12">', *parts, "</svg>\n"])
