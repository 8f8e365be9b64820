"""One study's search: its course, its trials, and how much each parameter matters."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tilefarm.dashboards.columns import Columns
from tilefarm.results.comparison import ROLES

LEAST_TRIALS = 8  # Fewer timed trials say nothing of a parameter's importance.
TEMPLATE = "template"  # Where a space has this parameter, the others belong to its values.


def _records(times_us: NDArray[Any]) -> NDArray[Any]:
    """The positions of the times that beat all before them."""
    times = np.nan_to_num(times_us, nan=np.inf)
    return np.flatnonzero(times < np.minimum.accumulate(np.r_[np.inf, times])[:-1])


def course(trials: Columns) -> dict[str, Any]:
    records = _records(trials["time_us"])
    searched = not any(ROLES in conditions for conditions in trials["conditions"][:1])
    since_best = len(trials) - 1 - int(records[-1]) if searched and len(records) else None
    return {"searched": searched, "since_best": since_best, "failed": int(trials.failed.sum())}


def importance(codes: NDArray[Any], times_us: NDArray[Any]) -> float | None:
    """The share of the variance of log time that one parameter's value explains.

    This is epsilon squared, which discounts what any grouping would explain by chance. It is None
    for a parameter that did not vary, or that never took a value twice.
    """
    groups = pd.factorize(codes)[0]
    counts, logs = np.bincount(groups), np.log(np.maximum(times_us, 1e-6))
    if not 1 < len(counts) < len(logs) or not np.ptp(logs):
        return None
    residuals = logs - (np.bincount(groups, logs) / counts)[groups]
    unexplained = (residuals**2).sum() / (len(logs) - len(counts)) / logs.var(ddof=1)
    return max(0.0, 1 - float(unexplained))


def _levels(values: NDArray[Any]) -> tuple[list[Any], NDArray[Any]]:
    """The distinct values in order, and the place of each value among them: -1 if it is absent."""
    codes, found = pd.factorize(values)
    order = sorted(range(len(found)), key=lambda i: (isinstance(found[i], str), found[i]))
    return found[order].tolist(), np.r_[np.argsort(order), -1][codes]


def _importances(
    trials: Columns, parameters: dict[str, tuple[list[Any], NDArray[Any]]]
) -> dict[str, dict[str, float]]:
    """By template, and under "" for all templates together."""
    times = trials["time_us"]
    timed = ~np.isnan(times) & trials["config"].astype(bool)
    templates, codes = parameters.get(TEMPLATE, ([], None))
    families = {"": timed} | {str(name): timed & (codes == i) for i, name in enumerate(templates)}
    found = {}
    for family, members in families.items():
        if members.sum() >= LEAST_TRIALS:
            shares = {
                name: importance(codes[members], times[members])
                for name, (_, codes) in parameters.items()
                # A parameter that only some templates have would stand in for the template.
                if codes[members].min() >= 0
            }
            found[family] = {name: share for name, share in shares.items() if share is not None}
    return found


def search(trials: Columns, most: int) -> dict[str, Any]:
    """Columns for the baseline and the `most` fastest, in that order. The rest is of them all."""
    times = trials["time_us"]
    kept = np.argsort(np.where(trials["baseline"], -1, times), kind="stable")[: most + 1]
    parameters = {name: _levels(values) for name, values in trials.spread("config").items()}
    labels = {name: _levels(trials[name]) for name in ("status", "device")}

    def coded(columns: dict[str, tuple[list[Any], NDArray[Any]]]) -> list[list[Any]]:
        return [
            [name, levels, codes[kept].astype(np.min_scalar_type(-len(levels) - 1))]
            for name, (levels, codes) in columns.items()
        ]

    def measured(field: str) -> list[list[Any]]:
        return [[name, values[kept].astype(float)] for name, values in trials.spread(field).items()]

    return {
        "total": len(trials),
        "trial": trials["trial"][kept].tolist(),
        "position": (kept + 1).astype(np.int32),
        "time_us": times[kept],
        "baselines": trials["trial"][trials["baseline"]].tolist(),
        "labels": coded(labels),
        "parameters": coded(parameters),
        "resources": measured("resources"),
        "metrics": measured("metrics"),
        "records": [[int(i) + 1, times[i]] for i in _records(times)],
        "importance": _importances(trials, parameters),
    }
