"""Which study gets the next trial when time, and not a number of trials, is what runs out."""

from collections.abc import Sequence

from tilefarm.tuner.stopping import Gains


def worth(
    times_us: Sequence[float | None], running: int, launches: float, floor_us: float
) -> float:
    """`Gains.worth` for a study whose trials, in order, took `times_us`."""
    return Gains(times_us).worth(running, launches, floor_us)
