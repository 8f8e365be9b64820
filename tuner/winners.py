"""Which trial of a run serves a dispatch in an export. One kernel serves all of its sizes."""

import statistics
from collections.abc import Sequence

from tilefarm.results.rows import Study, Trial
from tilefarm.results.store import Store
from tilefarm.workers import timing


def choose(
    store: Store, studies: Sequence[Study], size: str | None
) -> tuple[Trial | None, list[str]]:
    """Of one dispatch's studies on one card: the winner, if any, and the sizes that it slows."""
    finals = [final for study in studies if (final := store.final(study.key))]
    if len(finals) < len(studies):
        return None, []
    baselines = [str(trial.trial) for study in studies if (trial := store.baseline(study.key))]
    # IREE's kernel has no samples at a size at which it failed.
    before = [f.samples_us.get(number, []) for f, number in zip(finals, baselines, strict=True)]
    candidates = {
        int(number): [final.samples_us[number] for final in finals]
        for number in finals[0].samples_us
        if number not in baselines and all(f.samples_us.get(number) for f in finals)
    }

    def weighted(samples: Sequence[Sequence[float]]) -> list[float]:
        """The weighted time of all sizes, round by round."""
        rounds = zip(*samples, strict=False)
        return [sum(s.weight * t for s, t in zip(studies, times, strict=True)) for times in rounds]

    asked = [f for s, f in zip(studies, finals, strict=True) if size is None or size in s.sizes]
    if len(asked) == 1:
        winner = asked[0].trial
    else:
        faster = [
            n
            for n, after in candidates.items()
            if not all(before) or timing.speedup(weighted(before), weighted(after)).faster
        ]
        winner = min(faster, key=lambda n: statistics.median(weighted(candidates[n])), default=0)
    if winner not in candidates:
        return None, []
    pairs = zip(studies, before, candidates[winner], strict=True)
    gains = ((study, timing.speedup(old, new)) for study, old, new in pairs if old)
    slower = [(study, gain) for study, gain in gains if gain.high < 1]
    return store.trial(winner), [f"{s.dispatch} gets slower at {s.size}: {g}" for s, g in slower]
