"""ONNX models, brought into IREE's own input dialects once, so that later steps are quick."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilefarm.codegen import dtypes
from tilefarm.codegen.iree import tools
from tilefarm.codegen.kernel import CompileError
from tilefarm.codegen.program import Argument, Shapes
from tilefarm.errors import InputError

OPSET = 17  # IREE fails on some ops of older sets, such as Unsqueeze.


def _load(path: Path, with_weights: bool) -> Any:
    import onnx

    try:
        model = onnx.load_model(path, "protobuf", with_weights)
    except Exception as error:  # from protobuf, from the file system, or about external data
        raise InputError(f"{path}: cannot read it as an ONNX model: {error}") from None
    if not model.graph.output:
        raise InputError(f"{path}: not an ONNX model: it has no outputs")
    return model


def _inputs(model: Any) -> Sequence[Any]:
    """The inputs that a caller must give. Old models list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def arguments(path: Path) -> list[Argument]:
    """The model's inputs, read without its weights. A dynamic dimension always gets a name."""
    import onnx

    names, found = {kind: name for name, kind in dtypes.NUMPY.items()}, []
    for value in _inputs(_load(path, with_weights=False)):
        tensor = value.type.tensor_type
        if not tensor.HasField("shape"):
            raise InputError(f"{path}: the input {value.name!r} is not a tensor of known rank")
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        labels = (dim.dim_param or f"{value.name}_{i}" for i, dim in enumerate(tensor.shape.dim))
        found.append(Argument(value.name, names.get(kind, str(kind)), shape, tuple(labels)))
    return found


def convert(path: Path, shapes: Shapes) -> bytes:
    """MLIR bytecode of the model, with the inputs' dimensions fixed wherever `shapes` has one."""
    import onnx

    model = _load(path, with_weights=True)
    inputs = _inputs(model)
    if [len(value.type.tensor_type.shape.dim) for value in inputs] != list(map(len, shapes)):
        raise InputError(f"{path} has other inputs than the model that was tuned")
    for value, shape in zip(inputs, shapes, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
            if size is not None and dim.dim_value <= 0:
                dim.dim_value = size
    del model.graph.value_info[:]  # Shapes that were inferred before these sizes were known.
    with tempfile.TemporaryDirectory() as folder:
        onnx.save_model(model, Path(folder, "model.onnx"), save_as_external_data=True)
        importer = [sys.executable, "-P", "-m", "iree.compiler.tools.import_onnx", "model.onnx"]
        done = subprocess.run(
            [*importer, f"--opset-version={OPSET}"], cwd=folder, capture_output=True
        )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        cause = re.split(r"^(?=[\w.]+(?:Error|Exception)\b)", said, flags=re.M)[-1]
        raise InputError(f"{path}: IREE cannot import it: {cause[:400]}")
    flags = ["--compile-to=input", "--emit-mlir-bytecode"]
    try:
        return tools.iree_compile(done.stdout, flags, str(path)).data
    except CompileError as error:
        raise InputError(f"{path}: {_blame(model, str(error), done.stdout)}") from None


def _blame(model: Any, message: str, text: bytes) -> str:
    """Name an operator that ONNX does not define, or else the one on the line that failed."""
    import onnx

    own = {(function.domain, function.name) for function in model.functions}
    used = ((node.domain, node.op_type) for node in model.graph.node)
    culprits = [
        op for domain, op in used if (domain, op) not in own and not onnx.defs.has(op, domain)
    ]
    if (place := re.search(r":([1-9]\d*):\d+: error", message)) and not culprits:
        line = text.split(b"\n", int(place[1]))[int(place[1]) - 1].decode(errors="replace")
        culprits = re.findall(r'torch\.operator "onnx\.([^"]+)"', line)
    if culprits:
        return f"IREE cannot import the operator {culprits[0]} as this model uses it"
    return f"IREE cannot import it: {message}"
