"""How often `tilefarm compare` cries wolf, and how often it catches 15% more work.

python benchmarks/regressions.py [--runs 13] [--kinds 0 1 2 3] [--against] [--out DIR]

Runs of the plain kernels and of the slowed ones take turns, and every pair of runs is compared.
With --against, each run times the kernels of the first beside its own, and is compared with it.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import pandas as pd

import tilefarm

KINDS = ["saxpy, 0.8 MB", "matmul", "expf", "dependent chain", "sums, 6 MB"]


def sweep(percent: int, kinds: list[int]) -> dict[str, object]:
    """A size for each kind of kernel gives each a study, and a row, of its own."""
    x = {"name": "x", "shape": ["1500000 if KIND == 4 else 100000"]}
    y = {"name": "y", "shape": ["100000 if KIND == 0 else 30000 if KIND == 1 else 1024"]}
    kernel = {
        "source": Path(__file__).with_suffix(".c"),
        "name": "work",
        "options": [f"-DPERCENT={percent}", "-DKIND=${KIND}"],
        "arguments": [{**x, "dtype": "float32"}, {**y, "dtype": "float32", "access": "inout"}],
    }
    return {"kernel": kernel, "sizes": [{"KIND": kind} for kind in kinds], "targets": ["cpu"]}


def main(out: Path, runs: int, kinds: list[int], against: bool, seconds: float | None) -> None:
    def bench(name: str, percent: int) -> Path:
        first = out / "first" if against and name != "first" else None
        if not (out / name).exists():
            given = sweep(percent, kinds)
            tilefarm.bench(given, out / name, seconds=seconds, against=first, progress=False)
        return out / name

    firsts = [bench("first", 100)] if against else []
    turns = [(bench(f"plain-{i}", 100), bench(f"slowed-{i}", 115)) for i in range(runs)]
    plain, slowed = zip(*turns, strict=True)
    pairs = {
        "same kernel": [(a, b) for a in firsts or plain for b in plain if a != b],
        "15% more work": list(itertools.product(firsts or plain, slowed)),
    }
    for title, listed in pairs.items():
        table = pd.concat(tilefarm.compare(*pair).table for pair in listed)
        table["kind"] = [KINDS[int(size.partition("=")[2])] for size in table["size"]]
        table["covers_1"] = (table.ratio_low <= 1) & (table.ratio_high >= 1)
        table["bare_medians"] = table.after_us / table.before_us > 1.07
        rows = table.groupby("kind", sort=False)
        summary = rows[["regressed", "bare_medians", "covers_1"]].mean()
        summary["undecided"] = rows.verdict.agg(lambda each: (each == "undecided").mean())
        summary["median_ratio"] = rows.ratio.median()
        summary["range_of_times"] = rows.after_us.max() / rows.after_us.min()
        print(f"\n{title}, {len(listed)} pairs:\n{summary.round(3).to_string()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=13, help="of each of the two sweeps")
    parser.add_argument("--kinds", type=int, nargs="+", default=[0, 1, 2, 3], help=str(KINDS))
    parser.add_argument("--against", action="store_true")
    parser.add_argument("--seconds", type=float, help="for each run (default: bench's own)")
    parser.add_argument("--out", type=Path, help="keep the runs here, and use those that are there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as spare:
        out = options.out or Path(spare)
        main(out, options.runs, options.kinds, options.against, options.seconds)
