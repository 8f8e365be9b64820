"""Emulates a user's kernel, of which less is known than of a template's."""

import re

from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.workers.checking.case import Tolerance
from tilefarm.workers.checking.user_case import ArgumentCase
from tilefarm.workers.emulator import Emulation
from tilefarm.workers.emulator.errors import NotEmulated
from tilefarm.workers.emulator.machine import Emulator

ACCESS_BUDGET = 16_000_000  # More than a template's: a sample shows less here.


def _emulated(kernel: Kernel, case: ArgumentCase) -> tuple[Emulation, int]:
    """Run as many workgroups as the budget allows, and say how many that was."""
    try:
        emulator = Emulator.of(kernel)
    except CompileError as error:
        raise NotEmulated(
            f"the emulator cannot read it: {str(error).splitlines()[-3:][0]}"
        ) from None
    emulation = Emulation(emulator, kernel, case)
    emulation.run_others(chosen := emulation.run_first(ACCESS_BUDGET))
    return emulation, chosen


def check(
    kernel: Kernel, case: ArgumentCase, oracle: Kernel | None, tolerance: Tolerance | None
) -> tuple[int, int, str]:
    """Raise WrongResult, or give the workgroups that ran, those of the launch, and any caveat."""
    emulation, chosen = _emulated(kernel, case)
    whole = chosen == emulation.groups
    if oracle and oracle.llvm and whole and not case.expected:
        truth, ran = (emulation, chosen) if oracle == kernel else _emulated(oracle, case)
        if ran == truth.groups:
            case.expect(truth.memory)
    # With atomics, an element that a sample has changed may still be waiting for the rest.
    if case.expected and (whole or not re.search(r"\b(atomicrmw|cmpxchg)\b", kernel.llvm)):
        case.check(emulation.memory, tolerance, whole)
        return chosen, emulation.groups, ""
    case.check_bounds(emulation.memory)
    return chosen, emulation.groups, "; its accesses were checked, but not its results"
