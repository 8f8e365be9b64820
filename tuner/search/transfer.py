"""What an earlier search says about the configs of this one."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilefarm.codegen.domain import Config, Domain
from tilefarm.tuner.search.encoding import Encoding, Key
from tilefarm.tuner.search.gp import Array, Surrogate

NOISE = 1.02  # Times this close share their ranks in part.
FEWEST = 3  # timed configs that a source needs
MODELLED = 200


@dataclass(frozen=True, eq=False)
class Observations:
    """Configs that were tried elsewhere. Lower times are better, and a failure has None."""

    configs: Sequence[Config]
    times: Sequence[float | None]


def ranks(times: Array) -> Array:
    """Each time's rank.

    From near 1 for the fastest to near 0 for failures, which are infinite. Blind to outliers.
    """
    ordered, slack = np.sort(times), np.abs(np.nan_to_num(times, posinf=0)) * (NOISE - 1)
    before = sum(np.searchsorted(ordered, mark) for mark in (times - slack, times))
    up_to = sum(np.searchsorted(ordered, mark, "right") for mark in (times, times + slack))
    return 1 - np.add(before, up_to) / (4 * len(times))


def standard(y: Array) -> Array:
    """The values, shifted and scaled to a mean of 0 and a deviation of 1."""
    return (y - y.mean()) / (y.std() or 1) if len(y) else y


def digest(times: Array, most: int, rng: random.Random) -> list[int]:
    """The places of `most` times to model: half are the best, and half a sample of the others."""
    order = np.argsort(times, kind="stable").tolist()
    if len(order) <= most:
        return order
    return order[: most // 2] + rng.sample(order[most // 2 :], most // 2)


class TransferPrior:
    """Scores configs from 0 to 1 by a source: by its own time where it has one, else by a model."""

    def __init__(self, source: Observations, space: Domain, encoding: Encoding) -> None:
        self._encoding, self._model = encoding, Surrogate(encoding.width, encoding.kinds)
        best: dict[Key, float] = {}
        for config, time in zip(source.configs, source.times, strict=True):
            key = encoding.key(config)
            best[key] = min(best.get(key, math.inf), math.inf if time is None else time)
        for place, options in enumerate(space.values().values()):
            # A word that this space lacks, such as another template, makes a config foreign.
            if odd := {v for v in {key[place] for key in best} if isinstance(v, str)} - {*options}:
                best = {key: time for key, time in best.items() if key[place] not in odd}
        self._keys, self._times = list(best), np.array(list(best.values()))
        self.usable = np.isfinite(self._times).sum() >= FEWEST and len(set(best.values())) > 1
        self._scores: dict[Key, float] = {}
        if self.usable:
            # Only what came near the best elsewhere says much about the best here.
            scores, least = ranks(self._times) ** 4, self._times.min()
            scores += 3 * (least / self._times) ** 2 if least > 0 else 0
            self._scores = dict(zip(best, (scores / scores.max()).tolist(), strict=True))

    def best(self, count: int) -> list[Config]:
        """The source's fastest configs."""
        keys = (self._keys[place] for place in np.argsort(self._times, kind="stable")[:count])
        pairs = (zip(self._encoding.names, key, strict=True) for key in keys)
        return [{name: value for name, value in each if value is not None} for each in pairs]

    def scores(self, keys: Sequence[Key], x: Array) -> Array:
        """The score of each config. `x` holds the encoded `keys`."""
        scores = np.array([self._scores.get(key, math.nan) for key in keys])
        if (unknown := np.isnan(scores)).any():
            scores[unknown] = self._predict(x[unknown])
        return scores

    @cached_property
    def _predict(self) -> Callable[[Array], Array]:
        keys = [self._keys[place] for place in digest(self._times, MODELLED, random.Random(0))]
        x, y = self._encoding.matrix(keys), np.array([*map(self._scores.get, keys)])
        self._model.fit(x, standard(y))
        deviation = self._model.predictor(x, y - y.mean())
        return lambda candidates: y.mean() + deviation(candidates)
