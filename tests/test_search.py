import math

import optuna
import pytest

from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.space import Family, Space, key_of
from tilefarm.errors import InputError
from tilefarm.results.store import Trial
from tilefarm.tuner.search import Search


class Bowl(Family):
    """The best config that fits is x=16, y=4, z=32, kind=b."""

    name = "bowl"

    def choices(self):
        return {**dict.fromkeys("xyz", tuple(2**i for i in range(10))), "kind": ("a", "b", "c")}

    def fits(self, config):
        return config["x"] * config["y"] <= 1024

    def promising(self, config, launch):
        return config["z"] > 1 and self.fits(config)

    def starts(self, launch):
        return [{"x": 3, "z": 500}]


def cost(config):
    bowl = sum(
        math.log2(config[name] / best) ** 2 for name, best in zip("xyz", (16, 4, 32), strict=True)
    )
    return 10 + bowl + 3 * (config["kind"] != "b")


def explore(count, sampler=None, stored=(), at_once=1, seed=0, **overrides):
    search, found = Search(Space([Bowl()], Launch(), overrides), stored, seed, sampler), []
    while len(found) < count and (batch := [c for _ in range(at_once) if (c := search.ask())]):
        for config in batch:
            search.tell(config, cost(config))
        found += batch
    return found


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "sampler", [None, "tpe", "RandomSampler", optuna.samplers.BruteForceSampler]
)
def test_a_small_space_is_covered_once_and_then_ends(sampler):
    sampler = sampler() if isinstance(sampler, type) else sampler
    found = explore(100, sampler, at_once=4, x=[8, 512], y=[1, 2, 4], z=[1, 2], kind=["a", "b"])
    assert len(found) == len({key_of(config) for config in found}) == 20
    assert all(map(Bowl().fits, found))


@pytest.mark.parametrize("at_once", [1, 4])
def test_the_default_sampler_finds_the_best_of_2000_configs_in_48_trials(at_once):
    best = [min(map(cost, explore(48, at_once=at_once, seed=seed))) for seed in range(3)]
    assert sorted(best)[1] == 10


def test_a_space_with_no_template_left_proposes_nothing():
    assert explore(5, template=["other"]) == []


def test_a_resumed_search_repeats_nothing_even_in_a_narrower_space():
    first = explore(20)
    stored = [
        Trial("s", config, "native", False, "ok", 0, time_us=cost(config)) for config in first
    ]
    second = explore(20, stored=stored, kind=["b"], x=[2, 16, 24])
    assert first[0] == {"template": "bowl", "x": 2, "y": 1, "z": 512, "kind": "a"}
    assert len({key_of(config) for config in first + second}) == 40


@pytest.mark.parametrize("overrides", [{"x": [0]}, {"x": [True]}, {"x": ["8"]}, {"kind": ["d"]}])
def test_values_of_the_wrong_kind_are_refused(overrides):
    with pytest.raises(InputError, match="takes"):
        Space([Bowl()], Launch(), overrides)
