"""A sweep's `input`: MLIR, extracted dispatches, or an ONNX model on disk or on Hugging Face."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tilefarm.codegen.iree import onnx_model, tools
from tilefarm.codegen.program import Program, Shapes, read_extract
from tilefarm.errors import InputError, unreadable
from tilefarm.tuner.farm.pool import Farm
from tilefarm.tuner.farm.tasks import Job
from tilefarm.tuner.plan import sizes
from tilefarm.tuner.plan.sizes import Size
from tilefarm.tuner.sweep.loader import SweepFile

HUB_FILES = ("onnx/model.onnx", "model.onnx")
_REPOSITORY = r"[\w][\w.-]*/[\w][\w.-]*"
_FILE_ENDINGS = (".mlir", ".mlirbc", ".json", ".onnx")


@dataclass(frozen=True)
class ModelSource:
    """A sweep's `input`, read: the MLIR that IREE compiles, and what came with it."""

    name: str  # an absolute path, or a name on Hugging Face
    mlir: bytes
    extracted: tuple[Program, ...] = ()
    # For an ONNX model, whose sizes are settled before it is imported.
    shapes: Shapes | None = None
    sizes: tuple[Size, ...] = ()


def _hub_name(name: str, path: Path) -> tuple[str, tuple[str, ...]] | None:
    """The repository and the files to try. A name that could be a mistyped path is not one."""
    if explicit := re.fullmatch(rf"hf://({_REPOSITORY})(?:/(.+))?", name):
        return explicit[1], (explicit[2],) if explicit[2] else HUB_FILES
    bare = re.fullmatch(_REPOSITORY, name) and not name.endswith(_FILE_ENDINGS)
    return (name, HUB_FILES) if bare and not path.parent.exists() else None


def _download(repository: str, files: tuple[str, ...]) -> Path:
    """Fetch the first of `files` that a Hugging Face repository has, and return its path."""
    import huggingface_hub as hub

    try:
        present = hub.list_repo_files(repository) if len(files) > 1 else files
        if file := next((file for file in files if file in present), None):
            return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # The client raises errors of several libraries.
        raise InputError(
            f"cannot get {repository} from Hugging Face: {str(error).strip().splitlines()[0]}"
        ) from None
    raise InputError(f"{repository} has no {' or '.join(files)}; write hf://{repository}/FILE")


def locate(name: str, path: Path) -> Path:
    """`path`, which is where `name` points on disk, or the download of the model that it names."""
    found = _hub_name(name, path)
    return _download(*found) if found else path


def mlir_of(path: Path, shapes: Shapes | None, local: Farm) -> bytes:
    """What IREE compiles for this file. An ONNX model needs the `shapes` that it was tuned for."""
    if path.suffix == ".onnx" and shapes is not None:
        converted: bytes = local.call(
            Job(partial(onnx_model.convert, path.absolute(), shapes), tools.COMPILE_SECONDS)
        )
        return converted
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def load(file: SweepFile, local: Farm) -> ModelSource:
    """Read a sweep's `input`. An ONNX model is converted, for the sweep's sizes."""
    given = str(file.sweep.input)
    with file.blamed(("input",)):
        path = locate(given, file.resolve(given))
        data = mlir_of(path, None, local)
    name = str(path.absolute()) if path == file.resolve(given) else given
    if path.suffix == ".json":
        extract = read_extract(data, str(path))
        return ModelSource(name, extract.source, extract.programs)
    if path.suffix != ".onnx":
        return ModelSource(name, data)
    arguments = local.call(
        Job(partial(onnx_model.arguments, path.absolute()), tools.COMPILE_SECONDS)
    )
    settled, _ = sizes.resolve(file, arguments, defaults_allowed=False)
    # A dimension that is the same at every size is made static, which gives faster kernels.
    per_input = zip(
        *([value.shape or () for value in size.values] for size in settled), strict=True
    )
    shapes = tuple(
        tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*each, strict=True))
        for each in per_input
    )
    return ModelSource(name, mlir_of(path, shapes, local), (), shapes, tuple(settled))


def parameters(file: SweepFile) -> dict[str, str]:
    """The absolute path of each scope's weights."""
    names = file.sweep.parameters
    for name in names.values():
        if not file.resolve(name).is_file():
            raise file.error(("parameters",), f"there is no file {file.resolve(name)}")
    return {scope: str(file.resolve(name).absolute()) for scope, name in names.items()}
