"""One block of a benchmark: a kernel is loaded anew, checked and timed, with the device's pace."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from tilefarm.codegen.llvm import backend
from tilefarm.workers import child, jobs
from tilefarm.workers.devices.base import DeviceInfo
from tilefarm.workers.jobs import Outcome
from tilefarm.workers.timing import sampling

# About 10 us of loads, additions and stores within 4 KiB. It slows with the clock, and when the
# core's other thread is busy. Stored paces are compared with new ones, so it must not change.
_PACE = """
@words = internal global [128 x <8 x i32>] zeroinitializer, align 4096

define void @pace() {
entry:
  br label %loop
loop:
  %step = phi i64 [0, %entry], [%next, %loop]
  %first = and i64 %step, 60
  %base = getelementptr <8 x i32>, ptr @words, i64 %first
ADDITIONS
  %next = add i64 %step, 4
  %more = icmp ult i64 %next, 9600
  br i1 %more, label %loop, label %end
end:
  ret void
}
"""
_ADDITION = """
  %to.N = getelementptr <8 x i32>, ptr %base, i64 N
  %from.N = getelementptr <8 x i32>, ptr %to.N, i64 64
  %a.N = load volatile <8 x i32>, ptr %from.N
  %b.N = load volatile <8 x i32>, ptr %to.N
  %sum.N = add <8 x i32> %a.N, %b.N
  store volatile <8 x i32> %sum.N, ptr %to.N
"""


@functools.cache
def _reference() -> tuple[object, Callable[[], None]]:
    additions = "".join(_ADDITION.replace("N", str(n)) for n in range(4))
    return backend.procedure(_PACE.replace("ADDITIONS", additions), "pace")


def _pace_us() -> float:
    """How long this core takes over a fixed piece of work just now."""
    reference, taken = _reference()[1], []
    for _ in range(3):
        start = time.perf_counter_ns()
        reference()
        taken.append(time.perf_counter_ns() - start)
    return statistics.median(taken) / 1000


def block(
    measure: Callable[..., Outcome], wait: float, seconds: float, info: DeviceInfo
) -> Outcome:
    """Run `measure` as one block of a benchmark.

    `wait` seconds pass first.

    On a CPU, the conditions have `paces_us`: for each sample, from just before and after.
    """
    child.allow(wait + seconds)
    if info.target.is_gpu:  # An idle card lowers its clocks, so it is kept at work.
        until = time.monotonic() + wait
        while time.monotonic() < until and measure(info=info).status == "ok":
            pass
        return jobs.observed(measure, info)
    time.sleep(wait)
    # Which cache sets a buffer falls in is luck, so each block draws new pages.
    jobs.connect.cache_clear()
    _reference()
    paces: list[float] = []
    with sampling.screening_followed_by(lambda: paces.append(_pace_us())):
        outcome: Outcome = jobs.observed(measure, info)
    if not outcome.samples_us:
        return outcome
    around = [round(math.sqrt(a * b), 3) for a, b in itertools.pairwise([paces[0], *paces])]
    paced = {"paces_us": around[-len(outcome.samples_us) :]}
    return replace(outcome, conditions=outcome.conditions | paced)


def start_afresh(info: DeviceInfo) -> None:
    """The device's next job gets a new process."""
    child.retire()
