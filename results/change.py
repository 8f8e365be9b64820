"""How much a kernel's time changed between two runs, on a machine whose own speed changes too.

Dividing by a reference's time would not do: a busy neighbour doubles one kernel's time and leaves
another's alone. So the reference only says which moments were alike, and like is held against like.
"""

import math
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
# what causes that scatter can also last for a whole run. These were fitted to cover 95% of pairs.
ERRORS, SCATTER = 1.5, 0.65


@dataclass(frozen=True)
class Change:
    """The time after over the time before, with its interval."""

    ratio: float
    low: float
    high: float
    unmatched: float = 1.0  # the machine's pace after over before, at the moments most alike

    def verdict(self, threshold: float) -> str:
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
    rng = np.random.default_rng(0)
    (old, old_counts), (new, new_counts) = _moments(before, rng), _moments(after, rng)
    ratios, gaps = np.moveaxis(new[None] - old[:, None], -1, 0)
    likeness = 1 / (1 + (gaps / ALIKE) ** 4)
    i, j = np.nonzero(likeness > likeness.max() * 1e-3)
    weights = old_counts[:, i] * new_counts[:, j] * likeness[i, j]
    medians = _medians(ratios[i, j], weights[weights.any(axis=1)])
    gap = _medians(gaps[i, j], weights[:1])[0]
    scatter = _medians(abs(ratios[i, j] - medians[0]), weights[:1])[0]
    spread = math.hypot(ERRORS * medians.std(), SCATTER * scatter)
    # What is left of the gap has moved the ratio by an amount that only the kernel knows.
    low, high = sorted([medians[0], medians[0] - MOST_SENSITIVE * gap])
    return Change(*map(math.exp, (medians[0] - gap, low - spread, high + spread, gap)))


def _moments(blocks: Sequence[Block], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms of each moment's time and pace, and how often it counts in each resample."""
    parts = [
        (number, np.median(part, axis=1))
        for number, block in enumerate(blocks)
        for part in np.array_split(np.log(np.maximum(block, 1e-6)), min(PARTS, len(block[0])), 1)
    ]
    numbers, moments = zip(*parts, strict=True)
    return np.array(moments), _resampled(len(blocks), rng)[:, numbers]


def _resampled(blocks: int, rng: np.random.Generator) -> np.ndarray:
    """How often each block counts in each resample. The first has every block once."""
    stretches = max(blocks // STRETCH, min(blocks, 4))
    counts = rng.multinomial(stretches, [1 / stretches] * stretches, RESAMPLES)
    counts[0] = 1
    return counts[:, np.arange(blocks) * stretches // blocks]


def _medians(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(values)
    totals = weights[:, order].cumsum(axis=1)
    return values[order][(totals < totals[:, -1:] / 2).sum(axis=1)]
