"""Tunes the examples on this CPU, and holds each result against IREE, numpy and a memory copy.

python benchmarks/cpu.py [--out DIR] [NAME ...]
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from rigs import examples
from threadpoolctl import threadpool_info, threadpool_limits

import tilefarm
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.results.store import Store
from tilefarm.tuner import records
from tilefarm.workers.checking import case
from tilefarm.workers.devices import cpu
from tilefarm.workers.iree import build_comparison
from tilefarm.workers.timing import clock, sampling

RNG = np.random.default_rng(0)


def normal(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [(RNG.standard_normal(shape) / 10).astype(dtype) for shape in shapes]


def softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def flat_index(rows: int, columns: int, stride: int, wrap: int) -> np.ndarray:
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.where(row * stride + column < 0, wrap, 0) + row * stride + column


# Each program in numpy, the inputs on which its export is compared, and the tolerance.
PROGRAMS: dict[str, tuple[Callable[..., np.ndarray], Callable[[], list[list]], dict]] = {
    "matmul": (np.matmul, lambda: [normal("f4", (128, 384), (384, 1536))], {"atol": 1e-5}),
    "mlp": (
        lambda x, w1, b1, w2, b2: softmax(np.maximum(x @ w1 + b1, 0) @ w2 + b2),
        lambda: [normal("f4", (128, 384), (384, 1536), (1536,), (1536, 256), (256,))],
        {"rtol": 1e-4},
    ),
    "linear": (
        lambda x, w, b: (x.astype("f4") @ w.astype("f4")).astype("f2") + b,
        lambda: [normal("f2", (d, 3584), (3584, 3584), (3584,)) for d in (1, 3, 16, 17, 131)],
        {"atol": 4e-3},
    ),
    "row_softmax": (softmax, lambda: [normal("f4", (4096, 1000))], {"rtol": 1e-5}),
    "nonzero": (
        lambda x: x != 0,
        lambda: [[RNG.integers(-1, 2, n) << 33] for n in (1, 100_003)],
        {},
    ),
    "flat_index": (flat_index, lambda: [[5, 7, -9, 100], [301, 997, -1000, 5]], {}),
}


def winner(run: tilefarm.Run) -> tuple[case.Case, cpu.CpuKernel]:
    """The winner of a run with one study, loaded into this process."""
    with Store(run.folder) as store:
        kernel = records.kernel(store, store.trial(int(run.best().trial.item())))
        (site,) = next(iter(records.programs(store).values())).sites
        launch: Launch = site.calls[0].launch(records.subject(store).sizes[0].leaves())
    assert isinstance(site.dispatch, Dispatch)
    example = case.cases(site.dispatch, launch)[0]
    return example, cpu.CpuKernel(kernel, cpu.Memory(example))


def race(loaded: cpu.CpuKernel, other: Callable[[], object]) -> tuple[float, float, sampling.Ratio]:
    ours, theirs = sampling.interleave(
        [partial(loaded.time, cold=False), partial(clock.wall_us, other)], 1, 4e6
    )
    return statistics.median(ours), statistics.median(theirs), sampling.speedup(theirs, ours)


def against_openblas(run: tilefarm.Run) -> None:
    """Both work on the same memory, so that neither pushes the other's data out of the cache."""
    example, loaded = winner(run)
    views = {
        b.binding: example.view(loaded.memory.blocks, i)
        for i, b in enumerate(example.dispatch.buffers)
    }
    product = partial(
        np.matmul, *(views[i].reshape(rows, -1) for i, rows in enumerate((128, 384, 128)))
    )
    with threadpool_limits(1):
        ours, theirs, ratio = race(loaded, product)
    blas = next(pool for pool in threadpool_info() if "numpy" in pool["filepath"])
    rate = 2 * 128 * 384 * 1536 / 1000
    print(
        f"ours {rate / ours:.1f} GFLOP/s; OpenBLAS {blas['version']} ({blas['architecture']})",
        end="",
    )
    print(f" {rate / theirs:.1f} GFLOP/s; ours is {ratio}")


def against_a_copy(run: tilefarm.Run) -> None:
    """The copy moves as many bytes as the kernel does, counting those read and those written."""
    example, loaded = winner(run)
    moved = case.footprint(example.dispatch, example.launch)
    source, target = both = np.ones((2, moved // 2), np.uint8)
    ours, theirs, ratio = race(
        loaded, partial(ctypes.memmove, target.ctypes.data, source.ctypes.data, moved // 2)
    )
    print(f"ours {moved / ours / 1000:.1f} GB/s; memmove {moved / theirs / 1000:.1f} GB/s; {ratio}")
    if not example.dispatch.loads:
        ours, theirs, ratio = race(loaded, partial(ctypes.memset, both.ctypes.data, 1, moved))
        print(f"it only writes; memset {moved / theirs / 1000:.1f} GB/s; {ratio}")


def benchmark(name: str, out: Path) -> None:
    print(f"\n== {name}")
    if name == "matmul":
        (out / "matmul.mlir").write_text(examples.MATMUL)
        sweep = {"input": out / "matmul.mlir", "budget": {"trials": 100}}
    else:
        sweep = examples.sweep(name)
    source, start, given = sweep["input"], time.monotonic(), sweep | {"targets": ["cpu"]}
    run = tilefarm.run(given, out / name, progress=False)
    print(f"{time.monotonic() - start:.0f} s: {run.trials().status.value_counts().to_dict()}")
    columns = [
        "dispatch",
        "size",
        "baseline_us",
        "time_us",
        "speedup",
        "speedup_low",
        "speedup_high",
    ]
    print(run.best()[columns].round(2).to_string(index=False))
    assert run.skipped().empty

    (exported,) = run.export(out / f"{name}-tuned")
    for size, comparisons in exported.comparisons.items():
        for each in comparisons:
            print(f"whole program, {size}, {each.driver}: {each.speedup}")
    print(*exported.notes, sep="\n", end="\n" * bool(exported.notes))
    tilefarm.compile(exported.folder, source, out / f"{name}.vmfb")
    function, trying, tolerance = PROGRAMS[name]
    for inputs in trying():
        module = build_comparison.Module(
            (out / f"{name}.vmfb").read_bytes(),
            build_comparison.Invocation("main_graph", inputs),
            "local-task",
        )
        np.testing.assert_allclose(module.outputs()[0], function(*inputs), **tolerance)
    print("the export matches numpy")
    if name == "matmul":
        against_openblas(run)
    elif name in ("nonzero", "flat_index", "row_softmax"):
        against_a_copy(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--out", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    print(cpu.probe()[0].card)
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(exist_ok=True)
        for name in arguments.names or PROGRAMS:
            benchmark(name, out)


if __name__ == "__main__":
    main()
