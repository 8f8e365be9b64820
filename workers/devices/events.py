"""Times launches between two of a GPU's events, without the cost of the host or of the events."""

import ctypes
import itertools
import math
import statistics
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilefarm.workers.devices.base import DeviceError

if TYPE_CHECKING:
    from tilefarm.workers.devices.driver import Driver

WATCHDOG_SECONDS = 2.0  # for which the host may queue work on a held stream
CALIBRATION_SPANS, CALIBRATION_BATCH = 32, 8
SAMPLE_TICKS, MOST_SPANS = 100, 16  # A sample is the mean of the spans that fill so many ticks.


@dataclass(frozen=True)
class Calibration:
    """A span of `n` empty launches reads `fixed_us + n * empty_us`, in steps of `tick_us`."""

    fixed_us: float
    empty_us: float
    tick_us: float  # 0 if equal spans always read the same


def tick_of(groups: Sequence[Sequence[float]]) -> float:
    """The step of a timer, from groups of readings of equal spans.

    A few readings of a coarse timer fall between its steps, so the least gap is not the answer.
    """
    distinct = (sorted({round(reading, 3) for reading in group}) for group in groups)
    pairs = (pair for each in distinct for pair in itertools.combinations(each, 2))
    gaps = sorted({round(b - a, 3) for a, b in pairs})
    readings = [reading for group in groups for reading in group]
    for gap in reversed(gaps):
        on_a_step = [r for r in readings if abs(math.remainder(r, gap)) < min(gap / 10, 0.01)]
        if len(on_a_step) >= 0.8 * len(readings):
            return gap
    return min(gaps, default=0.0)


def _usual(readings: Sequence[float], tick_us: float) -> float:
    """The typical reading.

    A mean, since a median of ticks is a tick. Readings that were disturbed are left out.
    """
    limit = 1.25 * statistics.median(readings) + 1.5 * tick_us
    return statistics.fmean(reading for reading in readings if reading <= limit)


class EventTimer:
    """Times launches on one GPU. It measures its own costs when it is made.

    The stream is held while the host queues a span's work, so that the device never waits.
    """

    def __init__(self, driver: "Driver", empty: Callable[[], None]) -> None:
        """`empty` launches a kernel that does nothing, and that has run before."""
        self._driver, self._empty = driver, empty
        self._start, self._stop = driver.event(), driver.event()
        host, self._gate_address = driver.mapped_word()
        self._gate = ctypes.c_uint32.from_address(host)
        self._gate.value = 0
        self._strikes = 0  # spans in a row that the watchdog had to release
        self.unheld = ""  # why the stream cannot be held, if it cannot
        self.calibration = self._calibrate()

    def _calibrate(self) -> Calibration:
        """Time empty launches, alone and in batches, to find the fixed costs and the tick."""
        self._span(self._empty, 1)  # This finds out whether the stream can be held.
        pairs = [
            [self._span(self._empty, launches) for launches in (1, CALIBRATION_BATCH)]
            for _ in range(CALIBRATION_SPANS)
        ]
        groups = list(zip(*pairs, strict=True))
        tick_us = tick_of(groups)
        one, batch = (_usual(group, tick_us) for group in groups)
        empty_us = min(max((batch - one) / (CALIBRATION_BATCH - 1), 0.0), one)
        return Calibration(one - empty_us, empty_us, tick_us)

    def sample(
        self, launch: Callable[[], None], launches: int, before: Callable[[], None]
    ) -> float:
        """The microseconds that each launch adds to a busy stream. `before` precedes each span."""
        spans, unheld, known = list[float](), self.unheld, self.calibration
        while not spans or (len(spans) < MOST_SPANS and sum(spans) < SAMPLE_TICKS * known.tick_us):
            spans.append(self._span(launch, launches, before))
        if self.unheld != unheld:
            self.calibration = self._calibrate()
            return self.sample(launch, launches, before)
        taken = (_usual(spans, known.tick_us) - known.fixed_us) / launches
        return max(taken, known.empty_us, 0.001)

    def once(self, launch: Callable[[], None]) -> float:
        """As `sample`, from one launch: for a kernel that finds its data as others have left it."""
        known = self.calibration
        return max(self._span(launch, 1) - known.fixed_us, known.empty_us, 0.001)

    def _span(
        self, launch: Callable[[], None], launches: int, before: Callable[[], None] = lambda: None
    ) -> float:
        """The microseconds between two events, with `launches` launches between them."""
        driver, ticket, overdue = self._driver, self._gate.value + 1, threading.Event()

        def release() -> None:
            overdue.set()
            self._gate.value = ticket

        # Under a profiler or a debugger, a launch waits for its kernel, which waits for the gate.
        watchdog = threading.Timer(WATCHDOG_SECONDS, release)
        before()
        held = self._hold(ticket)
        watchdog.start()
        try:
            driver.record(self._start)
            for _ in range(launches):
                launch()
            driver.record(self._stop)
        finally:
            self._gate.value = ticket
            watchdog.cancel()
            watchdog.join()
        driver.synchronize()
        if held and overdue.is_set():
            self._strikes += 1  # Once may be a stall of the host.
            if self._strikes == 2:
                self.unheld = "each launch waits for its kernel"
            return self._span(launch, launches, before)
        self._strikes = 0
        return 1000 * driver.elapsed_ms(self._start, self._stop)

    def _hold(self, ticket: int) -> bool:
        """Make the stream wait until the gate reads `ticket`. False if it cannot be held."""
        if not self.unheld:
            try:
                self._driver.wait_for(self._gate_address, ticket)
            except DeviceError as error:
                self._driver.synchronize()  # This raises if the error is an earlier kernel's.
                self.unheld = str(error)
        return not self.unheld
