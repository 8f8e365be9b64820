"""One study's search, as an Optuna study that is asked for configs and told their times."""

import contextlib
import inspect
import random
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from tilefarm.codegen.space import Config, Domain, key_of
from tilefarm.errors import InputError
from tilefarm.results.store import Trial
from tilefarm.tuner.sampler import Exhausted, SpaceSampler
from tilefarm.tuner.sweep_file import suggest

# Another sampler knows nothing of the chip's limits. After this many proposals that break them or
# repeat a trial, a random config takes the turn.
REJECTIONS = 20


def _samplers() -> dict[str, type[BaseSampler]]:
    names = (name for name in optuna.samplers.__all__ if name.endswith("Sampler"))
    found = {name.removesuffix("Sampler").lower(): getattr(optuna.samplers, name) for name in names}
    return {
        n: kind for n, kind in found.items() if n not in ("base", "basega", "grid", "partialfixed")
    }


def sampler_for(choice: object, seed: int) -> BaseSampler | None:
    """The sampler that a sweep names, as `tpe` or `TPESampler`, or gives. None for the default."""
    if choice is None or isinstance(choice, BaseSampler):
        return choice
    name, known = str(choice).lower().removesuffix("sampler"), _samplers()
    if name not in known:
        raise InputError(f"Optuna has no sampler {choice!r}. {suggest(name, known)}")
    kind = known[name]
    with warnings.catch_warnings(action="ignore"):  # Some are marked as experimental.
        return kind(**{"seed": seed} if "seed" in inspect.signature(kind).parameters else {})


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


class Search:
    def __init__(self, space: Domain, stored: Sequence[Trial], seed: int, choice: object) -> None:
        seed += len(stored)  # A resumed search must not draw the same configs again.
        self._space, self._random = space, space.shuffled(random.Random(seed))
        sampler = sampler_for(choice, seed) or SpaceSampler(space, seed)
        candidates = [trial for trial in stored if trial.config]
        self._study, self._distributions = rebuild("search", space.values(), candidates, sampler)
        self._seen = {key_of(trial.config) for trial in stored}
        self._open: dict[str, optuna.Trial] = {}

    def ask(self) -> Config | None:
        """A config that fits and has not been proposed before, or None if there is none left."""
        with contextlib.suppress(Exhausted):
            for _ in range(REJECTIONS if self._space.points else 0):
                if config := self._propose():
                    return config
            if spare := next((c for c in self._random if key_of(c) not in self._seen), None):
                self._study.enqueue_trial(spare)
                return self._propose()
        return None

    def tell(self, config: Config, time_us: float | None) -> None:
        self._finish(self._open.pop(key_of(config)), time_us)

    def _propose(self) -> Config | None:
        trial = self._study.ask()

        def draw(name: str) -> Any:
            distribution = self._distributions[name]
            assert isinstance(distribution, CategoricalDistribution)
            return trial.suggest_categorical(name, distribution.choices)

        config = self._space.assemble(draw)
        if key_of(config) in self._seen or config not in self._space:
            self._finish(trial, None)
            return None
        self._seen.add(key_of(config))
        self._open[key_of(config)] = trial
        return config

    def _finish(self, trial: optuna.Trial, time_us: float | None) -> None:
        state = TrialState.PRUNED if time_us is None else TrialState.COMPLETE
        # A sampler that runs out calls `study.stop()`, which raises outside `optimize`.
        with contextlib.suppress(RuntimeError):
            self._study.tell(trial, time_us, state)
