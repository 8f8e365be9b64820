"""A `dispatch_config` entry: a kernel's launch geometry, as IREE's dumps spell it."""

import re
from dataclasses import dataclass

from tilefarm.codegen.expr import Expr
from tilefarm.codegen.kernel import Geometry

ENTRY_PATTERN = r"(?s)iree_codegen\.dispatch_config\s.*?iree_codegen\.yield[^}]*\}"
_AFFINE = {"addi": "+", "subi": "-", "muli": "*", "ceildivsi": "ceildiv", "floordivsi": "floordiv"}


def quoted(text: str) -> str:
    """An MLIR string literal."""
    plain = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%02X" % byte[0][0], text.encode())
    return f'"{plain.decode()}"'


def reference(name: str) -> str:
    """A reference to an MLIR symbol, in quotes if its name needs them."""
    return f"@{name}" if re.fullmatch(r"[A-Za-z_][\w$.]*", name, re.A) else f"@{quoted(name)}"


@dataclass(frozen=True)
class Entry:
    """The launch of one dispatch. Its `str` is the `iree_codegen.dispatch_config` op."""

    name: str
    workloads: int
    geometry: Geometry

    @property
    def parameters(self) -> str:
        """The arguments of the count region: the device, then each number of the workload."""
        workload = (f", %arg{i + 1}: index" for i in range(self.workloads))
        return "%arg0: !hal.device" + "".join(workload)

    @property
    def sizes(self) -> str:
        """The attributes that give the workgroup's size and the subgroup's."""
        geometry = self.geometry
        subgroup = f" subgroup_size = {geometry.subgroup_size}" if geometry.subgroup_size else ""
        return f"workgroup_size = {list(geometry.workgroup_size)}{subgroup}"

    def count(self, terminator: str) -> str:
        """The ops of the count region, one to a line."""
        writer = _Writer()
        results = ", ".join(writer.name(count) for count in self.geometry.count)
        ending = f"{terminator} {results} : index, index, index"
        return "\n".join([*writer.constants.values(), *writer.lines, ending])

    def __str__(self) -> str:
        body = self.count("iree_codegen.yield").replace("\n", "\n  ")
        head = f"iree_codegen.dispatch_config {reference(self.name)} {self.sizes}"
        return f"{head} {{\n^bb0({self.parameters}):\n  {body}\n}}"


def parse_entries(text: str) -> list[Entry]:
    """The entries of a dump or of an export. What stands around them is passed over."""
    from tilefarm.codegen.iree import readback, scalars

    entries = []
    for found in re.findall(ENTRY_PATTERN, text):
        module = scalars.parse(found)
        op = next(scalars.children(module))
        name = op.attributes["function_ref"].value
        workloads = len(op.regions[0].blocks[0].arguments) - 1  # The first is the device.
        entries.append(Entry(name, workloads, readback.read_geometry(op)))
    return entries


class _Writer:
    """Writes the expression of a workgroup count as MLIR's `affine` and `arith` ops."""

    def __init__(self) -> None:
        self.constants: dict[int, str] = {}
        self.lines: list[str] = []

    def name(self, node: Expr) -> str:
        """The name of a value of type index that holds `node`."""
        if (number := node.static) is not None:
            self.constants[number] = f"%c{number} = arith.constant {number} : index"
            return f"%c{number}"
        if node.op == "workload":
            return f"%arg{node.number + 1}"
        if node.op in _AFFINE or node.op == "minsi":
            symbols: list[str] = []
            parts = node.args if node.op == "minsi" else [node]
            results = ", ".join(self._affine(part, symbols, outermost=True) for part in parts)
            declared = ", ".join(f"s{i}" for i in range(len(symbols)))
            op = "affine.min" if node.op == "minsi" else "affine.apply"
            line = f"{op} affine_map<()[{declared}] -> ({results})>()[{', '.join(symbols)}]"
        elif node.op == "cmpi":
            line = f"arith.cmpi {node.attr}, {', '.join(map(self.name, node.args))} : index"
        else:
            line = f"arith.{node.op} {', '.join(map(self.name, node.args))} : index"
        self.lines.append(f"%{len(self.lines)} = {line}")
        return f"%{len(self.lines) - 1}"

    def _affine(self, node: Expr, symbols: list[str], outermost: bool = False) -> str:
        """`node` as an affine expression. Its other parts are added to `symbols`."""
        if node.static is not None:
            return str(node.static)
        if node.op in _AFFINE:
            text = f" {_AFFINE[node.op]} ".join(self._affine(arg, symbols) for arg in node.args)
            return text if outermost else f"({text})"
        name = self.name(node)
        if name not in symbols:
            symbols.append(name)
        return f"s{symbols.index(name)}"
