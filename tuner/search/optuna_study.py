"""Stored trials as an Optuna study."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from tilefarm.results.rows import Trial


def rebuild(
    name: str,
    choices: Mapping[str, Sequence[Any]],
    trials: Iterable[Trial],
    sampler: BaseSampler | None = None,
) -> tuple[optuna.Study, dict[str, BaseDistribution]]:
    """A study, in memory, of stored trials. One with no time is pruned: TPE ignores failed ones."""
    trials = list(trials)
    values = {parameter: dict.fromkeys(options) for parameter, options in choices.items()}
    for trial in trials:  # The space may have been narrowed since they ran.
        for parameter, value in trial.config.items():
            values.setdefault(parameter, {})[value] = None
    distributions: dict[str, BaseDistribution] = {
        parameter: CategoricalDistribution(list(options))
        for parameter, options in values.items()
        if options
    }
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(study_name=name, sampler=sampler, direction="minimize")
    optuna.logging.set_verbosity(level)
    study.add_trials(
        optuna.trial.create_trial(
            params=trial.config,
            distributions={parameter: distributions[parameter] for parameter in trial.config},
            value=trial.time_us,
            state=TrialState.PRUNED if trial.time_us is None else TrialState.COMPLETE,
            user_attrs={
                "trial": trial.trial,
                "status": trial.status,
                "baseline": bool(trial.baseline),
            },
        )
        for trial in trials
    )
    return study, distributions
