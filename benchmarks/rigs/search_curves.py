"""Draws search.py's curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

TICKS = (5, 10, 25, 50, 100, 200)


def draw(curves: Mapping[str, Sequence[float]], path: Path) -> None:
    """Kernel Tuner's strategies are grey, each with its own dashes."""
    figure = Figure(figsize=(9, 4.3), layout="constrained")
    axes = figure.subplots()
    for n, (title, curve) in enumerate(curves.items()):
        grey = {"color": "grey", "linewidth": 1, "dashes": (2 + 3 * (n % 3), 2 + 2 * (n % 2))}
        pen = grey if title.startswith("Kernel Tuner") else {}
        axes.plot(range(1, len(curve) + 1), curve, label=title, **pen)
    axes.set(xscale="log", xlim=(TICKS[0], TICKS[-1]), ylim=(0.5, 1))
    axes.set(xlabel="trials", ylabel="fraction of the optimum")
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.minorticks_off()
    axes.grid(color="0.9")
    figure.legend(loc="outside right upper", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "search"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
