"""Chooses among several sets of compiler flags: each is timed untuned, and one is tuned."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilefarm.codegen.program import Program, Site
from tilefarm.tuner.plan.model_runner import ModelRunner

# The share of a dispatch's time that is expected to be left after tuning, by what can tune it.
LEFT_BY_NATIVE, LEFT_BY_IREE = 0.5, 0.85


@dataclass(frozen=True)
class FlagComparison:
    """The untuned times of several sets of flags on one card, and the set that is tuned.

    The first set is the sweep's `flags` alone.
    """

    card: str
    flags: tuple[tuple[str, ...], ...]  # whole, with the target's
    untuned_us: tuple[float, ...]  # weighted over the sizes
    chosen: int

    @property
    def fastest(self) -> int:
        return self.untuned_us.index(min(self.untuned_us))

    def label(self, position: int) -> str:
        """The flags that one set adds to the first, for a message."""
        return " ".join(self.flags[position][len(self.flags[0]) :]) or "the default flags"


def _left(site: Site) -> float:
    return LEFT_BY_NATIVE if not site.reason else LEFT_BY_IREE if site.choice else 1.0


def compare_flags(runner: ModelRunner, programs: Sequence[Program]) -> FlagComparison:
    """Time the program under each set of flags, and choose the one to tune.

    The most promising set is not always the fastest untuned: IREE's data tiling, for one, makes
    dispatches that the `native` generator cannot improve.
    """
    modules = [runner.untuned(program.flags) for program in programs]
    sizes, totals, hopes = runner.subject.sizes, [0.0] * len(programs), []
    for size in sizes:
        times = runner.race(modules, size)
        totals = [total + size.weight * time for total, time in zip(totals, times, strict=True)]
    for program, module, total in zip(programs, modules, totals, strict=True):
        usage = runner.profile(module, runner.subject.weightiest)
        spent = [(usage[site.name].total_us, site) for site in program.sites if site.name in usage]
        left = sum(time * _left(site) for time, site in spent) / (
            sum(time for time, _ in spent) or 1
        )
        hopes.append(total * (left or 1))
    assert runner.card
    return FlagComparison(
        runner.card, tuple(p.flags for p in programs), tuple(totals), hopes.index(min(hopes))
    )
