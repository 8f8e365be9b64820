"""Uses an export later: compiles a program with it, or says whether it still applies."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tilefarm.codegen.iree import bundle, tools
from tilefarm.errors import InputError, TilefarmError
from tilefarm.tuner.farm.pool import Farm, LocalFarm
from tilefarm.tuner.farm.tasks import Job
from tilefarm.tuner.plan import model_source


@dataclass(frozen=True)
class Verdict:
    """Whether one target's folder of an export still applies to its program."""

    folder: Path
    stale: dict[str, str]  # the entries that no longer apply, and why
    problem: str  # why `tilefarm compile` would refuse the export; empty if it would not
    entries: int


def _mlir(folder: Path, name: str | None, local: Farm) -> tuple[bytes, str]:
    """The MLIR and the name of the file `name`, or else of the one that was tuned."""
    manifest = bundle.read_manifest(folder)
    name = name or manifest.get("input", "")
    path = model_source.locate(name, Path(name))
    if path.suffix == ".onnx" and manifest.get("onnx_shapes") is None:
        raise InputError(f"{folder} was not made from an ONNX model")
    return model_source.mlir_of(path, manifest.get("onnx_shapes"), local), name


def compile_with(folder: Path, name: str) -> bytes:
    """The `.vmfb` of the program in the file `name`, built with one target's export."""
    with LocalFarm() as local:
        build = partial(bundle.build, folder.absolute(), *_mlir(folder, name, local))
        built: bundle.Built = local.call(Job(build, tools.COMPILE_SECONDS))
    return built.vmfb


def verify(out: Path, name: str | None) -> list[Verdict]:
    """A verdict for each target of `out`, which is a whole export or one target's folder."""
    verdicts = []
    with LocalFarm() as local:
        for folder in sorted(path.parent for path in out.glob(f"*/{bundle.MANIFEST}")) or [out]:
            arguments = (folder.absolute(), *_mlir(folder, name, local))
            stale, problem = {}, ""
            try:
                local.call(Job(partial(bundle.build, *arguments), tools.COMPILE_SECONDS))
            except TilefarmError as error:
                stale = local.call(Job(partial(bundle.stale, *arguments), tools.COMPILE_SECONDS))
                problem = str(error)
            verdicts.append(
                Verdict(folder, stale, problem, len(bundle.read_manifest(folder)["dispatches"]))
            )
    return verdicts
