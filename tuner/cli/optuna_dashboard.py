"""A run's studies in optuna-dashboard. It gets a copy in memory, so it cannot change the run."""

from wsgiref.types import WSGIApplication

import optuna
import optuna_dashboard

from tilefarm.results.store import Store, StrPath
from tilefarm.tuner.search import optuna_study


def application(folder: StrPath) -> WSGIApplication:
    """The WSGI application of optuna-dashboard, with the run's studies as they are now."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = optuna.storages.InMemoryStorage()
    with Store(folder) as store:
        for study in store.studies():
            name = ", ".join(study.names.values())
            if study.replayed:
                name += " (replayed)"
            rebuilt = optuna_study.rebuild(name, study.choices, store.trials(study.key))[0]
            copy = storage.create_new_study(rebuilt.directions, name)
            for trial in rebuilt.get_trials(deepcopy=False):
                storage.create_new_trial(copy, trial)
    return optuna_dashboard.wsgi(storage)
