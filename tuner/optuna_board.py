"""A run's studies in optuna-dashboard. It gets a copy in memory, so it cannot change the run."""

import contextlib
import os
from pathlib import Path
from wsgiref.types import WSGIApplication

import optuna
import optuna_dashboard

from tilefarm.results.store import Store
from tilefarm.tuner import search


def application(folder: str | os.PathLike[str]) -> WSGIApplication:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = optuna.storages.InMemoryStorage()
    with contextlib.closing(Store(Path(folder))) as store:
        for study in store.studies():
            name = f"{study.dispatch}, {study.size}, {study.target}, {study.card}"
            name += " (replayed)" * study.replayed
            rebuilt = search.rebuild(name, study.choices, store.trials(study.key))[0]
            copy = storage.create_new_study(rebuilt.directions, name)
            for trial in rebuilt.get_trials(deepcopy=False):
                storage.create_new_trial(copy, trial)
    return optuna_dashboard.wsgi(storage)
