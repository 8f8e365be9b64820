"""A search space: the configs that a generator can build for one dispatch on one target."""

import itertools
import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilefarm.codegen.dispatch import Launch
from tilefarm.errors import InputError

Setting = int | str | bool
Config = dict[str, Setting]
Guess = Mapping[str, Any]
Choices = dict[str, tuple[Setting, ...]]

LARGEST_SETTING = 1 << 20
# A family with no more points than this is listed. A larger one gets this many random draws.
LISTED = 50_000


def key_of(config: Mapping[str, Setting]) -> str:
    return json.dumps(config, sort_keys=True)


class Family(ABC):
    """The configs of one template. A config names its family under the key `template`."""

    name: str
    cost = 1.0  # of a trial, beside one of the `native` generator's

    @abstractmethod
    def choices(self) -> Choices:
        """Each parameter's default values. Users may put other values of the same type."""

    @abstractmethod
    def fits(self, config: Config) -> bool:
        """Whether the config gives a correct kernel within the chip's limits, at every size."""

    @abstractmethod
    def promising(self, config: Config, launch: Launch) -> bool:
        """Whether the config fits, and does not plainly waste the device at this size."""

    @abstractmethod
    def starts(self, launch: Launch) -> list[Guess]:
        """Good guesses, the best first. A parameter left out takes its first value."""


class Space:
    def __init__(
        self,
        families: Sequence[Family],
        launch: Launch,
        overrides: Mapping[str, Sequence[Setting]] | None = None,
    ) -> None:
        """`overrides` replaces the values of each parameter that it names, where there is one."""
        given = overrides or {}
        self.launch = launch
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
        return self.families[str(config["template"])].promising(config, self.launch)

    def starts(self) -> list[Config]:
        """The families' guesses in turn, each moved to the nearest values that the space has."""
        guesses = (
            [self._nearest(name, guess) for guess in family.starts(self.launch)]
            for name, family in self.families.items()
        )
        ordered = itertools.chain.from_iterable(itertools.zip_longest(*guesses))
        return list({key_of(c): c for c in ordered if c and self.promising(c)}.values())

    def neighbours(self, config: Config) -> list[Config]:
        """The promising configs that differ from `config` in one parameter, by one step."""
        found = []
        for parameter, values in self.choices[str(config["template"])].items():
            here = values.index(config[parameter])
            near = values if isinstance(values[0], str) else values[max(0, here - 1) : here + 2]
            found += [{**config, parameter: v} for v in near if v != config[parameter]]
        return [c for c in found if self.promising(c)]

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Distinct configs that fit, in random order. The promising ones come first."""
        seen: set[str] = set()
        for wanted in (self.promising, self.__contains__):
            streams = [filter(wanted, self._draws(name, rng)) for name in self.choices]
            for config in itertools.chain.from_iterable(itertools.zip_longest(*streams)):
                if config and key_of(config) not in seen:
                    seen.add(key_of(config))
                    yield config

    def _draws(self, name: str, rng: random.Random) -> Iterator[Config]:
        choices = self.choices[name]
        points = math.prod(map(len, choices.values()))
        for point in rng.sample(range(points), min(points, LISTED)):
            config: Config = {"template": name}
            for parameter, values in choices.items():
                point, position = divmod(point, len(values))
                config[parameter] = values[position]
            yield config

    def _nearest(self, name: str, guess: Guess) -> Config:
        config: Config = {"template": name}
        for parameter, values in self.choices[name].items():
            wish = guess.get(parameter, values[0])
            gaps = [v != wish if isinstance(v, str) else abs(v - int(wish)) for v in values]
            config[parameter] = values[gaps.index(min(gaps))]
        return config


def _checked(name: str, values: Sequence[Setting], usual: Sequence[Setting]) -> tuple[Setting, ...]:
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
