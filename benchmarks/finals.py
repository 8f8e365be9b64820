"""How far a sweep's winners are from the best configs that it tried, on this CPU.

python benchmarks/finals.py [--seeds N]

After each sweep of the example `mlp`, its trials are timed again in turns, for far longer.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from rigs import examples

import tilefarm
from tilefarm.results.store import Store
from tilefarm.tuner import records
from tilefarm.tuner.tuning import drift, finals
from tilefarm.workers.checking import case
from tilefarm.workers.devices import cpu
from tilefarm.workers.timing import sampling

NEAR = 3  # A trial that seemed this many times as slow as the fastest is not timed again.


def excesses(store: Store) -> Iterator[dict[str, float]]:
    """For each study, times over that of its best trial."""
    (program,) = records.programs(store).values()
    for study, site in zip(store.studies(), program.sites, strict=True):
        trials, limit_us = store.trials(study.key), NEAR * store.standing(study.key)[1]
        near = [t for t in trials if t.time_us and (t.baseline or t.time_us < limit_us)]
        memory = cpu.Memory(case.cases(site.dispatch, site.calls[0].launch({}))[0])
        kernels = [cpu.CpuKernel(records.kernel(store, trial), memory) for trial in near]
        timers = [partial(kernel.time, cold=False) for kernel in kernels]
        logs = np.log(sampling.interleave(timers, 100, 1e7))
        times = pd.Series(np.median(logs - np.median(logs, 0), 1), [t.trial for t in near])
        times = np.exp(times - times.min())
        leaders = finals.finalists(trials, drift.timed_next(store.events()))
        final = store.final(study.key)
        fewer = finals.decide(store.baseline(study.key), leaders, final.samples_us, "")
        yield {
            "the search's fastest": times[store.standing(study.key)[2]],
            "finals of the leaders alone": times[fewer.trial],
            "the winner": times[final.trial],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    rows = []
    for seed in range(100, 100 + parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as folder:
            sweep = examples.sweep("mlp") | {"search": {"seed": seed}}
            with Store(tilefarm.run(sweep, Path(folder, "run"), progress=False)) as store:
                rows += excesses(store)
    print(f"{len(rows)} studies:", pd.DataFrame(rows).agg(["mean", "max"]).round(3), sep="\n")


if __name__ == "__main__":
    main()
