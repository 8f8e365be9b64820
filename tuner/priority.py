"""Which study gets the next trial when time, and not a number of trials, is what runs out."""

from collections.abc import Sequence

GAIN = 0.98  # A time counts as progress if it is below this share of the best before it.
PATIENCE = 8  # trials without progress, after which a study is worth a quarter as much
LEAST_HEADROOM = 0.05  # The roofline is an estimate, so no study is ever quite finished.


def worth(
    times_us: Sequence[float | None], running: int, launches: float, floor_us: float
) -> float:
    """The time that the program may still gain here, discounted as the search stalls.

    `times_us` are the study's trials in order, `launches` is how often the dispatch runs, with the
    sizes' weights, and `floor_us` is the least time that the card's roofline allows.
    """
    best, stalled = None, running
    for time_us in times_us:
        if time_us is not None and (best is None or time_us < best * GAIN):
            stalled = running
        else:
            stalled += 1
        best = min((t for t in (best, time_us) if t is not None), default=None)
    if best is None:
        return 0.0
    return launches * max(best - floor_us, best * LEAST_HEADROOM) / (1 + stalled / PATIENCE) ** 2
