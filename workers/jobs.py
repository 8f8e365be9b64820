"""The jobs that child processes run for a sweep."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilefarm.codegen import generators
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.expr import INTEGER_DIVISIONS
from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.codegen.native.peaks import Probe
from tilefarm.workers import child
from tilefarm.workers.checking.case import Case, WrongResult
from tilefarm.workers.devices.base import (
    BACKENDS,
    KINDS,
    Device,
    DeviceInfo,
    LaunchRefused,
    Loaded,
    backend_of,
)
from tilefarm.workers.emulator import traffic
from tilefarm.workers.emulator.errors import NotEmulated
from tilefarm.workers.emulator.machine import Fault
from tilefarm.workers.problems import AnyProblem, Problem
from tilefarm.workers.timing import sampling

BASELINE_SLACK = generators.LOOSE_SLACK
MOST_SPILL_BYTES = 256
LOAD_SECONDS = 120
PREPARE_SECONDS = 3600  # for inputs and their reference, which no candidate is to blame for


@dataclass(frozen=True)
class Outcome:
    """What came of checking and timing one kernel. A failure is a `status`, and no exception."""

    status: str
    message: str = ""
    samples_us: Sequence[float] = ()
    stopped_early: bool = False
    device: str = ""
    counters: dict[str, float] = field(default_factory=dict)
    conditions: dict[str, Any] = field(default_factory=dict)  # of the device: see `observed`
    busy_s: float = 0.0


def probe(kinds: Sequence[str] = KINDS) -> tuple[list[DeviceInfo], dict[str, str]]:
    """This machine's devices, and for each backend that has none, the reason."""
    devices, reasons = [], {}
    plugins = [name for name in BACKENDS if name not in KINDS]
    for name in [*kinds, *plugins]:
        try:
            if (backend := BACKENDS[name]).kind in kinds:
                plugin = name if name in plugins else ""
                devices += [replace(info, plugin=plugin) for info in backend.probe()]
        except Exception as error:  # One backend's trouble must not hide the other devices.
            reasons[name] = str(error)
    return devices, reasons


@functools.cache
def connect(info: DeviceInfo) -> Device:
    """The device, which this process opens once and then keeps."""
    return backend_of(info).connect(info)


def _prepared(kernel: Kernel, problem: AnyProblem, seconds: float) -> tuple[list[Case], float]:
    """The cases that the kernel must pass, and by how much it may exceed their tolerance."""
    child.allow(PREPARE_SECONDS)
    found = problem.cases(kernel)
    child.allow(seconds)
    return found, problem.slack(kernel)


def _load(device: Device, kernel: Kernel, case: Case, seconds: float) -> Loaded:
    """Load a kernel. A driver compiles PTX as it does so, which is not on the kernel's clock."""
    child.allow(max(seconds, LOAD_SECONDS))
    loaded = device.load(kernel, case)
    child.allow(seconds)
    return loaded


def _check_special(device: Device, kernel: Kernel, problem: AnyProblem, seconds: float) -> None:
    """Check all cases but the first. Their memory is not held, so it can make way for another's."""
    found, slack = _prepared(kernel, problem, seconds)
    for case in found[1:]:
        case.check(_load(device, kernel, case, seconds).run(), problem.tolerance, slack=slack)


def _checked_timer(
    device: Device, kernel: Kernel, problem: AnyProblem, seconds: float
) -> sampling.Timer:
    """Check a kernel on the ordinary inputs, and return a timer that runs it on those."""
    (case, *_), slack = _prepared(kernel, problem, seconds)
    if problem.oracle and not case.expected:
        case.expect(_load(device, problem.oracle, case, seconds).run())
    loaded = _load(device, kernel, case, seconds)
    case.check(loaded.run(), problem.tolerance, slack=slack)

    def timer(launches: int) -> float:
        child.allow(seconds)
        return loaded.time(launches, problem.cold)

    return timer


def _batch(device: Device, problem: AnyProblem) -> int:
    """The most launches in one sample. That is one if something must be reset between them."""
    return 1 if problem.cold or problem.restores else device.most_launches


def _failed(error: WrongResult | LaunchRefused, info: DeviceInfo) -> Outcome:
    status = "invalid" if isinstance(error, LaunchRefused) else "wrong_result"
    return Outcome(status, str(error), device=info.name)


