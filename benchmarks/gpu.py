"""Takes tilefarm to a bare GPU machine, and proves and measures it there.

    python benchmarks/gpu.py pack DIR --target cuda:sm_90    # where IREE is installed
    python benchmarks/gpu.py run DIR --out RESULTS           # where the card is

That machine needs no network, and no IREE compiler. So winners are exported here: give RESULTS to
`pack --results`, and the next `run` tries the exports.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # The card's machine installs nothing.

# Each part's deadline in seconds. That of a search is on top of `--seconds`.
DEADLINES = {
    "doctor": 120,
    "tests": 120,
    "table": 90,
    "sweep": 90,
    "programs": 150,
    "sanitizer": 90,
}
SEARCHES = ("table", "sweep")


def _tilefarm(*words: object) -> bool:
    return subprocess.run([sys.executable, "-m", "tilefarm", *map(str, words)]).returncode == 0


def _sweep(folder: Path, out: Path, seconds: float) -> bool:
    """Tune the model through Ray and Optuna, from where the last trip's run stopped."""
    if (folder / "run").exists():
        shutil.copytree(folder / "run", out / "run", dirs_exist_ok=True)
    sweep = {"input": str(folder / "model.json"), "budget": {"time": f"{seconds}s"}}
    (out / "model.yaml").write_text(json.dumps(sweep))
    return _tilefarm("run", out / "model.yaml", "--out", out / "run")


def part(arguments: argparse.Namespace) -> None:
    """One part, in the environment that `run` made for it."""
    from card import programs, sanitizer, table
    from card.rows import SIZES, SMALL

    folder, out, seconds = arguments.folder, arguments.out, arguments.seconds
    sizes = SMALL if arguments.small else SIZES
    sizes = {name: sizes[name] for name in sizes if name in (arguments.only or sizes)}
    # Other files need libraries that the machine may lack, even to be collected.
    files = (ROOT / "tests").rglob("test_*.py")
    marked = [path for path in files if re.search(r"mark\.gpu|@CARDS", path.read_text())]
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "auto", "--tb=short", *marked]
    parts = {
        "doctor": lambda: _tilefarm("doctor", "-o", out / "doctor.json"),
        "tests": lambda: subprocess.run(tests, cwd=ROOT).returncode == 0,
        "table": lambda: table.measure(folder, out, sizes, seconds),
        "sweep": lambda: _sweep(folder, out, seconds),
        "programs": lambda: programs.compare(folder, out, sizes, arguments.small),
        "sanitizer": lambda: sanitizer.sanitize(folder, out, sizes),
    }
    sys.exit(0 if parts[arguments.parts[0]]() else 1)


def _run_part(arguments: argparse.Namespace, name: str, environment: dict[str, str]) -> str:
    command = [sys.executable, __file__, "part", arguments.folder, "--out", arguments.out]
    command += ["--parts", name, "--seconds", str(arguments.seconds)]
    command += ["--only", *arguments.only] if arguments.only else []
    command += ["--small"] if arguments.small else []
    seconds = DEADLINES[name] + (arguments.seconds if name in SEARCHES else 0)
    with (arguments.out / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )
    try:
        return "failed" if process.wait(seconds * arguments.patience) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # A sweep then closes its store, and stops its Ray.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return "missed its deadline"


def run(arguments: argparse.Namespace) -> None:
    from card import wheels

    arguments.out.mkdir(parents=True, exist_ok=True)
    verdicts = []
    with tempfile.TemporaryDirectory() as site:
        wheels.unpack(arguments.folder / "site.tar.xz", Path(site))
        path = [ROOT, ROOT / "benchmarks", site, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        for name in arguments.parts:
            began = time.monotonic()
            verdicts.append(_run_part(arguments, name, environment | {"PYTHONUNBUFFERED": "1"}))
            print(f"{name}: {verdicts[-1]}, in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(0 if set(verdicts) == {"passed"} else 1)


def pack(arguments: argparse.Namespace) -> None:
    from card import packing  # It loads IREE.

    packing.pack(arguments)


def _absolute(name: str) -> Path:
    return Path(name).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for function in (pack, run, part):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        command.add_argument("folder", type=_absolute, metavar="DIR")
        command.add_argument("--small", action="store_true", help="sizes for a fake driver")
        if function is pack:
            command.add_argument("--target", default="cuda:sm_90")
            command.add_argument("--python", default="3.12", help="the version on that machine")
            command.add_argument("--results", type=Path, help="those of an earlier run")
            command.add_argument("--dumps", type=Path, help="a folder with kernels 001_* and 003_*")
        else:
            command.add_argument("--out", type=_absolute, default="gpu-results")
            command.add_argument("--parts", nargs="+", choices=DEADLINES, default=list(DEADLINES))
            command.add_argument("--only", nargs="+", metavar="PROGRAM")
            command.add_argument("--seconds", type=float, default=90, help="of each search")
            command.add_argument("--patience", type=float, default=1, help="times each deadline")
    arguments = parser.parse_args()
    arguments.function(arguments)


if __name__ == "__main__":
    main()
