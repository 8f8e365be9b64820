"""What earlier releases offered, and nothing here calls any more. `_moved.py` leads to it."""

import pickle
from collections.abc import Sequence
from functools import partial

import pandas as pd

from tilefarm.codegen import source
from tilefarm.results import writers
from tilefarm.tuner.tuning.stopping import EarlyStopping
from tilefarm.workers import jobs

PREPROCESSED = tuple(name for name, each in source.LANGUAGES.builtin.items() if each.preprocessed)
EMULATED = tuple(name for name, each in source.LANGUAGES.builtin.items() if each.emulated)


def data(table: pd.DataFrame, form: str) -> None:
    print(writers.encode(table, form).decode(), end="")


def probe_job(kinds: Sequence[str]) -> bytes:
    """What a `Worker` runs to find its machine's devices."""
    return pickle.dumps(partial(jobs.probe, kinds))


def worth(
    times_us: Sequence[float | None], running: int, launches: float, floor_us: float
) -> float:
    """`EarlyStopping.worth` for a study whose trials, in order, took `times_us`."""
    return EarlyStopping(times_us).worth(running, launches, floor_us)