def measure(
    kernel: Kernel, problem: AnyProblem, best_us: float | None, seconds: float, info: DeviceInfo
) -> Outcome:
    """Check a kernel, then time it. The check, and then each sample, may take `seconds`."""
    child.allow(PREPARE_SECONDS)
    device = connect(info)
    try:
        _check_special(device, kernel, problem, seconds)
        timer = _checked_timer(device, kernel, problem, seconds)
        samples, early = sampling.screen(timer, _batch(device, problem), best_us)
    except (WrongResult, LaunchRefused) as error:
        return _failed(error, info)
    message = "timing stopped early: far slower than the best" if early else ""
    message = "; ".join(filter(None, [problem.remark(kernel) or message, device.caveat]))
    return Outcome("ok", message, samples, early, info.name)


def inspect(kernel: Kernel, problem: Problem) -> Outcome:
    """What can be learnt of a GPU kernel before it takes a device's time. `ok` means: go on."""
    if (spilled := kernel.resources["spill_bytes"]) > MOST_SPILL_BYTES:
        return Outcome("invalid", f"each thread spills {spilled} bytes of registers")
    dividing = (node for node in problem.dispatch.body if node.op in INTEGER_DIVISIONS)
    if any(node.args[1].reads for node in dividing):
        return Outcome("ok")  # The zeros that it would run on are no divisors.
    try:
        return Outcome(
            "ok", counters=traffic.measure(kernel, problem.dispatch, problem.launch).columns()
        )
    except Fault as fault:
        return Outcome("wrong_result", str(fault), device="emulator")


def limits(probes: Sequence[Probe], memory: Dispatch, info: DeviceInfo) -> dict[str, float]:
    """The device's bytes and operations per second: the median run of the best probe for each."""
    device, found = connect(info), dict[str, float]()
    case = Case(memory, Launch(), np.zeros)
    for probe in probes:
        loaded = device.load(probe.kernel, case)
        loaded.warm_up()
        timer = functools.partial(loaded.time, cold=False)
        time_us = statistics.median(sampling.screen(timer, device.most_launches, None)[0])
        found[probe.limit] = max(found.get(probe.limit, 0), 1e6 * probe.amount / time_us)
    return found


def emulate(kernel: Kernel, problem: AnyProblem, seconds: float) -> Outcome:
    """Check a GPU kernel with no GPU. One that passes, or cannot be checked, is `untimed`."""
    if not kernel.llvm or not problem.launchable:
        return Outcome("untimed", "compiled only, and not checked: there is no device")
    _prepared(kernel, problem, seconds)  # The cases are kept, and are not made on its clock.
    try:
        ran, groups, caveat = problem.emulate(kernel)
    except WrongResult as error:
        return Outcome("wrong_result", str(error), device="emulator")
    except (NotEmulated, CompileError) as reason:  # The second: IR that our LLVM cannot read.
        if generators.named(kernel.generator).inspected:
            raise
        return Outcome("untimed", f"compiled only, and not checked: {str(reason)[:200]}")
    return Outcome("untimed", f"emulated {ran} of {groups} workgroups{caveat}", device="emulator")


def measure_interleaved(
    kernels: Sequence[Kernel],
    problem: AnyProblem,
    seconds: float,
    info: DeviceInfo,
    guests: Sequence[sampling.Timer] = (),
) -> list[Outcome]:
    """Check the kernels again, and time those that pass against each other and against `guests`,
    whose outcomes come last."""
    child.allow(PREPARE_SECONDS)
    device, timers, outcomes = connect(info), {}, {}

    @contextlib.contextmanager
    def judged(i: int) -> Iterator[None]:
        try:
            yield
        except (WrongResult, LaunchRefused) as error:
            outcomes[i] = _failed(error, info)

    for i, kernel in enumerate(kernels):
        with judged(i):
            _check_special(device, kernel, problem, seconds)
    for i, kernel in enumerate(kernels):
        if i not in outcomes:
            with judged(i):
                timers[i] = _checked_timer(device, kernel, problem, seconds)
    timers |= enumerate(guests, len(kernels))
    samples = sampling.interleave(list(timers.values()), _batch(device, problem))
    for i, taken in zip(timers, samples, strict=True):
        outcomes[i] = Outcome("ok", device.caveat, taken, device=info.name)
    return [outcomes[i] for i in range(len(outcomes))]


def health_check(info: DeviceInfo) -> None:
    """Raise DeviceError unless the device still works."""
    connect(info).check_health()


def observed(call: Callable[..., Any], info: DeviceInfo) -> Any:
    """Run a job that gives an outcome, or a list of them, and note the clocks just after it."""
    start = time.monotonic()
    result = call(info=info)
    busy_s = time.monotonic() - start
    conditions = backend_of(info).conditions(info)
    if isinstance(result, list):
        return [replace(each, conditions=conditions, busy_s=busy_s) for each in result]
    return replace(result, conditions=conditions, busy_s=busy_s)
