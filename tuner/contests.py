"""Holds a card's finals. One kernel must serve every size of a dispatch, so each size times the
finalists of them all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilefarm.errors import TilefarmError
from tilefarm.results.comparison import ONE_MOMENT
from tilefarm.results.rows import Trial
from tilefarm.tuner import drift, finals, records
from tilefarm.tuner.standing import Standing
from tilefarm.tuner.tasks import NoDevice, Task
from tilefarm.tuner.trying import Trying


def of_card(
    trying: Trying, standings: Sequence[Standing], note: Callable[[str], None]
) -> Iterator[Task[None]]:
    groups, later = defaultdict(list), drift.timed_next(trying.store.events())
    for standing in standings:
        groups[standing.study.group].append(standing)
    for group in groups.values():
        doubt, own = ONE_MOMENT[not group[0].study.target.is_gpu], {}
        for standing in group:
            leaders = finals.finalists(trials := standing.past.trials, later)
            own[standing] = leaders + finals.outsiders(trials, leaders, doubt, 1 / len(group))
        yield from (_hold(trying, standing, own, note) for standing in group)


def _hold(
    trying: Trying,
    standing: Standing,
    own: dict[Standing, list[Trial]],
    note: Callable[[str], None],
) -> Task[None]:
    baseline, study, store = standing.baseline, standing.study, trying.store
    if not baseline:
        return
    entrants = [baseline, *(trial for found in own.values() for trial in found)]
    earlier = store.final(study.key)
    if earlier and set(earlier.samples_us) == {str(trial.trial) for trial in entrants}:
        return
    if len(entrants) > 1:
        note(f"{study.title}: timing the finalists against the baseline")
    distinct = {finals.binary_of(trial): trial for trial in entrants}
    kernels = [records.kernel(store, trial) for trial in distinct.values()]
    try:
        outcomes = yield from trying.contest(study, kernels)
        if not outcomes[0].samples_us:
            raise TilefarmError(outcomes[0].message)
    except NoDevice:
        raise
    except TilefarmError as error:
        note(f"{study.title}: the finals failed: {error}")
        return
    taken = dict(zip(distinct, outcomes, strict=True))
    samples = {str(t.trial): list(taken[finals.binary_of(t)].samples_us) for t in entrants}
    final = finals.decide(baseline, own[standing], samples, outcomes[0].device)
    with store.transaction():
        store.put(replace(final, conditions=outcomes[0].conditions))
