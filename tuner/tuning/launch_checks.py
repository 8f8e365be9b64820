"""Checks kernels at the launches of their dispatch that no study is tuned for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilefarm.codegen.kernel import Kernel
from tilefarm.results.rows import Trial
from tilefarm.tuner.farm.tasks import Job, Task
from tilefarm.tuner.plan.launches import Other
from tilefarm.tuner.tuning.trial_runner import BASELINE_SECONDS, outcome_of
from tilefarm.workers import jobs, recheck
from tilefarm.workers.jobs import Outcome
from tilefarm.workers.problems import Problem

CHECKED = "other_launches"  # Among a trial's conditions: the labels of those that it has passed.


def unchecked(trial: Trial, launches: Sequence[Other]) -> bool:
    """Whether the trial has yet to meet some of these launches."""
    return any(other.label not in trial.conditions.get(CHECKED, ()) for other in launches)


def failures(
    kernels: Mapping[str, Kernel],
    problem: Problem,
    launches: Sequence[Other],
    baseline: Kernel | None,
    card: str | None,
    seconds: float,
) -> Task[dict[str, Outcome]]:
    """The first failure of each kernel that has one. Without a `card`, they are emulated.

    A launch at which IREE's `baseline` fails too is taken for one that the program cannot make.
    """
    found: dict[str, Outcome] = {}
    device = None

    def at(other: Other, kernel: Kernel, limit: float) -> Task[Outcome]:
        nonlocal device
        posed = replace(problem, launch=other.launch)
        if card is None:
            return (
                yield from outcome_of(Job(partial(recheck.emulate, kernel, posed, limit), limit))
            )
        # One device serves them all, for it keeps the inputs and the reference.
        call = partial(recheck.check, kernel, posed, other.like, limit)
        outcome = yield from outcome_of(Job(call, jobs.PREPARE_SECONDS, card, device))
        device = outcome.device or device
        return outcome

    for other in launches:
        for name, kernel in kernels.items():
            if name in found or (outcome := (yield from at(other, kernel, seconds))).status == "ok":
                continue
            if outcome.status == "untimed":
                break
            if (
                baseline
                and card
                and (yield from at(other, baseline, BASELINE_SECONDS)).status != "ok"
            ):
                break
            found[name] = replace(outcome, message=f"at {other.label}: {outcome.message}")
    return found
