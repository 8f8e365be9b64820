"""Times work on this thread, without the time for which other programs took its core."""

import contextlib
import resource
import time
from collections.abc import Callable, Iterator

_followers: list[Callable[[], None]] = []


def elapsed_us(work: Callable[[], object]) -> float:
    """By the wall clock, unless the thread was put off its core and never waited of its own accord.

    Then its CPU time is the time that it would have taken with the core to itself.
    """
    before, cpu = resource.getrusage(resource.RUSAGE_THREAD), time.thread_time_ns()
    start = time.perf_counter_ns()
    work()
    wall = time.perf_counter_ns() - start
    cpu, after = time.thread_time_ns() - cpu, resource.getrusage(resource.RUSAGE_THREAD)
    for follow in _followers:
        follow()
    preempted = after.ru_nivcsw > before.ru_nivcsw and after.ru_nvcsw == before.ru_nvcsw
    return (min(wall, cpu) if preempted and cpu else wall) / 1000


@contextlib.contextmanager
def followed_by(call: Callable[[], None]) -> Iterator[None]:
    """Within this, `call` runs just after everything that is timed."""
    _followers.append(call)
    try:
        yield
    finally:
        _followers.remove(call)
