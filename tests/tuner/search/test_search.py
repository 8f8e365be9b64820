import json
import math
import random

import optuna
import pytest

from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.grid import Grid
from tilefarm.codegen.space import Family, Space, key_of
from tilefarm.errors import InputError
from tilefarm.results.store import Trial
from tilefarm.tuner.search.ask_tell import Search
from tilefarm.tuner.search.bayes_opt import BayesianOptimizer
from tilefarm.tuner.search.sampler_names import sampler_for
from tilefarm.tuner.search.transfer import Observations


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


def drive(search, count, time=cost, at_once=1):
    found = []
    while len(found) < count and (batch := [c for _ in range(at_once) if (c := search.ask())]):
        for config in batch:
            search.tell(config, time(config))
        found += batch
    return found


def explore(count, sampler=None, stored=(), at_once=1, seed=0, **overrides):
    search = Search(Space([Bowl()], Launch(), overrides), stored, seed, sampler)
    return drive(search, count, at_once=at_once)


def as_stored(configs, baseline=False):
    """The store sorts a config's keys."""
    return [
        Trial("s", json.loads(key_of(config)), "native", baseline, "ok", 0, time_us=cost(config))
        for config in configs
    ]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "sampler", [None, "tpe", "RandomSampler", "exhaustive", optuna.samplers.BruteForceSampler]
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
    second = explore(20, stored=as_stored(first), kind=["b"], x=[2, 16, 24])
    assert first[0] == {"template": "bowl", "x": 2, "y": 1, "z": 512, "kind": "a"}
    assert len({key_of(config) for config in first + second}) == 40


@pytest.mark.parametrize("overrides", [{"x": [0]}, {"x": [True]}, {"x": ["8"]}, {"kind": ["d"]}])
def test_values_of_the_wrong_kind_are_refused(overrides):
    with pytest.raises(InputError, match="takes"):
        Space([Bowl()], Launch(), overrides)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "sampler", ["default", "random", "exhaustive", "tpe", "bruteforce", "nsgaii", "nsgaiii"]
)
def test_each_sampler_goes_on_after_a_resume_until_all_is_tried(sampler):
    small = {"x": [8, 512], "y": [2, 4], "z": [2], "kind": ["a", "b", "c"]}
    first = explore(4, sampler, **small)
    rest = explore(100, sampler, as_stored(first), **small)
    assert len(first + rest) == len({key_of(config) for config in first + rest}) == 9


def test_an_unknown_sampler_is_refused_with_a_hint():
    with pytest.raises(InputError, match="Did you mean 'exhaustive'"):
        sampler_for("exhaustiv", 0)


SIZES = {name: [2**i for i in range(8)] for name in "xyz"} | {"kind": ["a", "b", "c"]}


def test_a_baseline_with_a_config_is_not_proposed_again():
    values = {"x": [16], "y": [4, 0.5], "z": [32], "kind": ["b", True]}
    baseline = {name: options[0] for name, options in values.items()}
    found = drive(Search(Grid(values), as_stored([baseline], baseline=True), 0, None), 9)
    assert len(found) == 3
    assert baseline not in found


def test_the_sampler_proposes_what_the_guide_that_is_benchmarked_does():
    through_optuna = drive(Search(Grid(SIZES), [], 5, None), 21, at_once=3)
    assert through_optuna == drive(BayesianOptimizer(Grid(SIZES), 5), 21, at_once=3)


def test_it_learns_where_configs_fail():
    def time(config):
        return None if config["x"] > 8 else cost(config)

    found = drive(Search(Grid(SIZES), [], 0, None), 40, time)
    assert sum(time(config) is None for config in found[10:]) < 8  # Random search has 15.
    assert min(filter(None, map(time, found))) == 11


def test_it_goes_on_while_everything_fails():
    assert len(set(map(key_of, drive(Search(Grid(SIZES), [], 0, None), 30, lambda _: None)))) == 30


def test_it_nears_the_best_of_a_trillion_points_through_noise_with_8_in_flight():
    values = {f"p{i}": range(1, 11) for i in range(12)}
    space, rng = Grid(values, [(["p0", "p1"], lambda c: c["p0"] + c["p1"] <= 9)]), random.Random(0)

    def excess(config):
        return sum(math.log2(config[f"p{i}"] / 4) ** 2 for i in range(5))

    found = drive(Search(space, [], 0, None), 96, lambda c: (5 + excess(c)) * rng.gauss(1, 0.02), 8)
    assert all(config in space for config in found)
    assert min(map(excess, found)) < 0.5  # One random config in 250 is so good.


def test_a_feature_reveals_what_the_parameters_hide():
    def hidden(config):
        return (config["a"] * 37 + config["b"] * 61) % 997

    values = {"a": range(40), "b": range(40)}
    space = Grid(values, features=lambda config: {"hidden": hidden(config)})
    found = drive(Search(space, [], 0, None), 20, lambda config: 100 + hidden(config))
    assert min(map(hidden, found)) <= 2


def history_of(time, count=None):
    configs = list(Grid(SIZES).shuffled(random.Random(0)))[:count]
    return Observations(configs, [time(config) for config in configs])


@pytest.mark.parametrize("known", [None, 80])
def test_history_from_a_like_problem_leads_to_the_best_at_once(known):
    sources = [history_of(lambda config: 7 * cost(config | {"y": config["y"] / 2}), known)]
    found = drive(Search(Grid(SIZES), [], 0, None, lambda: sources), 12)
    assert cost(found[0]) <= 13
    assert min(map(cost, found)) == 10


def test_it_recovers_from_history_that_is_the_wrong_way_round():
    sources = [history_of(lambda config: 1 / cost(config))]
    found = drive(Search(Grid(SIZES), [], 0, None, lambda: sources), 35)
    assert cost(found[0]) > 50
    assert min(map(cost, found)) == 10


def test_history_that_comes_late_is_taken_in():
    def needle(config):
        return 1 if config == {"x": 2, "y": 64, "z": 8, "kind": "c"} else cost(config)

    sources = []
    search = Search(Grid(SIZES), [], 0, None, lambda: sources)
    assert min(map(needle, drive(search, 10, needle))) > 1
    sources.append(history_of(needle))
    assert min(map(needle, drive(search, 10, needle))) == 1
