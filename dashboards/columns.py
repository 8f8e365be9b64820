"""A run's trials, held by field, so that a hundred thousand of them are quick to go through."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tilefarm.results import bulk
from tilefarm.results.rows import PASSED
from tilefarm.results.store import Store

_NUMBERS: dict[str, type] = {"trial": int, "baseline": bool}
_NUMBERS |= dict.fromkeys(["time_us", "finished", "busy_s"], float)
_OBJECTS = ["study", "status", "device", "message", "config", "resources", "metrics", "conditions"]


class Columns:
    """An array for each field of `Trial` that the page shows. A time that is absent is NaN."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], rows: NDArray[Any]) -> None:
        self._arrays, self._rows = arrays, rows

    @classmethod
    def read(cls, store: Store) -> Self:
        """The trials of the sweep as it last ran."""
        found = store.trial_columns([*_OBJECTS, *_NUMBERS])
        arrays = {name: np.fromiter(found[name], object) for name in _OBJECTS}
        arrays |= {name: np.array(found[name], kind) for name, kind in _NUMBERS.items()}
        arrays["failed"] = ~among(arrays["status"], PASSED)
        current = among(arrays["study"], (study.key for study in store.studies()))
        return cls(arrays, np.flatnonzero(current))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name][self._rows]

    def where(self, chosen: NDArray[Any]) -> Self:
        """Some of the trials, chosen by a mask or by their positions. No array is copied."""
        return type(self)(self._arrays, self._rows[chosen])

    @property
    def failed(self) -> NDArray[np.bool_]:
        return self["failed"]

    @cached_property
    def _studies(self) -> dict[Any, NDArray[Any]]:
        return positions(self["study"])

    def of(self, study: str) -> Self:
        """The trials of the study with this key."""
        return self.where(self._studies.get(study, np.array([], int)))

    def spread(self, name: str) -> dict[str, NDArray[Any]]:
        """A field that holds dicts, as an array for each of their keys."""
        columns = bulk.spread(self[name].tolist())
        return {key: np.fromiter(cells, object, len(cells)) for key, cells in columns.items()}


def among(values: NDArray[Any], wanted: Iterable[str]) -> NDArray[np.bool_]:
    """A mask of the values that are `wanted`."""
    return pd.Index(values, dtype=object).isin(list(wanted))


def positions(values: NDArray[Any]) -> dict[Any, NDArray[Any]]:
    """Where each value stands."""
    codes, levels = pd.factorize(values)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(levels, groups, strict=False))
