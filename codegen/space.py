"""The search space of a dispatch: its generators' families of configs, as a sweep narrows them."""

import itertools
import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.domain import (
    Choices,
    Config,
    Domain,
    Setting,
    digits,
    key_of,
    permutation,
    variations,
)
from tilefarm.errors import InputError

Guess = Mapping[str, Any]

LARGEST_SETTING = 1 << 20
# A family gets this many random draws for promising configs. It counts as used up once this many
# in a row do not fit.
LISTED = 50_000
UNPROMISING_COST = 20
REMEMBERED = 500


class Family(ABC):
    """The configs of one template. A config names its family under the key `template`."""

    name: str
    cost = 1.0  # of a trial, beside one of the `native` generator's

    @abstractmethod
    def choices(self) -> Choices:
        """Each parameter's default values. Users may put other values of the same type."""

    def parameters(self) -> Choices:
        """Those of `choices` that are the family's own, and not the back end's."""
        return self.choices()

    @abstractmethod
    def fits(self, config: Config) -> bool:
        """Whether the config gives a correct kernel within the chip's limits, at every size."""

    @abstractmethod
    def promising(self, config: Config, launch: Launch) -> bool:
        """Whether the config fits, and does not plainly waste the device at this size."""

    @abstractmethod
    def starts(self, launch: Launch) -> list[Guess]:
        """Good guesses, the best first. A parameter left out takes its first value."""

    def features(self, config: Config, launch: Launch) -> Mapping[str, float]:
        """Figures of a config that fits, known without building it: the threads in a workgroup,
        the bytes loaded per output. The search scales them, and finds out which ones matter."""
        return {}


class Space(Domain):
    """The configs of several families, as one space to search at one launch."""

    def __init__(
        self,
        families: Sequence[Family],
        launch: Launch,
        overrides: Mapping[str, Sequence[Setting]] | None = None,
    ) -> None:
        """`overrides` replaces the values of each parameter that it names, where there is one."""
        given = overrides or {}
        self.launch = launch
        self._verdicts: dict[tuple[tuple[str, Setting], ...], bool] = {}
        self.families = {f.name: f for f in families if f.name in given.get("template", [f.name])}
        self.choices: dict[str, Choices] = {
            name: {
                parameter: _checked(parameter, given.get(parameter, usual), usual)
                for parameter, usual in family.choices().items()
            }
            for name, family in self.families.items()
        }

    @property
    def points(self) -> int:
        """How many configs there are before the chip's limits apply."""
        return sum(math.prod(map(len, choices.values())) for choices in self.choices.values())

    def values(self) -> dict[str, list[Setting]]:
        """Every value that each parameter takes, in any family."""
        found: dict[str, list[Setting]] = {"template": list(self.choices)}
        for choices in self.choices.values():
            for parameter, values in choices.items():
                found[parameter] = list(dict.fromkeys([*found.get(parameter, []), *values]))
        return found

    def __contains__(self, config: Config) -> bool:
        name = str(config.get("template"))
        if name not in self.choices or set(config) != {"template", *self.choices[name]}:
            return False
        listed = all(config[p] in values for p, values in self.choices[name].items())
        return listed and self.families[name].fits(config)

    def promising(self, config: Config) -> bool:
        """See `Family.promising`.

        Recent answers are kept, for a search asks about the same neighbours again and again.
        """
        if (key := tuple(config.items())) not in self._verdicts:
            if len(self._verdicts) == REMEMBERED:
                self._verdicts.clear()
            family = self.families[str(config["template"])]
            self._verdicts[key] = family.promising(config, self.launch)
        return self._verdicts[key]

    def starts(self) -> list[Config]:
        """The families' guesses in turn, each moved to the nearest values that the space has."""
        guesses = (
            [self._nearest(name, guess) for guess in family.starts(self.launch)]
            for name, family in self.families.items()
        )
        ordered = itertools.chain.from_iterable(itertools.zip_longest(*guesses))
        return list({key_of(c): c for c in ordered if c and self.promising(c)}.values())

    def neighbours(self, config: Config, far: bool = False) -> list[Config]:
        """The promising configs that differ from `config` in one parameter."""
        choices = self.choices[str(config["template"])]
        return list(filter(self.promising, variations(config, choices, far)))

    def assemble(self, choose: Callable[[str], Setting]) -> Config:
        name = choose("template")
        return {"template": name, **{p: choose(p) for p in self.choices.get(str(name), ())}}

    def features(self, config: Config) -> Mapping[str, float]:
        return self.families[str(config["template"])].features(config, self.launch)

    def cost(self, config: Config) -> float:
        usual = self.families[str(config["template"])].cost
        return usual if self.promising(config) else usual * UNPROMISING_COST

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Distinct configs that fit, in random order. The promising ones come first."""
        seen: set[str] = set()
        for wanted, whole in ((self.promising, False), (self.__contains__, True)):
            streams = [self._draws(name, rng, wanted, whole) for name in self.choices]
            for config in itertools.chain.from_iterable(itertools.zip_longest(*streams)):
                if config and (key := key_of(config)) not in seen:
                    seen.add(key)
                    yield config

    def _draws(
        self, name: str, rng: random.Random, wanted: Callable[[Config], bool], whole: bool
    ) -> Iterator[Config]:
        """One family's `wanted` configs in random order: of all with `whole`, else of a sample."""
        choices, misses = self.choices[name], 0
        points = math.prod(map(len, choices.values()))
        order = (
            permutation(points, rng) if whole else rng.sample(range(points), min(points, LISTED))
        )
        for point in order:
            config: Config = {"template": name}
            config.update(zip(choices, digits(point, choices.values()), strict=True))
            misses = 0 if wanted(config) else misses + 1
            if not misses:
                yield config
            elif misses == LISTED:
                return

    def _nearest(self, name: str, guess: Guess) -> Config:
        """The config whose values are, of those in the space, the nearest to a guess."""
        config: Config = {"template": name}
        for parameter, values in self.choices[name].items():
            wish = guess.get(parameter, values[0])
            gaps = [v != wish if isinstance(v, str) else abs(v - int(wish)) for v in values]
            config[parameter] = values[gaps.index(min(gaps))]
        return config


def _checked(name: str, values: Sequence[Setting], usual: Sequence[Setting]) -> tuple[Setting, ...]:
    """A user's values for a parameter, without repeats. They must be of its usual kind."""
    kind = type(usual[0])
    least = 0 if 0 in usual else 1
    for value in values:
        if kind is int:
            if type(value) is not int or not least <= value <= LARGEST_SETTING:
                limits = f"whole numbers from {least} to {LARGEST_SETTING}"
                raise InputError(f"{name} takes {limits}, not {json.dumps(value)}")
        elif type(value) is not kind or (kind is str and value not in usual):
            options = "true or false" if kind is bool else ", ".join(map(str, usual))
            raise InputError(f"{name} takes {options}, not {json.dumps(value)}")
    return tuple(dict.fromkeys(values) if kind is str else sorted(set(values)))
