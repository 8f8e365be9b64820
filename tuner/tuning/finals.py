"""The fastest of many noisy times is partly luck. So finalists meet the baseline again."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilefarm.codegen.domain import key_of
from tilefarm.results.rows import UNOPPOSED, Final, Trial
from tilefarm.tuner.tuning.drift import EVERY
from tilefarm.workers.timing import sampling

FINALISTS, OUTSIDERS = 6, 14
OUTSIDERS_SECONDS = 4.0  # for checking and timing them
TIE = 1.03  # However noisy the times, a finalist this much slower than the fastest is not tied.


def binary_of(trial: Trial) -> str:
    """What names a trial's machine code. Several configs may have the same."""
    return str(trial.conditions.get("binary", trial.kernel))


def finalists(
    trials: Sequence[Trial], drift_after: Callable[[Trial], float] = lambda _: 1
) -> list[Trial]:
    """The fastest distinct binaries, each under the first of its configs in sorted order.

    A trial lies between two timings of its device's drift, and either may be the one that held. So
    beside the sure leaders come those that would lead under the kinder of the two.
    """

    def sure(trial: Trial) -> float:
        return max(trial.adjusted_us or 0, (trial.time_us or 0) / drift_after(trial))

    def hoped(trial: Trial) -> float:
        return min(trial.adjusted_us or 0, (trial.time_us or 0) / drift_after(trial))

    timed = _timed(trials)
    # The drift is itself measured, and may be wrong. So the bare times get every other place.
    ranks = zip(sorted(timed, key=sure), sorted(timed, key=lambda t: t.time_us or 0), strict=True)
    leading = list(dict.fromkeys(binary_of(t) for rank in ranks for t in rank))[:FINALISTS]
    to_beat = min(map(sure, timed), default=0)
    leading += map(binary_of, sorted((t for t in timed if hoped(t) < to_beat), key=hoped)[:EVERY])
    return _named(timed, leading)


def outsiders(
    trials: Sequence[Trial], leaders: Sequence[Trial], doubt: float, share: float
) -> list[Trial]:
    """Further finalists, beside the `leaders`.

    Those that a busy moment may have kept from the lead, by making them `doubt` times as slow.

    They get this `share` of the places and of the time that there are for such trials.
    """
    timed, taken, seconds = _timed(trials), {binary_of(trial) for trial in leaders}, 0.0
    limit_us, found = doubt * min((t.time_us or 0 for t in timed), default=0), list[str]()
    for trial in sorted((t for t in timed if _least_us(t) < limit_us), key=_least_us):
        if (binary := binary_of(trial)) not in taken:
            seconds += trial.busy_s + sampling.FINAL_ROUNDS[0] * _least_us(trial) / 1e6
            if len(found) >= share * OUTSIDERS or seconds > share * OUTSIDERS_SECONDS:
                break
            taken.add(binary)
            found.append(binary)
    return _named(timed, found)


def _least_us(trial: Trial) -> float:
    return min(trial.samples_us, default=trial.time_us or 0)


def _timed(trials: Sequence[Trial]) -> list[Trial]:
    """The candidates that have a time, sorted by config so that their order of arrival is moot."""
    timed = (t for t in trials if t.time_us is not None and not t.baseline)
    return sorted(timed, key=lambda trial: key_of(trial.config))


def _named(timed: Sequence[Trial], binaries: Sequence[str]) -> list[Trial]:
    """The first trial of each of these binaries."""
    first = {binary_of(trial): trial for trial in reversed(timed)}
    return [first[binary] for binary in dict.fromkeys(binaries)]


def decide(
    baseline: Trial | None, own: Sequence[Trial], samples: Mapping[str, list[float]], device: str
) -> Final:
    """The verdict of a study's finals, from each trial's samples.

    The first half of the rounds picks the challenger, and the second half alone measures it.

    Without a baseline the challenger wins unopposed, and one of `own` must have samples.
    """
    half = max(map(len, samples.values())) // 2
    challenger = _challenger(own, {trial: taken[:half] for trial, taken in samples.items()})
    after = samples[str(challenger.trial)][half:] if challenger else []
    if baseline is None:
        assert challenger
        assert challenger.trial is not None
        won = (challenger.study, device, dict(samples), challenger.trial, statistics.median(after))
        return Final(*won, None, None, None, None, UNOPPOSED)
    before = samples[str(baseline.trial)][half:]
    baseline_us = statistics.median(before)
    winner, time_us, gain = baseline, baseline_us, sampling.Ratio(1.0, 1.0, 1.0)
    if challenger and (ratio := sampling.speedup(before, after)).faster:
        winner, time_us, gain = challenger, statistics.median(after), ratio
    assert winner.trial is not None
    verdict = "same" if winner is baseline else "faster"
    figures = (time_us, baseline_us, gain.value, gain.low, gain.high)
    return Final(baseline.study, device, dict(samples), winner.trial, *figures, verdict)


def _challenger(own: Sequence[Trial], samples: Mapping[str, list[float]]) -> Trial | None:
    """The finalist that meets the baseline.

    Finalists that cannot be told from the fastest are tied. The config that sorts first wins a tie,
    whatever the noise and the order of the trials.
    """
    timed = [(trial, taken) for trial in own if (taken := samples[str(trial.trial)])]
    if not timed:
        return None
    fastest = min((taken for _, taken in timed), key=statistics.median)
    tied = (trial for trial, taken in timed if _tied(taken, fastest))
    return min(tied, key=lambda trial: key_of(trial.config))


def against_library(final: Final, name: str, samples_us: Sequence[float]) -> dict[str, Any]:
    """What `Final.library` holds, from the rounds that measured the winner."""
    half = len(samples_us) // 2
    gain = sampling.speedup(samples_us[half:], final.samples_us[str(final.trial)][half:])
    times = {"time_us": statistics.median(samples_us[half:]), "samples_us": list(samples_us)}
    gains = {"speedup": gain.value, "speedup_low": gain.low, "speedup_high": gain.high}
    return {"name": name} | times | gains


def _tied(samples: list[float], fastest: list[float]) -> bool:
    ratio = sampling.speedup(samples, fastest)
    return not ratio.faster and ratio.value < TIE
