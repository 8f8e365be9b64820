"""Checks GPU kernels with no GPU, by executing their LLVM IR on the host. It gives no times."""

import math
import random
from collections.abc import Iterable

import numpy as np

from tilefarm.codegen.kernel import Kernel
from tilefarm.workers.checking.case import Case, Tolerance, WrongResult
from tilefarm.workers.devices.base import aligned
from tilefarm.workers.emulator.cluster import Span
from tilefarm.workers.emulator.machine import Emulator

# A launch that makes more memory accesses than this is checked on a sample of its workgroups.
ACCESS_BUDGET = 4_000_000
FEWEST_WORKGROUPS = 4
THREAD_COST = 40  # Starting a thread takes as long as this many accesses.


class Emulation:
    """A kernel on a copy of a case's memory. A cluster counts as one workgroup here."""

    def __init__(self, emulator: Emulator, kernel: Kernel, case: Case) -> None:
        self.emulator, self.kernel, self.grid = emulator, kernel, kernel.geometry.grid(case.launch)
        self.case, self.groups = case, math.prod(self.grid) // emulator.translation.cluster
        self.memory = [aligned(len(image)) for image in case.images]
        for block, image in zip(self.memory, case.images, strict=True):
            block[:] = image
        bases = [
            block.ctypes.data + at for block, at in zip(self.memory, case.origins, strict=True)
        ]
        self._spans = [Span(bases[r.binding] + r.start, r.size, r.written) for r in case.regions]
        self._arguments = case.arguments(bases, kernel)

    def run(self, workgroups: Iterable[int]) -> int:
        """Run these workgroups, and return how many accesses to memory they made."""
        size, shared = self.kernel.geometry.workgroup_size, self.kernel.dynamic_shared_bytes
        return self.emulator.launch(
            self.grid, size, self._arguments, self._spans, workgroups, shared
        )

    def run_first(self, budget: float) -> int:
        """Run the first workgroup, and say how many in all the budget allows."""
        threads = math.prod(self.kernel.geometry.workgroup_size)
        cost = self.run([0] if self.groups else []) + THREAD_COST * threads
        fewest = max(2, FEWEST_WORKGROUPS // self.emulator.translation.cluster)
        return int(min(self.groups, max(fewest, budget / cost)))

    def run_others(self, chosen: int) -> None:
        """Run the last workgroup and some random ones, to make up `chosen` with the first."""
        if chosen > 1:
            last = self.groups - 1
            self.run([last, *random.Random(0).sample(range(1, last), chosen - 2)])


def check(
    kernel: Kernel,
    cases: list[Case],
    tolerance: Tolerance | None = None,
    budget: float = ACCESS_BUDGET,
    slack: float = 1,
) -> tuple[int, int]:
    """Raise WrongResult, or return how many workgroups ran and how many the launch has."""
    emulator = Emulator.of(kernel)
    emulator.budget = budget / FEWEST_WORKGROUPS
    return min(_check(Emulation(emulator, kernel, c), tolerance, budget, slack) for c in cases)


def _check(
    emulation: Emulation, tolerance: Tolerance | None, budget: float, slack: float
) -> tuple[int, int]:
    case, memory, groups = emulation.case, emulation.memory, emulation.groups
    chosen = emulation.run_first(budget)
    translation = emulation.emulator.translation
    # Hopper's workgroups may each take several tiles, so the first need not write the most.
    if chosen < groups and not translation.instructions:
        _check_share(case, memory, groups)
    emulation.run_others(chosen)
    whole = chosen == groups and not emulation.emulator.stopped_early
    case.check(memory, tolerance, whole, slack)
    return chosen * translation.cluster, groups * translation.cluster


def _check_share(case: Case, memory: list[np.ndarray], groups: int) -> None:
    """Raise WrongResult if the first workgroup wrote too little for all to cover the output.

    No workgroup writes more than the first, so a sample can show that output goes unwritten.
    """
    # An output that is also an input may rightly keep its value.
    parts = [part for part in case.expected if part.buffer not in case.dispatch.read]
    written = sum(int(case.changed(memory, part).sum()) for part in parts)
    outputs = sum(len(part.index) for part in parts)
    if written * groups < outputs:
        raise WrongResult(
            f"the first of {groups} workgroups wrote {written} of {outputs} elements, "
            "so some were never written"
        )
