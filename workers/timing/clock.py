"""Times work on this thread, without the time for which other programs took its core."""

import resource
import time
from collections.abc import Callable


def elapsed_us(work: Callable[[], object]) -> float:
    """The microseconds that `work` takes.

    By the wall clock, unless the thread was put off its core and never waited of its own accord.

    Then its CPU time is the time that it would have taken with the core to itself.
    """
    before, cpu = resource.getrusage(resource.RUSAGE_THREAD), time.thread_time_ns()
    start = time.perf_counter_ns()
    work()
    wall = time.perf_counter_ns() - start
    cpu, after = time.thread_time_ns() - cpu, resource.getrusage(resource.RUSAGE_THREAD)
    preempted = after.ru_nivcsw > before.ru_nivcsw and after.ru_nvcsw == before.ru_nvcsw
    return (min(wall, cpu) if preempted and cpu else wall) / 1000


def wall_us(work: Callable[[], object], calls: int) -> float:
    """Microseconds per call by the wall clock, for work that other threads or a GPU may do."""
    start = time.perf_counter_ns()
    for _ in range(calls):
        work()
    return (time.perf_counter_ns() - start) / 1000 / calls
