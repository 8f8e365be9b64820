"""The sampler in Optuna studies that are not tilefarm's."""

import math
import pickle

import optuna
import pytest
from optuna.testing.pytest_samplers import BasicSamplerTestCase, SingleOnlySamplerTestCase

import tilefarm
from tilefarm.tuner.search.bayes_opt import BayesianOptimizer

optuna.logging.set_verbosity(optuna.logging.WARNING)


class TestOptunasOwnContract(BasicSamplerTestCase, SingleOnlySamplerTestCase):
    @pytest.fixture
    def sampler(self):
        return lambda: tilefarm.Sampler(seed=0)


def branching(trial):
    if trial.suggest_categorical("kind", ["flat", "bowl", None]) != "bowl":
        return -3 - trial.suggest_int("n", 0, 5)
    rate, shift = trial.suggest_float("rate", 1e-5, 1, log=True), trial.suggest_float("x", -4, 4)
    return -abs(math.log10(rate) + 3) - abs(shift - 1)


def test_it_learns_a_conditional_space_and_maximises_over_floats():
    study = optuna.create_study(sampler=tilefarm.Sampler(seed=0), direction="maximize")
    study.optimize(branching, 45)
    assert study.best_value > -0.35  # Random search needs 490 trials on average.
    late = [tuple(trial.params.items()) for trial in study.trials[12:]]
    assert len(set(late)) == len(late)


def product(trial):
    return trial.suggest_int("a", 1, 4) * trial.suggest_int("b", 1, 4)


def test_two_samplers_share_a_study_and_stop_it_when_its_valid_configs_are_spent():
    def fits(config):
        return config["a"] + config["b"] <= 5

    grid = tilefarm.Grid({"a": range(1, 5), "b": range(1, 5)}, [("ab", fits)])
    storage = optuna.storages.InMemoryStorage()
    one, other = (
        optuna.create_study(
            study_name="s", storage=storage, sampler=tilefarm.Sampler(grid, 0), load_if_exists=True
        )
        for _ in range(2)
    )
    one.enqueue_trial({"a": 2, "b": 2})
    one.optimize(product, 3)
    product(one.ask())  # It is still running.
    other.optimize(product, 50, n_jobs=1)
    tried = [trial.params for trial in other.trials]
    assert len(tried) == len({(config["a"], config["b"]) for config in tried}) == 10
    assert all(map(fits, tried))


def test_it_takes_earlier_studies_as_history_and_survives_pickling():
    def bowl(trial):
        return 1 + (trial.suggest_int("a", 1, 30) - 21) ** 2

    earlier = optuna.create_study(sampler=tilefarm.Sampler(seed=0))
    earlier.optimize(bowl, 20)
    study = optuna.create_study(sampler=tilefarm.Sampler(seed=1, history=[earlier]))
    study.optimize(bowl, 1)
    study = pickle.loads(pickle.dumps(study))
    study.optimize(bowl, 1)
    assert abs(study.best_params["a"] - 21) <= 1


def test_with_64_trials_in_flight_and_spare_picks_it_comes_near_the_best_of_262144():
    optimizer, tried = (
        BayesianOptimizer(tilefarm.Grid({name: range(8) for name in "abcdef"}), 0),
        [],
    )
    while len(tried) < 300:
        config = optimizer.ask(spare=15)
        tried.append((config, 20 + sum((value - 3) ** 2 for value in config.values())))
        if len(tried) >= 64:
            optimizer.tell(*tried[-64])
    assert len({tuple(config.values()) for config, _ in tried}) == 300
    assert min(time for _, time in tried) <= 22
