"""Compiles with IREE, and reads back how each dispatch is really launched."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tilefarm.codegen.expr import Expr
from tilefarm.codegen.iree import tools
from tilefarm.codegen.iree.scalars import Op, Scalars, descendants, parse
from tilefarm.codegen.kernel import Geometry

_DUMP = (
    "--mlir-print-ir-after=iree-hal-translate-all-executables",
    "--mlir-print-local-scope",
)


@dataclass(frozen=True)
class Applied:
    """The launch that IREE really gave a dispatch, and the shared memory that it asks for."""

    geometry: Geometry
    shared_bytes: int


@dataclass(frozen=True)
class Built:
    """What IREE compiled, and the names of the executables that it replaced with ours."""

    data: bytes
    executables: dict[str, str]  # the text of each, by name, after IREE's code generator
    substituted: frozenset[str]


def read_count(op: Op) -> tuple[Expr, ...]:
    """The three workgroup counts that the first region of `op` computes from the workload."""
    block = op.regions[0].blocks[0]
    workload = list(block.arguments)[1:]
    scalars = Scalars({v: Expr("workload", "i64", attr=i) for i, v in enumerate(workload)})
    return tuple(map(scalars, list(block.operations)[-1].operands))


def read_geometry(op: Op) -> Geometry:
    """The launch that a `hal.executable.export` or an `iree_codegen.dispatch_config` gives."""
    attributes = op.attributes
    size = list(attributes["workgroup_size"]) if "workgroup_size" in attributes else []
    size = [getattr(n, "value", n) for n in size]
    subgroup = attributes["subgroup_size"].value if "subgroup_size" in attributes else None
    return Geometry((*size, 1, 1, 1)[:3], subgroup, read_count(op))


def build(source: bytes, flags: Sequence[str], name: str) -> Built:
    """Compile, and keep the text of each executable as IREE's code generator leaves it."""
    output = tools.iree_compile(source, [*flags, *_DUMP], name)
    dumps = re.finditer(r'^hal\.executable [^@]*@"?(.*?)"? \{$.*?^\}$', output.log, re.M | re.S)
    substituted = re.findall(r"NOTE: hal\.executable `(.*?)` substituted", output.log)
    return Built(output.data, {dump[1]: dump[0] for dump in dumps}, frozenset(substituted))


def applied(executable: str) -> Applied:
    """Read the launch from one of the texts in `Built.executables`."""
    module = parse(executable)
    export = next(descendants(module, "hal.executable.export"))
    attributes = export.attributes
    local = "workgroup_local_memory"
    shared = attributes[local].value if local in attributes else 0
    return Applied(read_geometry(export), shared)
