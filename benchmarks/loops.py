"""Counts the instructions in the main loop of `linear`'s first guesses, ours beside Triton's.

    python benchmarks/loops.py [--rows 4096] [--targets cuda:sm_80 cuda:sm_90 hip:gfx942]

It needs tilefarm[triton], whose wheel brings nvdisasm, and no GPU. These are counts, not speeds.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from card.rows import CONFIGS

from tilefarm.codegen import native, targets, triton
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Config
from tilefarm.codegen.iree import calls
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.program import input_node
from tilefarm.codegen.space import Space
from tilefarm.codegen.targets import Target

MATRIX = re.compile(r"HG?MMA|v_mfma|v_wmma")
SHARED_READ = re.compile(r"LDS|ds_read|ds_load")
# A store with a scope is synchronisation, and no part of the output.
STORE = re.compile(r"STG(?!.*STRONG)|UTMASTG|(global|buffer|flat)_store")
BRANCH = re.compile(r"(?:BRA|s_c?branch).*?(\.L\w+)")
_STORE_BYTES = {"128": 16, "64": 8, "U16": 2, "U8": 1, "b128": 16, "b64": 8, "b16": 2}
_STORE_BYTES |= {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "short": 2, "byte": 1}


def listing(kernel: Kernel) -> list[str]:
    """The kernel's labels, and its instructions without comments. An instruction that can never
    run, which ptxas puts in to wait, has `never` before its name."""
    if not kernel.cubin:
        lines = (x.split(";")[0] for x in kernel.asm.split(".amdhsa_kernel")[0].splitlines())
    else:
        from triton import knobs

        with tempfile.TemporaryDirectory() as folder:
            (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.cubin)
            sass = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
        sass = re.sub(r"/\*.*?\*/|//.*", "", sass).replace("@!PT ", "never_")
        lines = (re.sub(r"@!?U?P\w+", "", x) for x in sass.splitlines())
    return [x for x in map(str.strip, lines) if x and (x[0] != "." or x.endswith(":"))]


def opcodes(lines: Sequence[str]) -> list[str]:
    names = (line.split()[0].rstrip(";") for line in lines if not line.endswith(":"))
    return [name for name in names if name != "NOP"]


def main_loop(lines: Sequence[str]) -> list[str]:
    """The innermost loop with matrix instructions, or of several the one with the most."""
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    ends: dict[int, int] = {}
    for i, line in enumerate(lines):
        # A jump back from after the kernel's end comes from the retry of a wait, and is no loop.
        if line.startswith(("EXIT", "s_endpgm")) and not any(map(MATRIX.match, lines[i:])):
            break
        if (found := BRANCH.search(line)) and labels[found[1]] < i:
            ends[labels[found[1]]] = i + 1
    loops = {
        (start, end): count
        for start, end in ends.items()
        if (count := sum(bool(MATRIX.match(line)) for line in lines[start:end]))
    }
    if not loops:
        sys.exit("a kernel has no loop with matrix instructions: it may have been unrolled")
    inner = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    return list(lines[slice(*max(inner, key=loops.__getitem__))])


def store_bytes(opcode: str) -> str:
    if opcode.startswith("UTMA"):
        return "TMA"
    words = re.split(r"[._]", opcode)
    return f"{next((_STORE_BYTES[word] for word in words if word in _STORE_BYTES), 4)} B"


def serialised(loop: Sequence[str]) -> str:
    """A trip's products are one group. Where ptxas must wait between them, it ends one early."""
    products = [line for line in loop if line.startswith("HGMMA")]
    if not products:
        return ""
    return "yes" if any("gsb0" in line for line in products[:-1]) else "no"


def counts(kernel: Kernel) -> dict[str, str]:
    """One row of the table. Counts are for one thread, and for one trip of the loop."""
    lines = listing(kernel)
    loop = main_loop(lines)
    ops = opcodes(loop)
    ((name, matrix),) = Counter(filter(MATRIX.match, ops)).most_common(1)
    reads = len(list(filter(SHARED_READ.match, ops)))
    stores = Counter(map(store_bytes, filter(STORE.match, opcodes(lines))))
    return {
        "instructions": str(len(ops)),
        "matrix": f"{matrix} `{name}`",
        "instructions for each": f"{len(ops) / matrix:.2f}",
        "shared reads": str(reads),
        "reads for each": f"{reads / matrix:.2f}",
        "registers": str(kernel.resources["registers"]),
        "spilled bytes": str(kernel.resources["spill_bytes"]),
        "stores": ", ".join(f"{n} of {width}" for width, n in stores.most_common()),
        "serialised": serialised(loop),
    }


def first_guesses(dispatch: Dispatch, target: Target, launch: Launch) -> list[dict[str, str]]:
    """A row for our first template, and one for Triton."""
    rows = []
    for generator in (native, triton):
        family = generator.templates(dispatch, target)[0]
        config: Config = Space([family], launch).starts()[0]
        kernel = generator.build(dispatch, target, config)
        settings = family.read(config)
        m, n = list(family.tiles(settings).values())[-2:]  # These are a whole cluster's.
        sides = f"{getattr(settings, 'block_m', m)}x{config.get('block_n', n)}x{config['block_k']}"
        facts = {"chip": f"`{target.chip}`", "template": f"`{family.name}`"}
        facts |= {"tile, stages": f"{sides}, {config['stages']}"}
        rows.append(facts | {"threads": str(kernel.geometry.workgroup_size[0])} | counts(kernel))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--targets", nargs="+", default=["cuda:sm_80", "cuda:sm_90", "hip:gfx942"])
    arguments = parser.parse_args()
    if not triton.version():
        sys.exit("this needs tilefarm[triton]")
    chips = list(map(targets.gpu, arguments.targets))
    source = (CONFIGS / "linear.mlir").read_bytes()
    (site,) = calls.extract(source, "linear.mlir", None, chips[0], ()).sites
    assert site.dispatch
    launch = site.calls[0].launch({input_node(0, 0): arguments.rows})
    rows = [row for chip in chips for row in first_guesses(site.dispatch, chip, launch)]
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(cells), "|")
    print(f"\nCounts, not speeds. Triton {triton.version()}.")


if __name__ == "__main__":
    main()
