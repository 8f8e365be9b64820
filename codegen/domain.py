"""Configs, and what a search needs to know of a space of them."""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
Setting = int | float | str | bool
Config = dict[str, Setting]
Choices = dict[str, tuple[Setting, ...]]


def key_of(config: Mapping[str, Setting]) -> str:
    """A config as text that does not depend on the order of its parameters."""
    return json.dumps(config, sort_keys=True)


def permutation(count: int, rng: random.Random) -> Iterator[int]:
    """The numbers below `count` in random order. Time and memory go only to those taken."""
    moved: dict[int, int] = {}
    for left in range(count, 0, -1):
        here = rng.randrange(left)
        yield moved.get(here, here)
        moved[here] = moved.pop(left - 1, left - 1)


def digits(number: int, columns: Iterable[Sequence[T]]) -> list[T]:
    """The choice from each column that has this number among all. The first changes fastest."""
    chosen = []
    for column in columns:
        number, position = divmod(number, len(column))
        chosen.append(column[position])
    return chosen


def variations(config: Config, choices: Choices, far: bool) -> Iterator[Config]:
    """`config` with one parameter moved by a step. With `far`, also by 2, 3, 4, 8, 16... steps."""
    for parameter, values in choices.items():
        here = values.index(config[parameter])
        steps: Iterable[int] = [1]
        if isinstance(values[0], str):
            steps = range(1, len(values))
        elif far:
            steps = sorted({3, *(1 << i for i in range(len(values).bit_length()))})
        for there in (here + sign * step for step in steps for sign in (-1, 1)):
            if 0 <= there < len(values):
                yield {**config, parameter: values[there]}


class Domain(ABC):
    """All that a search knows of a space."""

    @property
    @abstractmethod
    def points(self) -> int:
        """How many configs there are before any limit or constraint applies."""

    @abstractmethod
    def values(self) -> dict[str, list[Setting]]:
        """Every value that each parameter takes."""

    @abstractmethod
    def __contains__(self, config: Config) -> bool:
        """Whether the config is valid."""

    @abstractmethod
    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """The valid configs, once each, in random order. The first come without listing all."""

    @abstractmethod
    def neighbours(self, config: Config, far: bool = False) -> list[Config]:
        """Valid configs that differ in one parameter from `config`, which is valid."""

    def assemble(self, choose: Callable[[str], Setting]) -> Config:
        """A config, valid or not, made by asking for each parameter that applies to it."""
        return {name: choose(name) for name in self.values()}

    def listed(self, most: int) -> Sequence[Config] | None:
        """Every valid config, if they are cheap to list and number `most` or fewer."""
        return None

    def starts(self) -> list[Config]:
        """Good guesses, the best first."""
        return []

    def features(self, config: Config) -> Mapping[str, float]:
        """What is known of a valid config without running it, and may bear on its time."""
        return {}

    def cost(self, config: Config) -> float:
        """The search divides a config's expected gain by this."""
        return 1.0
