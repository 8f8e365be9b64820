"""Builds what gpu.py needs from IREE's compiler, for a machine that lacks it."""

import argparse
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

from gpu_work import CONFIGS, DUMPS, SIZES, SMALL, SOFTMAX, launch_of

from tilefarm.codegen import codec, native, targets
from tilefarm.codegen.iree import calls, tools


def prepare(arguments: argparse.Namespace) -> None:
    from tilefarm.codegen.iree import bundle  # It loads IREE.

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
