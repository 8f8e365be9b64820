"""A `dataflow` graph as data.

Each value is a token that either arrives or does not. An op fires once its operands have arrived,
except that `demux` passes its token to one result only, and `mux` waits for one input only.
"""

import functools
from dataclasses import dataclass

from tilefarm.errors import InputError

SIZES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "f16": 2, "f32": 4, "f64": 8, "ptr": 8}
DIVISIONS = ("sdiv", "udiv", "srem", "urem")
CASTS = ("sext", "zext", "trunc")


@dataclass(frozen=True)
class Access:
    """How a load, a store or an atomic update reaches memory."""

    dtype: str
    alignment: int
    ordering: str = ""  # empty unless it is atomic
    scope: str = "system"
    update: str = ""
    volatile: bool = False


@dataclass(frozen=True)
class Node:
    """One op of a graph. Its operands and its results are the names of values."""

    op: str
    line: int
    operands: tuple[str, ...]
    results: tuple[str, ...]
    access: Access | None = None
    # A constant's value; a predicate; or an address's byte offset, and the stride of each index.
    numbers: tuple[float, ...] = ()


@dataclass(frozen=True)
class Graph:
    """A graph that has been parsed and checked: it has no cycle, and its types agree."""

    name: str
    path: str
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]  # each after those whose results it uses
    returned: tuple[str, ...]
    types: dict[str, str]  # a key of SIZES, `none`, or `memref`

    @functools.cached_property
    def arguments(self) -> list[str]:
        """The inputs that hold data, without memories that only pointers reach."""
        indexed = {
            name
            for node in self.nodes
            for name in node.operands
            if not node.access or self.types[node.operands[1]] != "ptr"
        }
        kinds = ((name, self.types[name]) for name in self.inputs)
        return [n for n, kind in kinds if kind != "none" and (kind != "memref" or n in indexed)]

    @property
    def results(self) -> list[str]:
        """The returned values that hold data. The kernel stores each in an array of its own."""
        return [name for name in self.returned if self.types[name] not in ("none", "memref", "ptr")]

    def error(self, node: Node, message: str) -> InputError:
        """An error to raise, which names the file and the node's line."""
        return InputError(f"{self.path}:{node.line}: {message}")
