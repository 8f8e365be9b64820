"""Tunes four dispatches on one card, beside IREE's kernels, PyTorch and Triton, with a cold cache.

    python benchmarks/gpu.py prepare DIR --target cuda:sm_90    # where IREE is installed
    python benchmarks/gpu.py run DIR                            # where the card is

`run` needs neither Ray, Optuna, pydantic nor IREE's compiler. With IREE's runtime, it also runs the
prebuilt programs. Give its results to `prepare --winners` to build those with the tuned kernels.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

# The card's machine installs nothing.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))


from gpu_bench import Bench
from gpu_prepare import prepare
from gpu_work import SIZES, SMALL

from tilefarm.codegen.native import peaks
from tilefarm.workers import jobs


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
