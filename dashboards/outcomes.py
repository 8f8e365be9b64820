"""What came of each study, and of the whole program, as plain rows."""

import math
from typing import Any

import pandas as pd

from tilefarm.results import tables
from tilefarm.results.store import Store

_FROM_STUDY = ["key", "sizes", "weight", "launches", "bytes", "flops", "unit"]


def finite(value: Any) -> Any:
    """None in place of what JSON cannot hold."""
    return None if pd.isna(value) or value in (math.inf, -math.inf) else value


def rows(store: Store) -> list[dict[str, Any]]:
    """`tables.best`, with a `state` that tells apart the reasons for a study to have no finals.

    `before_us` and `after_us` are the finals' times or, failing those, the search's.
    """
    found = []
    for study, best in zip(store.studies(), tables.best(store).to_dict("records"), strict=False):
        row = {str(name): finite(value) for name, value in best.items()}
        row |= {name: getattr(study, name) for name in _FROM_STUDY}
        state, shown = row["verdict"], row["trial"]
        before, after = row["baseline_us"], row["time_us"]
        if after is None:
            baseline = store.baseline(study.key)
            before, after, shown = baseline and baseline.time_us, row["leader_us"], row["leader"]
            if after is not None:
                state = "unconfirmed"
            elif not row["trials"]:
                state = "not started"
            elif not baseline or baseline.status != "untimed":
                state = "failed"
        config = None if shown is None else store.trial(shown).config
        row |= {"state": state, "before_us": before, "after_us": after}
        found.append(row | {"best": shown, "config": config})
    return found


def whole(store: Store) -> list[dict[str, Any]]:
    return [{name: finite(value) for name, value in row.items()} for row in store.fact("whole", [])]
