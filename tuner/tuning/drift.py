"""Equal cards differ a little, and cards drift. So one baseline is timed again and again on each.

A device's drift is that baseline's time there now, over the time in the baseline's row.
"""

import bisect
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilefarm.results.rows import Event, Trial
from tilefarm.tuner.farm.tasks import Future, Task
from tilefarm.tuner.plan.study import Study
from tilefarm.tuner.tuning.trial_runner import TrialRunner
from tilefarm.workers.jobs import Outcome

EVERY = 16  # trials on a device, at the least
SHARE = 0.05  # of the device's time, at the most
NEGLIGIBLE = 0.02  # Less drift than this is taken for noise.
WORTH_SAYING = 0.05
SHORTEST_US = 20  # A shorter kernel shows the timer more than the device.


def _significant(drift: float) -> float:
    """The drift, or 1 if it is small enough to be noise."""
    return drift if abs(drift - 1) > NEGLIGIBLE else 1.0


@dataclass
class _Device:
    """One device's last drift, and what decides when it is timed again."""

    drift: float = 1.0
    trials: int = EVERY  # since its drift was timed
    credit_s: float = 0.0
    timing: Future[None] | None = None
    told: bool = False


class Drift:
    """Follows how each of one card's devices speeds up or slows down during a sweep."""

    def __init__(
        self,
        trying: TrialRunner,
        baselines: Sequence[tuple[Study, Trial]],
        since: float,
        note: Callable[[str], None],
    ) -> None:
        """A baseline that finished after the Unix time `since` is fresh."""
        self._trying, self._note = trying, note
        ordered = sorted(baselines, key=lambda pair: pair[1].time_us or 0)
        long_enough = (pair for pair in ordered if (pair[1].time_us or 0) >= SHORTEST_US)
        self._study, self._first = next(long_enough, ordered[-1])
        self._devices: dict[str, _Device] = defaultdict(_Device)
        if self._first.finished > since:
            self._devices[self._first.device].trials = 0

    def after(self, outcome: Outcome) -> Task[float]:
        """The drift to hold against a time that was just measured."""
        device = self._devices[outcome.device]
        while device.timing:
            yield from device.timing.wait()
        if device.trials >= EVERY and device.credit_s >= 0:
            yield from self._time(outcome.device)
        device.trials += 1
        device.credit_s += SHARE * outcome.busy_s
        return _significant(device.drift)

    def closing(self) -> list[Task[None]]:
        """A last timing on each device, for the trials since the one before."""
        return [self._time(name) for name, device in self._devices.items() if device.trials]

    def _time(self, name: str) -> Task[None]:
        """Time the baseline on one device, and store its drift. Other trials there wait for it."""
        device, found = self._devices[name], list[float]()
        promise = device.timing = Future()
        device.trials, device.credit_s = 0, 0.0
        try:
            # A change must show twice, or it was an outlier.
            while len(found) < 2 and all(_significant(x / device.drift) != 1 for x in found):
                kernel = self._trying.baseline(self._study)
                outcome = yield from self._trying.check(self._study, kernel, device=name)
                if outcome.device != name or not outcome.samples_us or not self._first.time_us:
                    return
                device.credit_s -= outcome.busy_s
                found.append(statistics.median(outcome.samples_us) / self._first.time_us)
            device.drift = min(found, key=lambda drift: abs(drift - device.drift))
            with self._trying.store.transaction():
                self._trying.store.put(Event(time.time(), name, "drift", value=device.drift))
            if abs(device.drift - 1) > WORTH_SAYING and not device.told:
                device.told = True
                self._note(f"{name} drifts: a baseline now takes {device.drift - 1:+.0%} there")
        finally:
            device.timing = None
            promise.keep(None)


def timed_next(events: Sequence[Event]) -> Callable[[Trial], float]:
    """Gives the first drift that was timed on a trial's device after the trial."""
    by_device = defaultdict(list)
    for event in events:
        if event.kind == "drift":
            by_device[event.device].append((event.time, _significant(event.value or 1)))

    def drift(trial: Trial) -> float:
        known = by_device[trial.device]
        position = bisect.bisect(known, (trial.finished,))
        return float(
            known[position][1] if position < len(known) else trial.conditions.get("drift", 1)
        )

    return drift
