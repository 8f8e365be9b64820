"""Shares numpy's work among the host's cores. A device waits while its results are checked."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 16  # More would only wait for the interpreter's lock and for memory.


def each(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` on several threads.

    The results in order. No thread outlives the call, so none can disturb a timing.
    """
    count = min(len(items), len(os.sched_getaffinity(0)), MOST_THREADS)
    if count < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, items))
