"""The default search as an Optuna sampler, for tilefarm's own studies and for any other."""

import contextlib
import random
import threading
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tilefarm.codegen.domain import Config, Domain
from tilefarm.tuner.search import inferred_space
from tilefarm.tuner.search.bayes_opt import BayesianOptimizer, History
from tilefarm.tuner.search.transfer import Observations


class Exhausted(Exception):
    """Every config of the space has been tried."""


class Sampler(optuna.samplers.BaseSampler):
    """A Gaussian process on ranks, for one objective. It learns from failed and pruned trials too.

    With a `space`, such as a `Grid`, it proposes only that space's valid configs, once each, and
    stops `study.optimize` when none is left. Without one, it learns the parameters and how they
    depend on each other from the trials. `history` holds earlier studies of a similar problem.
    """

    spare = 0  # as for `BayesianOptimizer.ask`
    stops = True  # Outside `optimize` there is nothing to stop, and finding out can take a second.

    def __init__(
        self,
        space: Domain | None = None,
        seed: int | None = None,
        history: Sequence[optuna.Study] | History = (),
        tried: Observations | None = None,
    ) -> None:
        """`tried` holds results for this very problem that the study lacks."""
        self._space, self._tried = space, tried
        self._seed = random.Random().getrandbits(32) if seed is None else seed
        if not callable(history):
            history = [self._source(study) for study in history].copy
        self._history, self._lock = history, threading.RLock()
        self._random = optuna.samplers.RandomSampler(self._seed % 2**32)
        self._follow(None)

    def _follow(self, study: optuna.Study | None) -> None:
        """Forget all that was learnt, to serve this study from now on."""
        self._study = (study.study_name, id(study._storage)) if study else None
        self._optimizer: BayesianOptimizer | None = None
        self._inferred: inferred_space.InferredSpace | None = None
        self._chosen: dict[int, Config] = {}  # by trial, until it has ended
        self._ended: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        """The model is rebuilt from the study."""
        return {**vars(self), "_lock": None, "_optimizer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        self._follow(None)

    def reseed_rng(self) -> None:
        self._seed = random.Random().getrandbits(32)
        self._random.reseed_rng()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self._raise_error_if_multi_objective(study)
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """A whole config is chosen for a trial's first parameter, and answers the others."""
        self._raise_error_if_multi_objective(study)
        with self._lock:
            if self._study != (study.study_name, id(study._storage)):
                self._follow(study)
            if trial.number not in self._chosen:
                config = self._caught_up(study).ask(self.spare)
                if config is None and self._space:
                    raise Exhausted("every config of the space has been tried")
                self._chosen[trial.number] = config or {}
            config = self._chosen[trial.number]
        with contextlib.suppress(LookupError, ValueError):  # The config has no value that suits.
            value = config[param_name]
            value = value if self._space else inferred_space.value_of(value, param_distribution)
            if param_distribution._contains(param_distribution.to_internal_repr(value)):
                return value
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        """Stop `study.optimize` once every config of the space has been tried."""
        with self._lock:
            if self.stops and self._space and self._optimizer and self._optimizer.exhausted():
                with contextlib.suppress(RuntimeError):  # It raises outside `optimize`.
                    study.stop()

    def _config(self, trial: FrozenTrial) -> Config:
        return trial.params if self._space else inferred_space.config_of(trial)

    def _source(self, study: optuna.Study) -> Observations:
        """An earlier Optuna study, as results to learn from."""
        ended = [t for t in study.get_trials(deepcopy=False) if t.state.is_finished()]
        return Observations([self._config(t) for t in ended], [_loss(study, t) for t in ended])

    def _caught_up(self, study: optuna.Study) -> BayesianOptimizer:
        """The optimizer, told of all that has happened in the study, in other processes too."""
        trials = study.get_trials(deepcopy=False)
        news = [trial for trial in trials if trial.number not in self._ended]
        known, ended = self._inferred, (t for t in news if t.state.is_finished() and t.params)
        if not self._space and not (known and all(map(known.explains, ended))):
            now = self._inferred = inferred_space.InferredSpace(
                [t for t in trials if t.state.is_finished()]
            )
            if not known or (known.distributions, known.rules) != (now.distributions, now.rules):
                self._optimizer = None
        space = self._space or self._inferred
        assert space
        if self._optimizer is None:
            # Processes that share a seed and a study must not start alike.
            seed = self._seed + len(trials) - 1
            self._optimizer, self._ended, news = (
                BayesianOptimizer(space, seed, self._history),
                set(),
                trials,
            )
            if self._tried:
                for result in zip(self._tried.configs, self._tried.times, strict=True):
                    self._optimizer.tell(*result)
        for trial in news:
            config, chosen = self._config(trial), self._chosen.get(trial.number)
            if trial.state.is_finished():
                self._ended.add(trial.number)
                if config:
                    self._optimizer.tell(config, _loss(study, trial))
                if self._chosen.pop(trial.number, None) and chosen and chosen != config:
                    self._optimizer.withdraw(chosen)
            elif chosen or (config and config in space):
                self._optimizer.start(chosen or config)
        return self._optimizer


def _loss(study: optuna.Study, trial: FrozenTrial) -> float | None:
    """A trial's value, such that lower is better. It is None unless the trial completed."""
    if trial.state != TrialState.COMPLETE or trial.value is None:
        return None
    return -trial.value if study.direction == StudyDirection.MAXIMIZE else trial.value
