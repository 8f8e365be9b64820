"""One row of gpu.py's table: a search with no Ray or Optuna, and then the winner's rivals."""

import itertools
import os
import pickle
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gpu_jobs
from gpu_work import DUMPS, PEERS, SCALARS, SIZES, launch_of

from tilefarm.codegen import codec, native
from tilefarm.codegen.domain import Config, key_of
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.native import peaks
from tilefarm.codegen.program import Program
from tilefarm.errors import TilefarmError
from tilefarm.workers import jobs, timing, vmfb
from tilefarm.workers.worker import Worker

JOB_SECONDS, FINALISTS = 300, 3


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.programs = {
            n: codec.loads(Program, (folder / f"{n}.json").read_bytes()) for n in SIZES
        }
        self.target = self.programs["linear"].target
        self.compilers = [Worker(None) for _ in os.sched_getaffinity(0)]
        self.threads = ThreadPoolExecutor(len(self.compilers))
        devices, reasons = self.call(self.compilers[0], partial(jobs.probe, [self.target.kind]))
        self.compilers[0].close()
        self.info = next((d for d in devices if d.target == self.target), None)
        if not self.info:
            sys.exit(f"no {self.target.name} device: {reasons or [d.card for d in devices]}")
        self.device = Worker(self.info.identity)

    @staticmethod
    def call(worker: Worker, job: partial) -> Any:
        result = worker.run(pickle.dumps(job), JOB_SECONDS)
        if isinstance(result, Exception):
            raise TilefarmError(str(result))
        return pickle.loads(result)

    def attempt(self, worker: Worker, job: partial) -> Any:
        """The result, or the last line of the error as a str."""
        try:
            return self.call(worker, job)
        except TilefarmError as error:
            return str(error).strip().splitlines()[-1]

    def on_device(self, function: Any, *args: object) -> Any:
        return self.attempt(self.device, partial(function, *args, info=self.info))

    def search(self, problem: jobs.Problem, seconds: float) -> list[dict[str, Any]]:
        """The generator's guesses, then in each round the best's neighbours and random configs."""
        space = native.space(problem.dispatch, self.target, problem.launch)
        stream, trials, deadline = space.shuffled(random.Random(0)), {}, None
        while deadline is None or time.monotonic() < deadline:
            timed = sorted((t for t in trials.values() if t["time_us"]), key=lambda t: t["time_us"])
            near = (n for trial in timed[:3] for n in space.neighbours(trial["config"]))
            wanted = itertools.chain(space.starts(), [*itertools.islice(stream, 1)], near, stream)
            fresh = {
                key_of(c): c
                for c in itertools.islice(
                    (c for c in wanted if key_of(c) not in trials), len(self.compilers)
                )
            }
            if not fresh:
                break
            builds = (
                partial(native.build, problem.dispatch, self.target, c) for c in fresh.values()
            )
            kernels = list(self.threads.map(self.attempt, self.compilers, builds))
            for config, kernel in zip(fresh.values(), kernels, strict=True):
                best_us = timed[0]["time_us"] if timed else None
                trials[key_of(config)] = self.trial(config, kernel, problem, best_us)
            # The first round also made the inputs.
            deadline = deadline or time.monotonic() + seconds
        return sorted(trials.values(), key=lambda trial: trial["time_us"] or float("inf"))

    def trial(
        self, config: Config, kernel: Kernel | str, problem: jobs.Problem, best_us: float | None
    ) -> dict[str, Any]:
        result = (
            kernel
            if isinstance(kernel, str)
            else self.on_device(gpu_jobs.unchecked_us, kernel, problem, best_us)
        )
        if isinstance(result, str):
            return {"config": config, "time_us": None, "message": result}
        return {"config": config, "time_us": result, "kernel": kernel, **kernel.resources}

    def checked_us(self, kernels: list[Kernel], problem: jobs.Problem) -> list[Any]:
        """For each kernel, its samples, or what was wrong."""
        outcomes = self.on_device(jobs.contest, kernels, problem, JOB_SECONDS)
        if isinstance(outcomes, str):
            return [outcomes] * len(kernels)
        return [list(outcome.samples_us) or outcome.message for outcome in outcomes]

    def row(self, name: str, size: int, seconds: float, limits: dict[str, float]) -> dict[str, Any]:
        program = self.programs[name]
        site = program.sites[0]
        problem = jobs.Problem(site.dispatch, launch_of(program, size), cold=True)
        trials = self.search(problem, seconds)
        finalists = [trial for trial in trials[:FINALISTS] if trial["time_us"]]
        iree, *ours = self.checked_us([site.baseline, *(t["kernel"] for t in finalists)], problem)
        if not ours or any(isinstance(samples, str) for samples in ours):
            raise SystemExit(f"{name} {size}: a finalist failed: {ours or trials}")
        samples, winner = min(
            zip(ours, finalists, strict=True), key=lambda p: statistics.median(p[0])
        )
        ours_us, demand = (
            statistics.median(samples),
            peaks.demand(site.dispatch, problem.launch, self.target),
        )
        row = {"name": name, "size": size, "config": winner["config"], "ours_us": ours_us}
        row["iree_us"] = _median(iree)
        if not isinstance(iree, str):
            row["speedup"] = str(timing.speedup(iree, samples))
        stream = "copy" if site.dispatch.loads else "fill"
        row[f"share_of_{stream}"] = demand.bytes / ours_us * 1e6 / limits[stream]
        row["tflop_per_s"] = demand.flops / ours_us / 1e6
        row |= self.rivals(name, size, problem, winner["kernel"])
        for trial in trials:
            trial.pop("kernel", None)
        print(
            *(f"{k}: {v:.4g}" if isinstance(v, float) else f"{k}: {v}" for k, v in row.items()),
            f"trials: {len(trials)}",
            "",
            sep="\n",
            flush=True,
        )
        return {**row, "trials": trials}

    def rivals(self, name: str, size: int, problem: jobs.Problem, winner: Kernel) -> dict[str, Any]:
        found = {
            "ours_by_do_bench_us": self.on_device(gpu_jobs.ours_by_do_bench_us, winner, problem)
        }
        for peer in PEERS.get(name, ()):
            found[f"{peer}_us"] = self.attempt(
                self.device, partial(gpu_jobs.peer_us, peer, name, size)
            )
        pattern, load = DUMPS.get(name, ("none", None))
        for path in (
            self.folder.glob(pattern) if self.target.kind == "cuda" and size != 4096 else ()
        ):
            kernel = load(path.read_text(), self.target.chip, problem.launch)
            found["dumped_kernel_us"] = _median(self.checked_us([kernel], problem)[0])
        program = self.programs[name]
        inputs = [
            vmfb.Generated(a.dtype, tuple(n or size for n in a.shape)) if a.shape else scalar
            for a, scalar in zip(program.arguments, [size, *SCALARS], strict=False)
        ]
        builds = [(self.folder / f"{stem}.vmfb").read_bytes() for stem in (name, f"{name}-{size}")]
        narrowest = {"linear": "f16", "softmax": "f32"}.get(name, "")
        compared = self.on_device(
            vmfb.compare, *builds, narrowest, vmfb.Invocation(program.function, inputs)
        )
        found["prebuilt_program"] = (
            compared if isinstance(compared, str) else str(compared[0].speedup)
        )
        return found


def _median(samples: list[float] | str) -> float | str:
    return samples if isinstance(samples, str) else statistics.median(samples)
