"""The configs among which the default search chooses, with their features."""

import itertools
import random
from collections.abc import Container, Iterable, Sequence

import numpy as np

from tilefarm.codegen.domain import Config, Domain
from tilefarm.tuner.search.encoding import Encoding, Key, Scales
from tilefarm.tuner.search.gp import ADVICE, SCALE, Array, Kind
from tilefarm.tuner.search.transfer import Observations, TransferPrior

LISTED, POOL = 20_000, 1000
BORROWED = 20  # of each source's best configs


class Candidates:
    """The configs that the model scores.

    All of a small space. Of a large one, a random pool and whatever is added to it.

    A row of `x` has a config's parameters, then its generator's features, then each source's score.
    One that has been tried keeps its row until `renew`, and is no longer `open`.
    """

    def __init__(
        self, space: Domain, encoding: Encoding, tried: Container[Key], rng: random.Random
    ) -> None:
        self._space, self._encoding, self._tried = space, encoding, tried
        listed = space.listed(LISTED)
        self.whole = listed is not None
        self._stream = iter(()) if self.whole else space.shuffled(rng)
        first = self._unknown(listed or itertools.islice(self._stream, POOL), ())
        self._scales = Scales([space.features(config) for config in list(first.values())[::4]])
        self._sources: dict[Observations, TransferPrior] = {}
        self.advice: list[TransferPrior] = []
        self.configs: list[Config] = []
        self._places: dict[Key, int] = {}
        self._pool, self._visited = set(first), set[Key]()
        self.x, self.cost, self.open = self.rows([]), np.zeros(0), np.zeros(0, bool)
        self._append(first)

    @property
    def kinds(self) -> list[Kind]:
        """The prior of each column of `x`."""
        return self._encoding.kinds + [SCALE] * self._scales.width + [ADVICE] * len(self.advice)

    def scores(self, x: Array) -> Array:
        """The columns of `x` that hold the earlier searches' scores."""
        return x[:, x.shape[1] - len(self.advice) :]

    def rows(self, configs: Sequence[Config], keys: Sequence[Key] = ()) -> Array:
        """The configs as rows of `x`. Without `keys`, they may be from outside the space."""
        sure, keys = bool(keys), keys or list(map(self._encoding.key, configs))
        blocks = [own := self._encoding.matrix(keys)]
        if self._scales.width:
            known = [self._space.features(c) if sure or c in self._space else {} for c in configs]
            blocks.append(self._scales.matrix(known))
        return np.column_stack([*blocks, *(advice.scores(keys, own) for advice in self.advice)])

    def _unknown(self, configs: Iterable[Config], held: Container[Key]) -> dict[Key, Config]:
        """The configs that have not been tried and are not among `held`, by their keys."""
        keyed = ((self._encoding.key(config), config) for config in configs)
        return {key: config for key, config in keyed if key not in self._tried and key not in held}

    def _append(self, configs: dict[Key, Config]) -> None:
        if configs:
            self._places.update(zip(configs, itertools.count(len(self.configs))))
            self.configs += configs.values()
            self.x = np.vstack([self.x, self.rows(list(configs.values()), list(configs))])
            self.cost = np.append(self.cost, list(map(self._space.cost, configs.values())))
            self.open = np.append(self.open, np.ones(len(configs), bool))

    def close(self, key: Key) -> Array | None:
        """Take a config out of the choice. Gives its row, if it has one."""
        if (place := self._places.get(key)) is None:
            return None
        self.open[place] = False
        return self.x[place]

    def beside(self, config: Config) -> dict[str, list[int]]:
        """The places of a config's open neighbours, by the parameter in which they differ."""
        found: dict[str, list[int]] = {}
        if config not in self._space:
            return found
        for near in self._space.neighbours(config, far=True):
            place = self._places.get(self._encoding.key(near))
            if place is not None and self.open[place]:
                name = next(name for name in config if near.get(name) != config[name])
                found.setdefault(name, []).append(place)
        return found

    def surround(self, config: Config) -> bool:
        """Add a config's neighbours. False if that has been done, or there is no need."""
        if self.whole or (key := self._encoding.key(config)) in self._visited:
            return False
        self._visited.add(key)
        if config in self._space:
            self._append(self._unknown(self._space.neighbours(config, far=True), self._places))
        return True

    def renew(self, favourites: Array | None) -> None:
        """Fill the pool up again. Of the other candidates, only `favourites` stay, if given."""
        if self.whole:
            return
        wanted = self.open.copy()
        if favourites is not None:
            pooled = np.array([key in self._pool for key in self._places], bool)
            wanted &= pooled | np.isin(np.arange(len(wanted)), favourites)
            self._visited.clear()
        self._places = dict(zip(itertools.compress(self._places, wanted), itertools.count()))
        self.configs = list(itertools.compress(self.configs, wanted))
        self.x, self.cost, self.open = self.x[wanted], self.cost[wanted], self.open[wanted]
        self._pool &= self._places.keys()
        untried = (c for c in self._stream if self._encoding.key(c) not in self._tried)
        fresh = self._unknown(itertools.islice(untried, POOL - len(self._pool)), ())
        self._pool |= fresh.keys()
        self._append(self._unknown(fresh.values(), self._places))

    def consult(self, sources: Sequence[Observations]) -> None:
        """Take the last columns from these sources, and add their best configs."""
        if list(sources) == list(self._sources):
            return
        held = dict(zip(self.advice, self.scores(self.x).T, strict=True))
        fixed = self.x[:, : self.x.shape[1] - len(self.advice)]
        self._sources = {
            source: self._sources.get(source) or TransferPrior(source, self._space, self._encoding)
            for source in sources
        }
        self.advice = [advice for advice in self._sources.values() if advice.usable]
        keys, own = list(self._places), fixed[:, : self._encoding.width]
        columns = (held[a] if a in held else a.scores(keys, own) for a in self.advice)
        self.x = np.column_stack([fixed, *columns])
        best = (config for advice in self.advice for config in advice.best(BORROWED))
        valid = [] if self.whole else [config for config in best if config in self._space]
        self._append(self._unknown(valid, self._places))
