"""The speed table: a search for each row with no Ray or Optuna, and then the winner's rivals.

All rows are searched at once. They share the compilers, and take turns on the card.
"""

import itertools
import json
import os
import pickle
import queue
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from card import device_jobs
from card.rows import DUMPS, launch_of, read_program
from tilefarm.codegen import generators
from tilefarm.codegen.domain import Config, key_of
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.native import peaks
from tilefarm.codegen.space import Space
from tilefarm.errors import TilefarmError
from tilefarm.tuner.search import measured
from tilefarm.workers import jobs
from tilefarm.workers.child import Child, WorkerLost
from tilefarm.workers.devices.base import DeviceInfo
from tilefarm.workers.timing import sampling

LONG_SECONDS, TRIAL_SECONDS = 300, 20
ROUND, FINALISTS = 8, 3
FAULTS = ("wrong_result", "crashed")


def call(child: Child, job: Callable[[], Any], seconds: float = LONG_SECONDS) -> Any:
    return pickle.loads(child.run(pickle.dumps(job), seconds))


def find_card(kind: str) -> DeviceInfo:
    child = Child()
    devices, reasons = call(child, partial(jobs.probe, [kind]))
    child.close()
    if not devices:
        raise SystemExit(f"no {kind} device: {reasons}")
    return devices[0]


@dataclass
class Trial:
    config: Config
    status: str
    time_us: float | None = None
    message: str = ""
    kernel: Kernel | None = None


class Compilers:
    def __init__(self) -> None:
        count = max(1, len(os.sched_getaffinity(0)) - 2)
        self.threads, self._idle = ThreadPoolExecutor(count), queue.Queue[Child]()
        for _ in range(count):
            self._idle.put(Child())

    def build(self, job: Callable[[], Kernel]) -> Kernel | str:
        child = self._idle.get()
        try:
            return call(child, job, TRIAL_SECONDS * 3)
        except (TilefarmError, WorkerLost) as error:
            return str(error)[-300:]
        finally:
            self._idle.put(child)


