"""The fastest of many noisy times is partly luck. So finalists meet the baseline again."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from tilefarm.codegen.space import key_of
from tilefarm.results.store import Final, Trial
from tilefarm.workers import timing

FINALISTS = 6
TIE = 1.03  # However noisy the times, a finalist this much slower than the fastest is not tied.


def binary_of(trial: Trial) -> str:
    return str(trial.conditions.get("binary", trial.kernel))


def finalists(trials: Sequence[Trial], drift_after: Callable[[Trial], float]) -> list[Trial]:
    """The fastest distinct binaries, each under the first of its configs in sorted order.

    A trial lies between two timings of its device's drift, and either may be the one that held.
    So the rankings by both, and by the bare time, take turns.
    """
    timed = [t for t in trials if t.time_us is not None and not t.baseline]
    timed.sort(key=lambda trial: key_of(trial.config))  # The order of arrival settles nothing.
    measures: list[Callable[[Trial], float]] = [
        lambda trial: trial.adjusted_us or 0,
        lambda trial: (trial.time_us or 0) / drift_after(trial),
        lambda trial: trial.time_us or 0,
    ]
    rankings = zip(*(sorted(timed, key=measure) for measure in measures), strict=True)
    leading = list(dict.fromkeys(binary_of(t) for rank in rankings for t in rank))[:FINALISTS]
    return [next(trial for trial in timed if binary_of(trial) == binary) for binary in leading]


def decide(
    baseline: Trial, own: Sequence[Trial], samples: Mapping[str, list[float]], device: str
) -> Final:
    """The first half of the rounds picks the challenger, and the second half alone measures it.

    Finalists that cannot be told from the fastest are tied. The config that sorts first wins a
    tie, whatever the noise and the order of the trials.
    """
    before = samples[str(baseline.trial)]
    half = len(before) // 2
    early = {key_of(t.config): samples[str(t.trial)][:half] for t in own if samples[str(t.trial)]}
    baseline_us = statistics.median(before[half:])
    winner, time_us, gain = baseline, baseline_us, timing.Ratio(1.0, 1.0, 1.0)
    if early:
        fastest = min(early.values(), key=statistics.median)
        tied = (key for key, taken in early.items() if _tied(taken, fastest))
        first = min(tied)
        challenger = next(trial for trial in own if key_of(trial.config) == first)
        after = samples[str(challenger.trial)][half:]
        if (ratio := timing.speedup(before[half:], after)).faster:
            winner, time_us, gain = challenger, statistics.median(after), ratio
    assert winner.trial is not None
    verdict = "same" if winner is baseline else "faster"
    figures = (time_us, baseline_us, gain.value, gain.low, gain.high)
    return Final(baseline.study, device, dict(samples), winner.trial, *figures, verdict)


def _tied(samples: list[float], fastest: list[float]) -> bool:
    ratio = timing.speedup(samples, fastest)
    return not ratio.faster and ratio.value < TIE
