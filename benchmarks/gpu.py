"""Tunes four dispatches on one card, beside IREE's kernels, PyTorch and Triton, with a cold cache.

    python benchmarks/gpu.py prepare DIR --target cuda:sm_90    # where IREE is installed
    python benchmarks/gpu.py run DIR                            # where the card is

`run` needs neither Ray, Optuna, pydantic nor IREE's compiler. With IREE's runtime, it also runs the
prebuilt programs. Give its results to `prepare --winners` to build those with the tuned kernels.
"""

import argparse
import itertools
import json
import os
import pickle
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(
    0, str(Path(__file__).resolve().parent.parent)
)  # The card's machine installs nothing.

import dumps
import gpu_jobs

from tilefarm.codegen import codec, native, targets
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.native import peaks
from tilefarm.codegen.program import Program, input_node
from tilefarm.codegen.space import Config, key_of
from tilefarm.errors import TilefarmError
from tilefarm.workers import jobs, timing, vmfb
from tilefarm.workers.worker import Worker

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
SOFTMAX = """
func.func @main_graph(%x: tensor<?x1024xf32>) -> tensor<?x1024xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x1024xf32>
  %e = tensor.empty(%rows) : tensor<?x1024xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<?x1024xf32>)
                      outs(%e : tensor<?x1024xf32>) -> tensor<?x1024xf32>
  return %y : tensor<?x1024xf32>
}"""
# Rows, or elements. Each program but the first has 2^26 elements.
SIZES = {"linear": [1, 16, 4096], "nonzero": [2**26], "flat_index": [2**16], "softmax": [2**16]}
SMALL = {"linear": [1], "nonzero": [2**14], "flat_index": [16], "softmax": [16]}
DUMPS = {"linear": ("003_*", dumps.linear), "flat_index": ("001_*", dumps.flat_index)}
PEERS = {"linear": ["torch", "triton"], "softmax": ["torch", "triton"], "nonzero": ["torch"]}
SCALARS = [1024, -9, 100]  # flat_index's arguments after its rows
JOB_SECONDS, FINALISTS = 300, 3


def launch_of(program: Program, size: int) -> Launch:
    scalars = {input_node(i): value for i, value in enumerate([size, *SCALARS])}
    return program.sites[0].calls[0].launch({input_node(0, 0): size, **scalars})


def prepare(arguments: argparse.Namespace) -> None:
    import dataclasses

    from tilefarm.codegen.iree import bundle, calls, tools

    folder, target = arguments.folder, targets.gpu(arguments.target)
    rows = json.loads(arguments.winners.read_text())["rows"] if arguments.winners else []
    winners = {(row["name"], row["size"]): row["config"] for row in rows}
    folder.mkdir(parents=True, exist_ok=True)
    for name, sizes in SIZES.items():
        source = SOFTMAX.encode() if name == "softmax" else (CONFIGS / f"{name}.mlir").read_bytes()
        program = calls.extract(source, name, None, target, ())
        (site,) = program.sites
        site = dataclasses.replace(site, baseline=calls.build(site, target, program.flags))
        (folder / f"{name}.json").write_text(
            codec.dumps(dataclasses.replace(program, sites=(site,)))
        )
        (folder / f"{name}.vmfb").write_bytes(tools.iree_compile(source, program.flags).data)
        for size in {*sizes, *SMALL[name]}:
            guess = native.space(site.dispatch, target, launch_of(program, size)).starts()[0]
            kernel = native.build(site.dispatch, target, winners.get((name, size), guess))
            with tempfile.TemporaryDirectory() as scratch:
                bundle.write(Path(scratch), *bundle.contents(program, {site.name: kernel}, Path()))
                (folder / f"{name}-{size}.vmfb").write_bytes(
                    bundle.build(Path(scratch), source, name).vmfb
                )
    for pattern, _ in DUMPS.values():
        for path in arguments.dumps.glob(pattern) if arguments.dumps else ():
            shutil.copyfile(path, folder / path.name)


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
        if isinstance(result, TilefarmError):
            raise result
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
            deadline = (
                deadline or time.monotonic() + seconds
            )  # The first round also made the inputs.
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


def run(arguments: argparse.Namespace) -> None:
    bench = Bench(arguments.folder)
    probes = bench.call(bench.compilers[0], partial(peaks.probes, bench.target))
    limits = bench.call(
        bench.device, partial(jobs.limits, probes, peaks.memory(bench.target), bench.info)
    )
    print(
        bench.info.card, *(f"{k} {v / 1e12:.4g} T/s" for k, v in limits.items()), "\n", flush=True
    )
    results = {"card": bench.info.card, "target": bench.target.name, "limits": limits, "rows": []}
    for name, sizes in (SMALL if arguments.small else SIZES).items():
        for size in sizes if name in (arguments.only or SIZES) else ():
            results["rows"].append(bench.row(name, size, arguments.seconds, limits))
            arguments.out.write_text(json.dumps(results, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("prepare"), commands.add_parser("run")
    for command, function in ((first, prepare), (second, run)):
        command.add_argument("folder", type=Path, metavar="DIR")
        command.set_defaults(function=function)
    first.add_argument("--target", default="cuda:sm_90")
    first.add_argument("--winners", type=Path, help="the results of an earlier run")
    first.add_argument(
        "--dumps", type=Path, help="a folder with the dumped kernels 001_* and 003_*"
    )
    second.add_argument("--only", nargs="+", choices=list(SIZES))
    second.add_argument("--seconds", type=float, default=20, help="of search, for each row")
    second.add_argument("--small", action="store_true", help="sizes that a fake driver can emulate")
    second.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    arguments = parser.parse_args()
    arguments.function(arguments)


if __name__ == "__main__":
    main()
