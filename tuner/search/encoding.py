"""Turns configs into rows of numbers, from about 0 to 1, for the search's model."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilefarm.codegen.domain import Config, Setting
from tilefarm.tuner.search.gp import SCALE, SWITCH, Array

# A config's values in the order of a space's parameters, with None where one does not apply.
Key = tuple[Setting | None, ...]
ROUND_SIZES = 3


class _Parameter:
    """A flag for each word, and a scale for the numbers.

    Sizes, which are whole numbers from 0 up, go by their logarithm, and have a flag for powers of
    two, which hardware tends to favour. Other numbers go by their place in the list.
    """

    def __init__(self, values: Sequence[Setting]) -> None:
        self.words = [value for value in values if isinstance(value, str) and len(values) > 1]
        self.numbers = sorted(value for value in values if not isinstance(value, str))
        self.sizes = all(isinstance(n, int) and n >= 0 for n in self.numbers)
        self.scaled = len(self.numbers) > 1
        self.flagged = (
            self.sizes and len(self.numbers) > 2 and len({*map(_round, self.numbers)}) > 1
        )
        self.kinds = [SWITCH] * len(self.words)
        if self.scaled:
            self.kinds.append(SCALE if len(self.numbers) > 2 else SWITCH)
        if self.flagged:
            self.kinds.append(SCALE)
        self.width = len(self.kinds)

    def row(self, value: Setting | None) -> list[float]:
        """A value's columns. Where it is no number, the columns for numbers get 0.5."""
        row: list[float] = [value == word for word in self.words]
        if value is None or isinstance(value, str):
            return row + [0.5] * (self.width - len(row))
        if self.scaled and self.sizes:
            ends = (self.numbers[0], self.numbers[-1], max(value, 0))
            shift = 1 if self.numbers[0] == 0 else 0  # Zero has no logarithm.
            low, high, here = (math.log2(n + shift or 0.5) for n in ends)
            row.append((here - low) / (high - low))
        elif self.scaled:
            row.append(np.interp(value, self.numbers, np.linspace(0, 1, len(self.numbers))))
        return [*row, _round(value)] if self.flagged else row


def _round(number: float) -> bool:
    """Whether a number is a power of two, or zero."""
    return isinstance(number, int) and number & (number - 1) == 0


class Encoding:
    """Turns a space's configs into rows of numbers, with a few columns for each parameter."""

    def __init__(self, values: Mapping[str, Sequence[Setting]]) -> None:
        self.names = list(values)
        self._parameters = [_Parameter(options) for options in values.values()]
        self._rows: list[dict[Setting | None, list[float]]] = [{} for _ in values]
        self.kinds = [kind for parameter in self._parameters for kind in parameter.kinds]
        self.width = len(self.kinds)
        ends = np.cumsum([parameter.width for parameter in self._parameters], dtype=int)
        self._flags = ends[[parameter.flagged for parameter in self._parameters]] - 1

    def roundness(self, x: Array) -> Array:
        """Each row's powers of two. Among many sizes, few will mind, so each counts for less."""
        return x[:, self._flags].sum(1) * (ROUND_SIZES / max(ROUND_SIZES, len(self._flags)))

    def key(self, config: Config) -> Key:
        """A config in a form that can be hashed."""
        return tuple(map(config.get, self.names))

    def matrix(self, keys: Sequence[Key]) -> Array:
        """A row for each config."""
        blocks = [np.zeros((len(keys), 0))]
        columns = zip(*keys, strict=True) if keys else [()] * len(self.names)
        for parameter, rows, column in zip(self._parameters, self._rows, columns, strict=True):
            places = {value: place for place, value in enumerate(set(column))}
            rows.update({value: parameter.row(value) for value in places.keys() - rows.keys()})
            table = np.array([rows[value] for value in places], float)
            table = table.reshape(len(places), parameter.width)
            blocks.append(table[list(map(places.__getitem__, column))])
        return np.hstack(blocks)


class Scales:
    """Scales a generator's features by their range in a sample: by logarithm, where it is wide."""

    def __init__(self, sample: Sequence[Mapping[str, float]]) -> None:
        self._names = list({name: None for features in sample for name in features})
        raw = self._raw(sample)
        low, high = np.fmin.reduce(raw, initial=math.inf), np.fmax.reduce(raw, initial=-math.inf)
        self._names = [name for name, varies in zip(self._names, low < high, strict=True) if varies]
        self._low, self._high = low[low < high], high[low < high]
        self._logarithmic = (self._low > 0) & (self._high > 4 * self._low)
        self.width = len(self._names)

    def _raw(self, features: Sequence[Mapping[str, float]]) -> Array:
        raw = np.array([[each.get(name, math.nan) for name in self._names] for each in features])
        return np.where(np.isfinite(raw), raw, math.nan).reshape(len(features), len(self._names))

    def matrix(self, features: Sequence[Mapping[str, float]]) -> Array:
        low, high, here = (
            np.where(self._logarithmic, np.log(np.maximum(raw, 1e-300)), raw)
            for raw in (self._low, self._high, self._raw(features))
        )
        return np.nan_to_num((here - low) / (high - low), nan=0.5).clip(-0.5, 1.5)
