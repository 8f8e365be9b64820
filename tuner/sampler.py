"""The default Optuna sampler. It proposes only configs that fit the chip and are not yet tried.

It starts with the generator's guesses and a few random configs. Then it takes the config with the
most expected improvement, among a random pool and the neighbours of the best so far.
"""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from tilefarm.codegen.space import Config, Domain, key_of
from tilefarm.tuner.surrogate import Surrogate

GUESSES, RANDOM_STARTS = 8, 4
POOL, LEADERS = 1000, 6
MODELLED = 300  # The model sees the best half of this many trials, and a sample of the others.
REFIT_GROWTH = 1.35


class Exhausted(Exception):
    """Every config of the space has been tried."""


class SpaceSampler(optuna.samplers.BaseSampler):
    def __init__(self, space: Domain, seed: int) -> None:
        self._space, self._rng = space, random.Random(seed)
        self._stream = space.shuffled(self._rng)
        self._guesses, self._pool = space.starts()[:GUESSES], dict[str, Config]()
        self._chosen: dict[int, Config] = {}
        self._values = {name: values for name, values in space.values().items() if values}
        self._features: dict[str, list[float]] = {}
        self._model, self._fitted = Surrogate(len(self._encode({}))), 0
        self._threads = ThreadpoolController()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """A whole config is chosen for a trial's first parameter, and answers the others."""
        if trial.number not in self._chosen:
            others = [t for t in study.get_trials(deepcopy=False) if t.params]
            # Idle BLAS threads spin, and would disturb a CPU that is being timed.
            with self._threads.limit(limits=1):
                self._chosen[trial.number] = self._choose(others)
        return self._chosen[trial.number][param_name]

    def _choose(self, trials: Sequence[FrozenTrial]) -> Config:
        seen = {key_of(trial.params) for trial in trials}
        if guess := next((c for c in self._guesses if key_of(c) not in seen), None):
            return guess
        self._pool = {key: config for key, config in self._pool.items() if key not in seen}
        fresh = (config for config in self._stream if key_of(config) not in seen)
        self._pool |= {key_of(c): c for c in itertools.islice(fresh, POOL - len(self._pool))}
        if not self._pool:
            raise Exhausted
        done = sorted((t for t in trials if t.state.is_finished()), key=_time)
        if (
            len(trials) < len(self._guesses) + RANDOM_STARTS
            or not done
            or _time(done[0]) == math.inf
        ):
            return next(iter(self._pool.values()))
        leaders = (t.params for t in done[:LEADERS] if t.params in self._space)
        near = {key_of(c): c for leader in leaders for c in self._space.neighbours(leader)}
        candidates = [config for key, config in (self._pool | near).items() if key not in seen]
        pending = [t.params for t in trials if t.state == TrialState.RUNNING]
        costs = [self._space.cost(config) for config in candidates]
        return candidates[int(np.argmax(self._scores(done, pending, candidates) / costs))]

    def _scores(
        self, done: list[FrozenTrial], pending: list[Config], candidates: list[Config]
    ) -> np.ndarray:
        count = len(done)
        if count > MODELLED:
            done = done[: MODELLED // 2] + self._rng.sample(done[MODELLED // 2 :], MODELLED // 2)
        # Ranks are blind to outliers, and squaring them spreads out the fast end.
        times = np.array([_time(trial) for trial in done])
        y = (times[:, None] < times).mean(1) ** 2
        x, y = self._matrix([t.params for t in done]), (y - y.mean()) / (y.std() or 1)
        if count >= self._fitted * REFIT_GROWTH:
            self._model.fit(x, y)
            self._fitted = count
        return self._model.improvement(x, y, self._matrix(pending), self._matrix(candidates))

    def _matrix(self, configs: list[Config]) -> np.ndarray:
        keys = [key_of(config) for config in configs]
        for key, config in zip(keys, configs, strict=True):
            if key not in self._features:
                self._features[key] = self._encode(config)
        width = len(self._encode({}))
        return np.array([self._features[key] for key in keys]).reshape(len(keys), width)

    def _encode(self, config: Config) -> list[float]:
        """Numbers on a logarithmic scale from 0 to 1, and a flag for each word."""
        row: list[float] = []
        for name, values in self._values.items():
            value = config.get(name, values[0])
            if not all(isinstance(v, int) and v >= 0 for v in [value, *values]):
                row += [value == option for option in values]
                continue
            numbers = [int(option) for option in values]
            shift = 0 in numbers
            low, high, here = (
                math.log2(n + shift or 1) for n in (min(numbers), max(numbers), value)
            )
            row.append((here - low) / (high - low or 1))
            if any(n & (n - 1) for n in numbers):
                row.append(value & (value - 1) == 0)
        return row


def _time(trial: FrozenTrial) -> float:
    return math.inf if trial.value is None else trial.value
