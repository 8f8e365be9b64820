"""Failed trials, grouped by cause."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefarm.dashboards.columns import Columns, positions
from tilefarm.results.rows import Study

MOST_GROUPS = 200
MOST_CHARACTERS = 2000
LEAST_ALIKE = 3  # Fewer failures share a setting by chance.
_ERROR_LINE = re.compile(r"(?im)^.*\berror\b.*$")
_PARTICULARS = re.compile(r"(?<![\w])/[^\s:'\"]+|0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


def cause(message: str) -> str:
    """A message's first error, or else its first line, without its paths and numbers."""
    text = message[:MOST_CHARACTERS].strip()
    error = _ERROR_LINE.search(text)
    return _PARTICULARS.sub("#", error[0] if error else text.partition("\n")[0])


def grouped(trials: Columns, studies: Mapping[str, Study]) -> dict[str, Any]:
    """The largest groups, and how many there are. `studies` are by key."""
    failed = trials.where(trials.failed)
    cause_of = functools.cache(cause)
    pairs = zip(failed["status"], failed["message"], strict=True)
    causes = np.array([f"{status} {cause_of(message)}" for status, message in pairs], object)
    groups = sorted(positions(causes).values(), key=len, reverse=True)
    rows = [_described(failed.where(group), studies) for group in groups[:MOST_GROUPS]]
    return {"causes": len(groups), "groups": rows}


def _described(group: Columns, studies: Mapping[str, Study]) -> dict[str, Any]:
    """One group of failures: its first example, and the settings that all of them share."""
    choices = studies[group["study"][0]].choices
    first = group["config"][0] if len(group) >= LEAST_ALIKE else {}
    shared = [(name, value) for name, value in first.items() if choices.get(name) != [value]]
    for config in group["config"]:
        if not (shared := [(name, value) for name, value in shared if config.get(name) == value]):
            break
    return {
        "status": group["status"][0],
        "count": len(group),
        "message": group["message"][0][:MOST_CHARACTERS],
        "trial": int(group["trial"][0]),
        "study": group["study"][0],
        "dispatches": list(dict.fromkeys(studies[key].dispatch for key in group["study"])),
        "shared": dict(shared),
        "baselines": int(group["baseline"].sum()),
    }
