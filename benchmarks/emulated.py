"""With no card: 50 configs of each example's dispatches for three GPUs, and an export of each.

    python benchmarks/emulated.py [NAME ...]

Nothing here is a time. If `ptxas` is on PATH, it also assembles every PTX file.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from rigs import examples

import tilefarm

TARGETS = ["cuda:sm_90", "hip:gfx942", "hip:gfx1100"]
# Ragged, and small enough for the reference to take a second.
SIZES = {"linear": {"D": 19}, "nonzero": {"D": 1_000_003}, "flat_index": {"ROWS": 1001}}
NAMES = ["linear", "mlp", "row_softmax", "nonzero", "flat_index"]
CONFIGS = 50


def assemble(ptx: str, folder: Path) -> None:
    (folder / "k.ptx").write_text(ptx)
    chip = re.findall(r"^\.target (\w+)", ptx, re.M)[0]
    subprocess.run(["ptxas", f"-arch={chip}", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True)


def benchmark(name: str, folder: Path) -> None:
    sweep = examples.sweep(name) | {"targets": TARGETS, "sizes": SIZES.get(name)}
    # A config that spills is dropped unchecked, so go on until each study has enough others.
    budget, missing = 1, CONFIGS
    while missing > 0:
        budget += missing
        run = tilefarm.run(sweep, folder / name, trials=budget, progress=False)
        trials = run.trials().query("not baseline")
        checked = trials[trials.status != "invalid"].groupby(["dispatch", "target"]).size()
        missing = CONFIGS - int(checked.min()) if len(trials) == (budget - 1) * len(checked) else 0
    print(
        trials.groupby(["dispatch", "target"])
        .status.value_counts()
        .unstack(fill_value=0)
        .to_string()
    )
    passed = trials[trials.status == "untimed"]
    if shutil.which("ptxas"):
        for trial in (cuda := passed[passed.target == "cuda:sm_90"]).trial:
            assemble(run.show(trial), folder)
        print(f"ptxas accepts all {len(cuda)} PTX files")
    for each in run.export(
        folder / f"{name}-tuned", trials=list(passed.groupby(["dispatch", "target"]).trial.first())
    ):
        print(f"{each.target}: {each.proof}, {len(each.trials)} entries read back", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--out", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or NAMES:
            benchmark(name, arguments.out or Path(scratch))


if __name__ == "__main__":
    main()
