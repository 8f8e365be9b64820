"""The space of an Optuna study that nobody has described, as its trials have shown it so far."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

from tilefarm.codegen.domain import Config, Setting, key_of, variations
from tilefarm.codegen.grid import Grid

STEPS = 1025  # the most values of a range
SELECTOR = 32  # the most values of a parameter on which others may depend

# For a parameter that not every trial has: another one, and the values of that which leave it out.
Rules = dict[str, tuple[str, frozenset[Setting]]]


def _words(distribution: BaseDistribution) -> Sequence[Any]:
    """A distribution's choices, unless all are numbers. A config has their places, as words."""
    choices = distribution.choices if isinstance(distribution, CategoricalDistribution) else ()
    plain = all(isinstance(c, int | float) and math.isfinite(c) for c in choices)
    return () if plain else choices


def value_of(setting: Setting, distribution: BaseDistribution) -> Any:
    """The value that Optuna wants for one of a config's settings."""
    return words[int(setting)] if (words := _words(distribution)) else setting


def config_of(trial: FrozenTrial) -> Config:
    """An Optuna trial's parameters as a config."""
    return {
        name: str(int(each.to_internal_repr(trial.params[name])))
        if _words(each)
        else trial.params[name]
        for name, each in trial.distributions.items()
    }


def _settings(distribution: BaseDistribution) -> Sequence[Setting]:
    """A distribution as a list of values. A long or continuous range is sampled evenly."""
    if isinstance(distribution, CategoricalDistribution):
        choices: Sequence[Any] = distribution.choices
        return [str(place) for place in range(len(_words(distribution)))] or choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    points = (np.geomspace if distribution.log else np.linspace)(low, high, STEPS).tolist()
    if step:
        points = [low + step * round((point - low) / step) for point in points]
        points += [low + step * n for n in range(STEPS) if high - low < step * STEPS]
    return [min(max(point, low), high) for point in points]


class InferredSpace(Grid):
    """A space with the parameters that some Optuna trials had, and the conditions among them."""

    def __init__(self, trials: Sequence[FrozenTrial]) -> None:
        self.distributions = {pair for trial in trials for pair in trial.distributions.items()}
        values: dict[str, list[Setting]] = {}
        for name, each in {pair: 0 for trial in trials for pair in trial.distributions.items()}:
            values[name] = [*values.get(name, []), *_settings(each)]
        super().__init__(values)
        self.rules = _rules([config_of(trial) for trial in trials if trial.params], self.values())
        self._middle = {name: options[len(options) // 2] for name, options in self._choices.items()}

    def explains(self, trial: FrozenTrial) -> bool:
        """Whether a trial has only known distributions, and just the parameters that apply."""
        config = config_of(trial)
        known = self.distributions.issuperset(trial.distributions.items())
        return known and self._pruned(config).keys() == config.keys()

    def _pruned(self, partial: Config) -> Config:
        """The config with just the parameters that apply."""
        config = self._middle | partial
        for name, (selector, without) in self.rules.items():
            if selector not in config or config[selector] in without:
                del config[name]
        return config

    def _distinct(self, configs: Iterable[Config]) -> Iterator[Config]:
        """The configs, pruned and without repeats. It ends once repeats are all that come."""
        seen, misses = set(), 0
        for config in map(self._pruned, configs):
            misses = misses + 1 if (key := key_of(config)) in seen else 0
            seen.add(key)
            if not misses:
                yield config
            elif misses == STEPS:
                return

    def __contains__(self, config: Config) -> bool:
        return super().__contains__(self._middle | config) and self._pruned(config) == config

    def neighbours(self, config: Config, far: bool = False) -> list[Config]:
        return list(self._distinct(variations(self._middle | config, self._choices, far)))

    def listed(self, most: int) -> Sequence[Config] | None:
        if (configs := super().listed(most)) is None:
            return None
        return list({key_of(c): c for c in map(self._pruned, configs)}.values())

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        return self._distinct(super().shuffled(rng))


def _rules(configs: Sequence[Config], values: Mapping[str, Sequence[Setting]]) -> Rules:
    """For each parameter that some configs lack, the selector that decides it.

    A selector comes before the parameter, and its values tell apart the trials that have it.
    """
    rules: Rules = {}
    for place, name in enumerate(values):
        having = [config for config in configs if name in config]
        lacking = [config for config in configs if name not in config]
        if not lacking:
            continue
        for other in list(values)[:place]:
            without = frozenset(config[other] for config in lacking if other in config)
            selects = all(other in config and config[other] not in without for config in having)
            if selects and len(values[other]) <= SELECTOR:
                rules[name] = other, without
                break
    return rules
