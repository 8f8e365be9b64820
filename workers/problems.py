"""What a kernel is checked and timed on: a dispatch at one launch, or a user's arguments.

Both kinds have the same methods, so a job need not know which it has.
"""

from dataclasses import dataclass

from tilefarm.codegen import generators
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.kernel import Kernel
from tilefarm.workers import emulator
from tilefarm.workers.checking.case import Case, Tolerance, cases
from tilefarm.workers.checking.user_case import Argument, ArgumentCase, Reference, case_of
from tilefarm.workers.emulator import user_kernel


@dataclass(frozen=True)
class Problem:
    """What a dispatch's kernel is checked and timed on."""

    dispatch: Dispatch
    launch: Launch
    cold: bool = False
    tolerance: Tolerance | None = None
    oracle: Kernel | None = None  # gives the right outputs of an opaque dispatch

    launchable = True
    restores = False  # whether memory is put back before each timed launch

    def cases(self, kernel: Kernel) -> list[Case]:
        """Those that the kernel must pass. The first has ordinary inputs, and is timed."""
        on_gpu = kernel.geometry.subgroup_size is not None
        found = cases(self.dispatch, self.launch, on_gpu)
        return found if self.slack(kernel) == 1 else found[:1]

    def slack(self, kernel: Kernel) -> float:
        """How many times the tolerance a kernel gets. With more than one, it meets no NaN."""
        return 1.0 if self.oracle else generators.named(kernel.generator).slack

    def remark(self, kernel: Kernel) -> str:
        """What the user should know of a kernel that has passed."""
        return ""

    def emulate(self, kernel: Kernel) -> tuple[int, int, str]:
        """Raise WrongResult, or give the workgroups that ran, all of them, and any caveat."""
        found, slack = self.cases(kernel), self.slack(kernel)
        return *emulator.check(kernel, found, self.tolerance, slack=slack), ""


@dataclass(frozen=True)
class KernelProblem:
    """What a user's kernel is checked and timed on. Without `arguments` it cannot be launched."""

    arguments: tuple[Argument, ...] | None
    sizes: tuple[tuple[str, float], ...] = ()
    reference: Reference | None = None
    cold: bool = False
    restore: bool = True  # whether each timed launch starts from the original `inout` arrays
    tolerance: Tolerance | None = None
    oracle: Kernel | None = None  # gives the right outputs where there is no reference

    @property
    def restores(self) -> bool:
        """Whether some array must be reset before each timed launch."""
        return self.restore and any(each.access == "inout" for each in self.arguments or ())

    def case(self) -> ArgumentCase:
        """The inputs and the right outputs. A process makes them once, for many kernels."""
        oracle = (self.oracle.digest, self.oracle.geometry) if self.oracle else None
        return case_of(self.arguments or (), self.sizes, self.reference, self.restore, oracle)

    @property
    def launchable(self) -> bool:
        return self.arguments is not None

    def cases(self, kernel: Kernel) -> list[Case]:
        return [self.case()]

    def slack(self, kernel: Kernel) -> float:
        return 1.0

    def remark(self, kernel: Kernel) -> str:
        return self.case().remark if kernel == self.oracle else ""

    def emulate(self, kernel: Kernel) -> tuple[int, int, str]:
        return user_kernel.check(kernel, self.case(), self.oracle, self.tolerance)


AnyProblem = Problem | KernelProblem
