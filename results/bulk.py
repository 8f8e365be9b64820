"""Reads very many trials at once.

Fetching a cell from SQLite takes longer than parsing it from JSON. So SQLite joins each column into
one JSON array, apart from floats, which it would round.
"""

import contextlib
import gc
import itertools
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jiter

BATCH = 20_000  # trials, which keeps an array far below SQLite's limit of 1 GB
_ABSENT = {"metrics": {}, "conditions": {}, "busy_s": 0.0}  # from format 1


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector.

    Trials make several dicts each, and no cycles. Looking for any would double the time.
    """
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()
        yield


def field(cells: Sequence[dict[str, Any]], key: str) -> list[Any]:
    """One key's value in each dict, or None where it has none."""
    return list(map(dict.get, cells, itertools.repeat(key)))


def spread(cells: Sequence[dict[str, Any]], always: Iterable[str] = ()) -> dict[str, list[Any]]:
    """A column of dicts, as a column for each of their keys."""
    layouts = dict.fromkeys(map(tuple, cells))  # Far fewer than the cells.
    return {key: field(cells, key) for key in dict.fromkeys(itertools.chain(always, *layouts))}


def trial_columns(
    db: sqlite3.Connection, wanted: Collection[str] | None
) -> dict[str, Sequence[Any]]:
    """See `Store.trial_columns`."""
    arrays, floats = {"samples": "json_group_array(json_array_length(samples_us))"}, []
    for _, name, kind, *_ in db.execute("PRAGMA table_info(trials)"):
        if kind == "REAL":
            floats.append(name)
        elif kind == "JSON_TEXT":
            arrays[name] = f"'[' || coalesce(group_concat({name}), '') || ']'"
        else:
            arrays[name] = f"json_group_array({name})"
    wanted = {*arrays, *floats, *_ABSENT} - {"samples_us"} if wanted is None else {"trial", *wanted}
    joined = {name: f"CAST({each} AS BLOB)" for name, each in arrays.items() if name in wanted}
    columns: dict[str, Any] = {name: [] for name in [*joined, *floats]}
    db.execute("SAVEPOINT columns")  # All of them are read at one moment of a running sweep.
    try:
        (last,) = db.execute("SELECT coalesce(max(trial), 0) FROM trials").fetchone()
        for start in range(0, last, BATCH):
            batch = f"trials WHERE trial BETWEEN {start + 1} AND {start + BATCH}"  # in its order
            texts = db.execute(f"SELECT {', '.join(joined.values())} FROM {batch}").fetchone()
            rows = db.execute(f"SELECT {', '.join(floats)} FROM {batch}")
            rows.row_factory = None
            parts = [*map(jiter.from_json, texts), *zip(*rows.fetchall(), strict=True)]
            for column, part in zip(columns.values(), parts, strict=False):
                column += part
    finally:
        db.execute("RELEASE columns")
    return {name: [usual] * len(columns["trial"]) for name, usual in _ABSENT.items()} | columns
