"""How much a kernel's time changed between two runs, on a machine whose own speed changes too.

Dividing by a reference's time would not do: a busy neighbour doubles one kernel's time and leaves
another's alone. So the reference only says which moments were alike, and like is held against like.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

THRESHOLD = 0.07  # Halfway, as a ratio, to a slowdown of 15%.
ALIKE = 0.03  # Two moments whose paces differ by this much count half.
# A kernel's time varies as a power of the pace. This is the most that was seen; the least is 0.
MOST_SENSITIVE = 1.75
STRETCH = 6  # Neighbouring blocks share their luck, so they are resampled this many at a time.
PARTS = 4  # of a block, each a moment: the machine changes within milliseconds
RESAMPLES = 200
# The interval allows for the standard error, and for a share of the scatter between like moments:
# what causes that scatter can also last for a whole run. Both were fitted to measurements.
ERRORS, SCATTER = 1.5, 0.65


@dataclass(frozen=True)
class Change:
    """The time after over the time before, with its interval."""

    ratio: float
    low: float
    high: float
    unmatched: float = 1.0  # the machine's pace after over before, at the moments most alike

    def verdict(self, threshold: float) -> str:
        """`slower` or `faster` for a sure change beyond `threshold`; else `same` or `undecided`."""
        limit = 1 + threshold
        if self.ratio > limit and self.low > 1:
            return "slower"
        if self.ratio < 1 / limit and self.high < 1:
            return "faster"
        within = 1 / limit <= self.ratio <= limit and limit**-2 <= self.low <= self.high <= limit**2
        return "same" if within else "undecided"


# Samples in a row: their times, and with each how long the machine then took over fixed work.
Block = tuple[Sequence[float], Sequence[float]]


def between(before: Sequence[Block], after: Sequence[Block]) -> Change:
    """The median ratio over all pairs of moments, weighted by how alike their paces are.

    Each side needs several blocks, in the order in which they were taken.
    """
    (old, old_stretch), (new, new_stretch) = _moments(before), _moments(after)
    ratios, gaps = np.moveaxis(new[None] - old[:, None], -1, 0)
    likeness = 1 / (1 + np.square(np.square(gaps / ALIKE)))
    i, j = np.nonzero(likeness > likeness.max() * 1e-3)
    ratios, gaps, weights = ratios[i, j], gaps[i, j], likeness[i, j]
    middle, gap = _median(ratios, weights), _median(gaps, weights)
    error = _standard_error(ratios, weights, old_stretch[i], new_stretch[j])
    spread = math.hypot(ERRORS * error, SCATTER * _median(abs(ratios - middle), weights))
    # What is left of the gap has moved the ratio by an amount that only the kernel knows.
    low, high = sorted([middle, middle - MOST_SENSITIVE * gap])
    return Change(*map(math.exp, (middle - gap, low - spread, high + spread, gap)))


def _moments(blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms of each moment's time and pace, and the number of its stretch."""
    moments, numbers = [], []
    for number, block in enumerate(blocks):
        times, paces = np.log(np.maximum(block, 1e-6)).tolist()
        parts = min(PARTS, len(times))
        for start, end in itertools.pairwise(len(times) * n // parts for n in range(parts + 1)):
            moments.append([statistics.median(each[start:end]) for each in (times, paces)])
            numbers.append(number)
    stretches = max(len(blocks) // STRETCH, min(len(blocks), 4))
    return np.array(moments), np.array(numbers) * stretches // len(blocks)


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _standard_error(
    ratios: np.ndarray, weights: np.ndarray, old: np.ndarray, new: np.ndarray
) -> float:
    """The median's standard error, by a bootstrap over each run's stretches.

    The ratios are binned, for speed.
    """
    levels, bins = np.unique(np.round(ratios, 3), return_inverse=True)
    totals = np.zeros((old.max() + 1, new.max() + 1, len(levels)))
    np.add.at(totals, (old, new, bins), weights)
    rng = np.random.default_rng(0)
    drawn = (rng.multinomial(n, [1 / n] * n, RESAMPLES) for n in totals.shape[:2])
    below = np.tensordot(np.einsum("ri,rj->rij", *drawn), totals.cumsum(axis=2))
    below = below[below[:, -1] > 0]
    return float(levels[(below < below[:, -1:] / 2).sum(axis=1)].std())
