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
    """How a search went: how many trials failed, and how many have come since the best."""
    records = _records(trials["time_us"])
    searched = not any(ROLES in conditions for conditions in trials["conditions"][:1])
    since_best = len(trials) - 1 - int(records[-1]) if searched and len(records) else None
    return {"searched": searched, "since_best": since_best, "failed": int(trials.failed.sum())}


def importance(codes: NDArray[Any], times_us: NDArray[Any]) -> float | None:
    """The share of the variance of log time that one parameter's value explains.

    This is epsilon squared, which discounts what any grouping would explain by chance. It is None
    for a parameter that did not vary, or that never took a value twice.
    """
    return _explained(pd.factorize(codes)[0], _centred_logs(times_us))


def _centred_logs(times_us: NDArray[Any]) -> NDArray[Any]:
    logs = np.log(np.maximum(times_us, 1e-6))
    return logs - logs.mean() if len(logs) else logs


def _explained(codes: NDArray[Any], logs: NDArray[Any]) -> float | None:
    """See `importance`. `codes` number the parameter's values, and `logs` have a mean of zero."""
    counts = np.bincount(codes)
    groups = int(np.count_nonzero(counts))
    if not 1 < groups < len(logs) or logs.min() == logs.max():
        return None
    explained = (np.bincount(codes, logs) ** 2 / np.maximum(counts, 1)).sum() / (logs**2).sum()
    return max(0.0, 1 - float(1 - explained) * (len(logs) - 1) / (len(logs) - groups))


def _levels(values: NDArray[Any]) -> tuple[list[Any], NDArray[Any]]:
    """The distinct values in order, and the place of each value among them: -1 if it is absent."""
    codes, found = pd.factorize(values)
    order = sorted(range(len(found)), key=lambda i: (isinstance(found[i], str), found[i]))
    return found[order].tolist(), np.append(np.argsort(order), -1)[codes]


def _importances(
    trials: Columns, parameters: dict[str, tuple[list[Any], NDArray[Any]]]
) -> dict[str, dict[str, float]]:
    """Each parameter's importance within each template, and under "" for all of them together."""
    times = trials["time_us"]
    timed = ~np.isnan(times) & trials["config"].astype(bool)
    templates, codes = parameters.get(TEMPLATE, ([], None))
    families = {"": timed} | {str(name): timed & (codes == i) for i, name in enumerate(templates)}
    found: dict[str, dict[str, float]] = {}
    for family, members in families.items():
        if "" in found and np.array_equal(members, timed):
            found[family] = found[""]
        elif members.sum() >= LEAST_TRIALS:
            logs = _centred_logs(times[members])
            taken = ((name, codes[members]) for name, (_, codes) in parameters.items())
            # A parameter that only some templates have would stand in for the template.
            shares = {name: _explained(codes, logs) for name, codes in taken if codes.min() >= 0}
            found[family] = {name: share for name, share in shares.items() if share is not None}
    return found


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """The values as float32, if that changes none of them."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if np.array_equal(narrow, values, equal_nan=True) else values


def search(trials: Columns, most: int) -> dict[str, Any]:
    """One study's document.

    It has columns for the baseline and the `most` fastest trials, in that order. Its records and
    importances are of all trials.
    """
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
        return [
            [name, _narrowed(values[kept].astype(float))]
            for name, values in trials.spread(field).items()
        ]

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
