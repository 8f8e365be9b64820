"""Runs builds of one program beside each other, to compare their outputs and their times."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilefarm.errors import TilefarmError
from tilefarm.workers.checking.rounding import disagreement
from tilefarm.workers.devices.base import DeviceInfo
from tilefarm.workers.iree.runtime import Invocation, Module, uris
from tilefarm.workers.timing import sampling


@dataclass(frozen=True)
class BuildComparison:
    """A whole program's times under one of IREE's drivers, untuned and tuned."""

    driver: str
    untuned_us: float
    tuned_us: float
    speedup: sampling.Ratio


def difference(want: np.ndarray, got: np.ndarray, narrowest: str) -> str | None:
    """How the tuned output differs from the untuned one, if by more than rounding explains."""
    if want.dtype.kind in "biu" and not narrowest:
        wrong = want != got
    else:
        want, got = want.astype(float), got.astype(float)
        wrong = ~np.isclose(got, want, 0, disagreement(want, narrowest), equal_nan=True)
    if not wrong.any():
        return None
    first = int(np.argmax(wrong))
    example = f"element {first} is {got.flat[first]:.6g}, not {want.flat[first]:.6g}"
    return f"{int(wrong.sum())} of {wrong.size} elements differ: {example}"


def _loaded(builds: Sequence[bytes], call: Invocation, uri: str) -> list[Module]:
    modules = [Module(vmfb, call, uri) for vmfb in builds]
    for module in modules:
        module.warm_up()
    return modules


def race(builds: Sequence[bytes], call: Invocation, info: DeviceInfo) -> list[float]:
    """Time the builds in turns, and return each one's median microseconds.

    A CPU uses one thread.
    """
    timers = [module.time for module in _loaded(builds, call, uris(info)[0])]
    return [float(np.median(samples)) for samples in sampling.interleave(timers, 100, 1e6)]


def compare(
    untuned: bytes, tuned: bytes, narrowest: str, call: Invocation, info: DeviceInfo
) -> list[BuildComparison]:
    """Run two builds under each of the device's drivers, and time them in turns.

    Raise TilefarmError unless the outputs agree. `narrowest` is a float type, or empty.
    """
    comparisons = []
    for uri in uris(info):
        modules = _loaded([untuned, tuned], call, uri)
        for i, pair in enumerate(zip(*(module.outputs() for module in modules), strict=True)):
            if problem := difference(pair[0], pair[1], narrowest):
                raise TilefarmError(
                    f"under {uri}, output {i} of the tuned program is wrong: {problem}"
                )
        before, after = sampling.interleave([module.time for module in modules], 100, 1e6)
        medians = (float(np.median(before)), float(np.median(after)))
        comparisons.append(
            BuildComparison(uri.partition(":")[0], *medians, sampling.speedup(before, after))
        )
    return comparisons
