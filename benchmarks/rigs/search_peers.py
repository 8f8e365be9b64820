"""Other tuners' searches on a recorded space. Invalid and repeated proposals cost them nothing."""

import contextlib
import functools
import io
import math
import random
import warnings
from typing import Any
from unittest import mock

import numpy as np
import optuna

from rigs.search_record import Record

STRATEGIES = ("genetic_algorithm", "pso", "diff_evo", "dual_annealing", "hybrid_vndx", "bayes_opt")
PROPOSALS = 3  # at most, for each trial of TPE's budget


def tpe(record: Record, seed: int, length: int) -> list[int]:
    """A parameter is an index into its sorted values, or a category if it has two."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    run, values = dict[int, None](), record.table.values()
    for _ in range(PROPOSALS * length):
        trial = study.ask()
        key = tuple(
            options[trial.suggest_int(name, 0, len(options) - 1)]
            if len(options) > 2
            else trial.suggest_categorical(name, options)
            for name, options in values.items()
        )
        row = record.rows.get(key)
        study.tell(trial, math.inf if row is None else record.times[row])
        if row is not None:
            run[row] = None
        if len(run) == length or row == record.times.argmin():
            break
    return list(run)


@functools.cache
def _cache(record: Record) -> dict[str, dict[str, Any]]:
    from kernel_tuner.util import RuntimeFailedConfig

    costs = dict.fromkeys(("compile_time", "verification_time", "benchmark_time"), 0)
    return {
        ",".join(map(str, config.values())): config
        | costs
        | ({"time": time_us / 1000} if time_us else {"__error__": RuntimeFailedConfig()})
        for config, _, time_us in record.space.rows
    }


class _Found(BaseException):
    """Nothing can improve on the optimum, so the run ends there."""


def tuner(strategy: str, record: Record, seed: int, length: int) -> list[int]:
    """Kernel Tuner in simulation mode, with its default options and the space's constraints.

    It gets its cache from memory, which spares each run the reading of a file.
    """
    import kernel_tuner
    from constraint import FunctionConstraint

    run, rows = dict[int, None](), dict(zip(_cache(record), range(len(record.times)), strict=True))

    class Watched(dict):
        def __getitem__(self, key: str) -> Any:
            run[rows[key]] = None
            if rows[key] == record.times.argmin():
                raise _Found
            return super().__getitem__(key)

    random.seed(seed)
    np.random.seed(seed)
    with (
        mock.patch("kernel_tuner.util.process_cache", return_value=Watched(_cache(record))),
        mock.patch("kernel_tuner.util.close_cache"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_Found),
        warnings.catch_warnings(action="ignore"),
    ):
        kernel_tuner.tune_kernel(
            "kernel",
            "__global__ void kernel() {}",
            1,
            [],
            record.table.values(),
            restrictions=[FunctionConstraint(lambda *key: key in record.rows)],
            strategy=strategy,
            strategy_options={"max_fevals": length},
            cache="in-memory.json",
            simulation_mode=True,
            quiet=True,
        )
    return list(run)[:length]
