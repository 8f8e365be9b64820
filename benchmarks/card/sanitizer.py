"""Runs the packed winners under NVIDIA's compute-sanitizer, at small ragged sizes."""

import json
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from card.rows import launch_of, read_program
from card.table import Compilers
from tilefarm.codegen import generators
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.kernel import Kernel
from tilefarm.workers.checking import case
from tilefarm.workers.devices import cuda
from tilefarm.workers.devices.gpu import Launcher

TOOLS = ("memcheck", "racecheck")
SIZE = 131


def launch_once(kernel: Kernel, regions: list[case.Region], launch: Launch) -> None:
    """On zeros, in allocations with no room to spare, so that any overrun is seen."""
    gpu, ends = cuda.connect(cuda.probe()[0]), dict[int, int]()
    for region in regions:
        ends[region.binding] = max(ends.get(region.binding, 0), region.start + region.size)
    bases = {binding: gpu.driver.allocate(end) for binding, end in sorted(ends.items())}
    for binding, base in bases.items():
        gpu.driver.upload(base, np.zeros(ends[binding], np.uint8))
    Launcher(gpu, kernel, launch, [*bases.values(), *kernel.words(launch)]).warm_up()


def _sanitize(folder: Path, out: Path, compilers: Compilers, path: Path) -> bool:
    program = read_program(folder / f"{path.stem.rpartition('-')[0]}.json")
    (site,), launch = program.sites, launch_of(program, SIZE)
    kernel = compilers.build(generators.builder(site, program, json.loads(path.read_text())))
    job = (kernel, case.regions(site.dispatch, launch), launch)
    clean = True
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(job))
        for tool in TOOLS:
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
            done = subprocess.run(
                [*command, sys.executable, "-m", __name__, file.name],
                capture_output=True,
                text=True,
            )
            (out / f"{tool}-{path.stem}.log").write_text(done.stdout + done.stderr)
            print(path.stem, tool, done.returncode, done.stdout.splitlines()[-1:], flush=True)
            clean = clean and done.returncode == 0
    return clean


def sanitize(folder: Path, out: Path, sizes: dict[str, list[int]]) -> bool:
    paths = [folder / f"{name}-{size}.config" for name in sizes for size in sizes[name]]
    with ThreadPoolExecutor(len(paths)) as threads:
        return all(list(threads.map(partial(_sanitize, folder, out, Compilers()), paths)))


if __name__ == "__main__":
    launch_once(*pickle.loads(Path(sys.argv[1]).read_bytes()))
