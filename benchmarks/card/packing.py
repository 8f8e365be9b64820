"""Builds what gpu.py needs from IREE's compiler, for a machine that lacks it."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import tilefarm
from card import encoder, wheels
from card.rows import DUMPS, SIZES, SMALL, launch_of, read_program, source_of
from tilefarm.codegen import generators, program
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.domain import Config
from tilefarm.codegen.iree import bundle, tools
from tilefarm.codegen.program import Program, Site
from tilefarm.codegen.space import Space

MOST_BYTES = 60 << 20  # With the source, it stays under 64 MiB.


def _extract(folder: Path, name: str, source: Path, target: str) -> None:
    """The program's dispatches, and its untuned build. Files that are there already stay."""
    path = folder / f"{name}.json"
    if not path.exists():
        scalars = {"inputs": dict(enumerate({"value": 8} for _ in range(4)))}
        sweep = {"input": source, "targets": [target], **(scalars if name == "flat_index" else {})}
        tilefarm.extract(sweep, path)
        found = program.read_extract(path.read_bytes(), name)
        built = tools.iree_compile(found.source, found.programs[0].flags)
        (folder / f"{name}.vmfb").write_bytes(built.data)


def _first_guess(extracted: Program, site: Site, launch: Launch) -> Config:
    families = generators.families(site, extracted, with_iree=False)
    return Space(families, launch).starts()[0]


def _build(folder: Path, name: str, configs: dict[str, Config]) -> bytes:
    """The program, with a kernel of each config in place of the dispatch that it is for."""
    found = program.read_extract((folder / f"{name}.json").read_bytes(), name)
    (extracted,) = found.programs
    sites = (site for site in extracted.sites if site.name in configs)
    kernels = {x.name: generators.builder(x, extracted, configs[x.name])() for x in sites}
    with tempfile.TemporaryDirectory() as scratch:
        bundle.write(Path(scratch), *bundle.contents(extracted, kernels, Path()))
        return bundle.build(Path(scratch), found.source, name).vmfb


def _export_rows(folder: Path, name: str, sizes: list[int], table: Path | None) -> None:
    """The program with each row's winner in `table`, or else with the first guess."""
    rows = json.loads(table.read_text())["rows"] if table and table.exists() else []
    winners = {row["size"]: row.get("config") for row in rows if row["name"] == name}
    extracted = read_program(folder / f"{name}.json")
    (site,) = extracted.sites
    for size in sizes:
        config = winners.get(size) or _first_guess(extracted, site, launch_of(extracted, size))
        (folder / f"{name}-{size}.vmfb").write_bytes(_build(folder, name, {site.name: config}))
        (folder / f"{name}-{size}.config").write_text(json.dumps(config))


def _guess_model(folder: Path) -> None:
    """Before any sweep, the model gets each dispatch's first guess."""
    extracted = read_program(folder / "model.json")
    sites = (site for site in extracted.sites if site.dispatch and site.dispatch.stores)
    configs = {x.name: _first_guess(extracted, x, x.calls[0].launch({})) for x in sites}
    (folder / "model-tuned.vmfb").write_bytes(_build(folder, "model", configs))
    print(*(f"{name}: {config}" for name, config in configs.items()), sep="\n")


def _export_model(folder: Path, run: Path) -> None:
    """Export an earlier trip's sweep, and send the run along, so that the next sweep resumes it."""
    shutil.copytree(run, folder / "run", dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (exported,) = tilefarm.open(folder / "run").export(scratch)
        source = program.read_extract((folder / "model.json").read_bytes(), "model").source
        built = bundle.build(exported.folder, source, "model")
    (folder / "model-tuned.vmfb").write_bytes(built.vmfb)
    print(
        f"{len(exported.trials)} of the model's dispatches are exported", *exported.notes, sep="\n"
    )


def pack(arguments: argparse.Namespace) -> None:
    folder, results = arguments.folder, arguments.results
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, sizes in (SMALL if arguments.small else SIZES).items():
            Path(scratch, f"{name}.mlir").write_bytes(source_of(name))
            _extract(folder, name, Path(scratch, f"{name}.mlir"), arguments.target)
            _export_rows(folder, name, sizes, results and results / "table.json")
        encoder.write_onnx(Path(scratch, "model.onnx"), encoder.sized(arguments.small))
        _extract(folder, "model", Path(scratch, "model.onnx"), arguments.target)
    if results and (results / "run").exists():
        _export_model(folder, results / "run")
    else:
        _guess_model(folder)
    for pattern, _ in DUMPS.values():
        for path in arguments.dumps.glob(pattern) if arguments.dumps else ():
            shutil.copyfile(path, folder / path.name)
    if not (folder / "site.tar.xz").exists():
        wheels.pack(folder / "site.tar.xz", arguments.python)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    if size > MOST_BYTES:
        raise SystemExit(f"{folder} holds {size >> 20} MiB, and the limit is {MOST_BYTES >> 20}")
    print(f"{folder} holds {size >> 20} MiB")
