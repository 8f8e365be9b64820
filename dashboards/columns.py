"""A run's trials, held by field, so that a hundred thousand of them are quick to go through."""

import itertools
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tilefarm.results.store import Store

_NUMBERS: dict[str, type] = {"trial": int, "baseline": bool}
_NUMBERS |= dict.fromkeys(["time_us", "finished", "busy_s"], float)


class Columns:
    """An array for each field of `Trial`. A time that is absent is NaN."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._arrays = arrays

    @classmethod
    def read(cls, store: Store) -> Self:
        """Those of the sweep as it last ran."""
        found = store.trial_columns()
        arrays = {
            name: np.array(cells, _NUMBERS.get(name, object)) for name, cells in found.items()
        }
        return cls(arrays).where(among(arrays["study"], (study.key for study in store.studies())))

    def __len__(self) -> int:
        return len(self["trial"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def where(self, chosen: NDArray[Any]) -> Self:
        """By a mask, or by positions."""
        return type(self)({name: array[chosen] for name, array in self._arrays.items()})

    @property
    def failed(self) -> NDArray[np.bool_]:
        return ~among(self["status"], ["ok", "untimed"])

    @cached_property
    def _studies(self) -> dict[Any, NDArray[Any]]:
        return positions(self["study"])

    def of(self, study: str) -> Self:
        return self.where(self._studies.get(study, np.array([], int)))

    def spread(self, name: str) -> dict[str, NDArray[Any]]:
        """A field that holds dicts, as an array for each of their keys."""
        cells = self[name].tolist()
        keys = dict.fromkeys(itertools.chain.from_iterable(cells))
        return {key: np.fromiter([cell.get(key) for cell in cells], object) for key in keys}


def among(values: NDArray[Any], wanted: Iterable[str]) -> NDArray[np.bool_]:
    return pd.Index(values, dtype=object).isin(list(wanted))


def positions(values: NDArray[Any]) -> dict[Any, NDArray[Any]]:
    """Where each value stands."""
    codes, levels = pd.factorize(values)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(levels, groups, strict=False))
