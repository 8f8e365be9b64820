"""Shows that an export works: it is compiled, read back and, where there is a device, run."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from tilefarm.codegen.iree import bundle, tools
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.program import Program
from tilefarm.errors import TilefarmError
from tilefarm.tuner.farm import Farm, Job
from tilefarm.tuner.records import Subject
from tilefarm.workers import profile, vmfb
from tilefarm.workers.reference import coarsest

SLOWER = 0.97  # The whole program is slower if even the top of its interval is below this.
PROFILES = 3  # of each build, in turns; a dispatch's fastest counts


@dataclass
class Prover:
    subject: Subject
    program: Program
    local: Farm  # compiles, on this machine
    farm: Farm  # has the device
    card: str | None  # None if there is no device

    @cached_property
    def untuned(self) -> bytes:
        build = partial(
            tools.iree_compile, self.subject.source, self.program.flags, self.subject.name
        )
        return bytes(self.local.call(Job(build, tools.COMPILE_SECONDS)).data)

    def build(self, kernels: Mapping[str, Kernel]) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            bundle.write(Path(scratch), *bundle.contents(self.program, kernels, Path(scratch)))
            build = partial(bundle.build, Path(scratch), self.subject.source, self.subject.name)
            return bytes(self.local.call(Job(build, tools.COMPILE_SECONDS)).vmfb)

    def losers(self, tuned: bytes, names: Sequence[str]) -> list[str]:
        """The dispatches that won alone, but gain nothing in the program."""
        totals = np.zeros((2, len(names)))
        for size in self.subject.sizes:
            runs = np.full((PROFILES, 2, len(names)), np.nan)
            for turn, which in np.ndindex(PROFILES, 2):
                module = (self.untuned, tuned)[which]
                job = partial(profile.profile, module, self.program.function, size.inputs())
                usage = self.farm.call(Job(job, vmfb.RUN_SECONDS, self.card))
                runs[turn, which] = [usage[n].total_us if n in usage else np.nan for n in names]
            totals += size.weight * runs.min(0)
        return [
            name for name, (before, after) in zip(names, totals.T, strict=True) if after >= before
        ]

    def compare(self, tuned: bytes) -> dict[str, list[vmfb.Comparison]]:
        """By size. Raises TilefarmError if the outputs differ."""
        dispatches = [site.dispatch for site in self.program.sites if site.dispatch]
        types = {node.dtype for dispatch in dispatches for node in dispatch.body}
        types |= {buffer.dtype for dispatch in dispatches for buffer in dispatch.buffers}
        job = partial(vmfb.compare, self.untuned, tuned, self.program.function)
        return {
            size.label: self.farm.call(
                Job(partial(job, size.inputs(), coarsest(types)), vmfb.RUN_SECONDS, self.card)
            )
            for size in self.subject.sizes
        }


def slowdowns(
    comparisons: Mapping[str, Sequence[vmfb.Comparison]], weights: Sequence[float], strict: bool
) -> list[str]:
    """A note for each size that got slower. If `strict`, raise if the weighted sizes did."""
    notes = []
    for per_size in zip(*comparisons.values(), strict=True):
        driver = per_size[0].driver
        gains = dict(zip(comparisons, (each.speedup for each in per_size), strict=True))
        before = np.dot(weights, [each.untuned_us for each in per_size])
        at_best = np.dot(weights, [each.untuned_us / each.speedup.high for each in per_size])
        if strict and before / at_best < SLOWER:
            figures = "; ".join(f"{size}: {gain}" for size, gain in gains.items())
            raise TilefarmError(
                f"under {driver} the tuned program is slower than the untuned one ({figures}), "
                "so it was not exported. To export kernels regardless, name them with --trial."
            )
        slower = ((size, gain) for size, gain in gains.items() if gain.high < SLOWER)
        notes += [f"the program is slower at {size} under {driver}: {g}" for size, g in slower]
    return notes