class Row:
    card = threading.Lock()

    def __init__(self, folder: Path, name: str, size: int, info: DeviceInfo) -> None:
        self.folder, self.name, self.size, self.info = folder, name, size, info
        self.program = read_program(folder / f"{name}.json")
        (self.site,) = self.program.sites
        self.problem = jobs.Problem(self.site.dispatch, launch_of(self.program, size), cold=True)
        families = generators.families(self.site, self.program, with_iree=False)
        self.space = Space(families, self.problem.launch)
        self.child, self.trials = Child(), dict[str, Trial]()
        self.finalists: list[Trial] = []

    def job(
        self, function: Callable[..., Any], *args: object, seconds: float = LONG_SECONDS
    ) -> Any:
        return call(self.child, partial(function, *args, info=self.info), seconds)

    def prepare(self) -> None:
        self.job(device_jobs.prepare, self.problem)
        with self.card:
            self.timer = self.job(device_jobs.calibrate)

    def ranked(self) -> list[Trial]:
        return sorted((t for t in self.trials.values() if t.time_us), key=lambda t: t.time_us or 0)

    def leaders(self, of: Callable[[Config], object]) -> list[Trial]:
        """The fastest trial of each kind."""
        return sorted(
            {of(trial.config): trial for trial in reversed(self.ranked())}.values(),
            key=lambda trial: trial.time_us or 0,
        )

    def screen(self, config: Config, kernel: Kernel | str) -> Trial:
        if isinstance(kernel, str):
            return Trial(config, "compile_error", message=kernel)
        if kernel.resources["spill_bytes"] > jobs.MOST_SPILL_BYTES and config:
            return Trial(config, "invalid", message="it spills")
        best_us = next((trial.time_us for trial in self.ranked()), None)
        try:
            with self.card:
                outcome = self.job(
                    device_jobs.screen, kernel, self.problem, best_us, seconds=TRIAL_SECONDS
                )
        except (TilefarmError, WorkerLost) as error:
            print(self.name, self.size, config, str(error)[-300:], flush=True)
            self.prepare()
            return Trial(config, "crashed", message=str(error)[-300:])
        return Trial(config, outcome.status, device_jobs.median(outcome), outcome.message, kernel)

    def _wanted(self, rng: random.Random, stream: Iterator[Config]) -> Iterator[Config]:
        """The guesses, one random config, and neighbours of the best, and of each template's."""
        near = measured.nearest(self.site.dispatch, self.space, self.info.target, self.info.card)
        yield from [*self.space.starts(), *measured.leads(near, self.space), next(stream, {})]
        parents = self.ranked()[:2] + self.leaders(lambda config: config["template"])[:3]
        lists = [self.space.neighbours(trial.config, far=True) for trial in parents]
        for each in lists:
            each[:] = [config for config in each if key_of(config) not in self.trials]
            rng.shuffle(each)
        yield from itertools.chain.from_iterable(itertools.zip_longest(*lists))
        yield from stream

    def search(self, compilers: Compilers, deadline: float) -> None:
        rng = random.Random(0)
        stream = self.space.shuffled(rng)
        self.prepare()
        while not self.trials or time.monotonic() < deadline:
            new = (c for c in self._wanted(rng, stream) if c and key_of(c) not in self.trials)
            configs = {key_of(config): config for config in itertools.islice(new, ROUND)}
            if not configs:
                break
            builds = (generators.builder(self.site, self.program, c) for c in configs.values())
            kernels = compilers.threads.map(compilers.build, builds)
            for (key, config), kernel in zip(configs.items(), kernels, strict=True):
                self.trials[key] = self.screen(config, kernel)

    def check_finalists(self) -> None:
        """The fastest trials, and each generator's fastest."""
        entrants = [*self.ranked()[:FINALISTS], *self.leaders(generators.name_of)]
        for trial in {key_of(trial.config): trial for trial in entrants}.values():
            try:
                self.job(device_jobs.check, trial.kernel, self.problem)
                self.finalists.append(trial)
            except TilefarmError as error:
                trial.status, trial.time_us, trial.message = "wrong_result", None, str(error)[-300:]

    def result(self, limits: dict[str, float]) -> dict[str, Any]:
        kernels = {str(i): trial.kernel for i, trial in enumerate(self.finalists)}
        samples, blas = self.job(device_jobs.race, kernels, (self.name, self.size), self.problem)
        times = {label: statistics.median(each) for label, each in samples.items()}
        best = min(kernels, key=times.__getitem__)
        row = {"ours_us": times[best], "config": self.finalists[int(best)].config}
        for label in sorted(kernels, key=times.__getitem__):
            generator = generators.name_of(self.finalists[int(label)].config)
            row.setdefault(f"{generator}_us", times[label])
            row.setdefault(f"{generator}_config", self.finalists[int(label)].config)
        for peer in sorted(samples.keys() - kernels.keys()):
            row[f"{peer}_us"] = times[peer]
            row[f"against_{peer}"] = str(sampling.speedup(samples[peer], samples[best]))
        demand = peaks.demand(self.site.dispatch, self.problem.launch, self.info.target)
        stream = "copy" if self.site.dispatch.loads else "fill"
        row[f"share_of_{stream}_probe"] = demand.bytes / times[best] * 1e6 / limits[stream]
        row |= {"tflop_per_s": demand.flops / times[best] / 1e6, "blas": blas, "timer": self.timer}
        return row | {"trials": len(self.trials)}

    def baselines(self) -> dict[str, float | str]:
        """IREE's kernel, and the one dumped from a real model. A hopeless one is timed once."""
        kernels = {"iree_us": self.site.baseline}
        pattern, load = DUMPS.get(self.name, ("none", None))
        for path in self.folder.glob(pattern) if self.info.target.kind == "cuda" else ():
            kernels["dumped_us"] = load(
                path.read_text(), self.info.target.chip, self.problem.launch
            )
        trials = {label: self.screen({}, kernel) for label, kernel in kernels.items() if kernel}
        return {label: trial.time_us or trial.message for label, trial in trials.items()}

    def save(self, out: Path) -> None:
        trials = [(t.config, t.status, t.time_us) for t in self.trials.values()]
        facts = (self.site.dispatch, self.problem.launch, self.info.target)
        measured.write(*facts, self.info.card, self.info.driver, trials, out / "history")
        with (out / "trials.jsonl").open("a") as file:
            for trial in self.trials.values():
                resources = trial.kernel.resources if trial.kernel else {}
                row = {"name": self.name, "size": self.size, **vars(trial), "kernel": resources}
                print(json.dumps(row), file=file)


def measure(folder: Path, out: Path, sizes: dict[str, list[int]], seconds: float) -> bool:
    """Writes table.json again after each row. False if a row failed, or a kernel was wrong."""
    target = read_program(folder / "linear.json").target
    info, compilers, deadline = find_card(target.kind), Compilers(), time.monotonic() + seconds
    rows = [Row(folder, name, size, info) for name in sizes for size in sizes[name]]
    with ThreadPoolExecutor(len(rows) + 1) as threads:
        probes = threads.submit(lambda: call(Child(), partial(peaks.probes, target)))
        list(threads.map(lambda row: row.search(compilers, deadline), rows))
        list(threads.map(Row.check_finalists, rows))
    for row in rows:
        row.save(out)
    limits = call(Child(), partial(jobs.limits, probes.result(), peaks.memory(target), info))
    table = {"card": info.card, "driver": info.driver, "limits": limits}
    print(table, flush=True)
    table["rows"] = [{"name": row.name, "size": row.size} for row in rows]
    for step in (lambda row: row.result(limits), Row.baselines):
        for i, row in enumerate(rows):
            try:
                found = step(row)
            except (TilefarmError, WorkerLost, ValueError) as error:
                found = {"error": str(error)[-600:]}
            table["rows"][i] |= found
            print(row.name, row.size, found, flush=True)
            (out / "table.json").write_text(json.dumps(table, indent=1))
    statuses = {trial.status for row in rows for trial in row.trials.values()}
    return not any("error" in row for row in table["rows"]) and statuses.isdisjoint(FAULTS)
