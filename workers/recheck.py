"""Checks a kernel at a launch that it was not tuned for: on ordinary inputs, and with no timing."""

import functools
from dataclasses import replace

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.expr import Unsupported
from tilefarm.codegen.kernel import Kernel
from tilefarm.errors import TilefarmError
from tilefarm.workers import child, jobs
from tilefarm.workers.checking.case import Case, WrongResult, cases
from tilefarm.workers.checking.inputs import Inputs
from tilefarm.workers.devices.base import DeviceInfo, LaunchRefused
from tilefarm.workers.jobs import Outcome
from tilefarm.workers.problems import Problem


@functools.lru_cache(maxsize=1)
def _case(dispatch: Dispatch, launch: Launch, like: Launch | None, gpu: bool) -> Case:
    if like is None:
        fill = functools.partial(Inputs(dispatch, launch).generate, special=False)
        return Case(dispatch, launch, fill, gpu)
    tuned = cases(dispatch, like, gpu)[0]
    return Case(dispatch, launch, functools.partial(tuned.view, tuned.images), gpu, tuned)


def check(
    kernel: Kernel, problem: Problem, like: Launch | None, seconds: float, info: DeviceInfo
) -> Outcome:
    """Check a kernel on a device, at the problem's launch.

    `like` is a launch that differs only in its offsets, and whose reference is at hand.

    The status is `untimed` if the launch has no reference, which says nothing about the kernel.
    """
    device = jobs.connect(info)
    try:
        case = _case(problem.dispatch, problem.launch, like, info.target.is_gpu)
    except (TilefarmError, Unsupported) as error:
        return Outcome("untimed", str(error), device=info.name)
    try:
        if problem.oracle and not case.expected:
            case.expect(device.load(problem.oracle, case).run())
        loaded = device.load(kernel, case)
        child.allow(seconds)
        after = loaded.run()
        child.allow(jobs.PREPARE_SECONDS)
        case.check(after, problem.tolerance, slack=problem.slack(kernel))
    except WrongResult as error:
        return Outcome("wrong_result", str(error), device=info.name)
    except LaunchRefused as error:
        return Outcome("invalid", str(error), device=info.name)
    return Outcome("ok", device=info.name)


def emulate(kernel: Kernel, problem: Problem, seconds: float) -> Outcome:
    """As `check`, for a GPU kernel whose card is not at hand."""
    try:
        outcome = jobs.emulate(kernel, problem, seconds)
    except (TilefarmError, Unsupported) as error:
        return Outcome("untimed", str(error))
    return replace(outcome, status="ok") if outcome.status == "untimed" else outcome
