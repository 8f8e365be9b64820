"""Tunes the C example with tilefarm and with Kernel Tuner, over the same space, on this CPU.

Each tuner is a fresh process with no cache, and checks every config against numpy. The time runs
from its start to its exit, so tilefarm's includes starting Ray and the finals. Kernel Tuner keeps
its defaults: brute force, and 7 timed runs. The two winners are then timed in turns.

    python benchmarks/kernel_tuner_c.py [--n 384] [--repeats 3]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
# Kernel Tuner's C backend takes a function that times itself, in milliseconds.
TIMED = """
#include <time.h>
float timed(int n, float *a, float *b, float *c) {
  void (*volatile kernel)(int, const float *, const float *, float *) = matmul;
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  kernel(n, a, b, c);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6;
}
"""


def kernel_tuner(folder: Path) -> None:
    from kernel_tuner import tune_kernel

    sweep = json.loads((folder / "sweep.yaml").read_text())
    n, rng = sweep["sizes"][0]["n"], np.random.default_rng(0)
    a, b = rng.standard_normal((2, n, n), np.float32)
    # Its backend wraps a source in extern "C" unless these words are in it.
    source = f'// extern "C"\n{(CONFIGS / "matmul.c").read_text()}{TIMED}'
    (folder / "timed.c").write_text(source)
    results, _ = tune_kernel(
        "timed",
        str(folder / "timed.c"),
        1,
        [np.int32(n), a, b, np.zeros_like(a)],
        sweep["space"],
        restrictions=[text.replace("n %", f"{n} %") for text in sweep["constraints"]],
        answer=[None, None, None, a @ b],
        atol=1e-2,
        lang="C",
        compiler="cc",
        compiler_options=["-O3", "-march=native"],
        quiet=True,
    )
    best = min(results, key=lambda result: result["time"])
    found = {"configs": len(results), "winner": {name: best[name] for name in sweep["space"]}}
    (folder / "theirs.json").write_text(json.dumps(found))


def seconds(command: list[object], folder: Path) -> float:
    start, environment = time.monotonic(), {**os.environ, "TILEFARM_CACHE": str(folder / "cache")}
    words = [sys.executable, *map(str, command)]
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.monotonic() - start


def compare(n: int | None, small: bool) -> None:
    from rigs import examples

    import tilefarm
    from tilefarm.tuner.farm.pool import LocalFarm
    from tilefarm.tuner.plan import planner
    from tilefarm.tuner.sweep import loader
    from tilefarm.workers import jobs
    from tilefarm.workers.devices import cpu
    from tilefarm.workers.timing import sampling

    sweep = examples.sweep("matmul_c") | {"budget": {}, "search": {"sampler": "exhaustive"}}
    if n:
        sweep["sizes"], sweep["space"]["DEPTH"][0] = [{"n": n}], n
    if small:
        sweep["space"] = {name: values[:2] for name, values in sweep["space"].items()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "sweep.yaml").write_text(json.dumps(sweep))
        theirs_s = seconds([Path(__file__).resolve(), "--kernel-tuner", folder], folder)
        ours_s = seconds(["-m", "tilefarm", "run", "sweep.yaml", "--out", "run"], folder)
        theirs, run = (
            json.loads((folder / "theirs.json").read_text()),
            tilefarm.open(folder / "run"),
        )
        trials = run.trials().set_index("trial")
        row = trials.loc[run.best().trial[0]]
    ours = {name: int(row[f"param_{name}"]) for name in sweep["space"]}
    assert set(trials.status) == {"ok"} and len(trials) == theirs["configs"]
    with LocalFarm() as farm:
        (study,) = planner.make(loader.load(sweep), farm).studies
    kernels = [study.builder(config)() for config in (theirs["winner"], ours)]
    samples = [
        o.samples_us for o in jobs.measure_interleaved(kernels, study.problem, 60, cpu.probe()[0])
    ]
    print(f"{len(trials)} configs at {sweep['sizes'][0]} on {study.card}")
    rows = zip(("Kernel Tuner", "tilefarm"), (theirs_s, ours_s), samples, strict=True)
    for (tuner, taken, times), config in zip(rows, (theirs["winner"], ours), strict=True):
        print(f"  {tuner:12} {taken:6.1f} s  winner {statistics.median(times):8.0f} us  {config}")
    print(f"  tilefarm took {ours_s / theirs_s:.2f} of the time")
    print(f"  its winner's speed against Kernel Tuner's: {sampling.speedup(*samples)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--n", type=int, help="another size than the example's")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="only two values of each parameter")
    parser.add_argument("--kernel-tuner", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.kernel_tuner:
        kernel_tuner(arguments.kernel_tuner)
        return
    for _ in range(arguments.repeats):
        compare(arguments.n, arguments.small)


if __name__ == "__main__":
    main()
