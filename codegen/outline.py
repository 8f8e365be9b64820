"""The outline of a dispatch at one launch: enough to tell which others want the same configs."""

import math
from dataclasses import dataclass

from tilefarm.codegen import attention, dtypes
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.native import structure

FEW_ROWS = 128  # Below this, the number of rows decides more than any other size does.


@dataclass(frozen=True)
class Outline:
    """The kind and the main sizes of a dispatch. Near outlines tend to have the same winners."""

    kind: str  # `contraction`, `attention`, `reduction`, `transpose` or `map`
    element_bytes: int  # of the largest input
    layout: str  # the loops along which the inputs are contiguous, where that can differ
    batch: int
    rows: int
    columns: int
    depth: int  # of a reduction

    def distance(self, other: "Outline") -> float:
        """0 for equals, 1 for a size that is 16 times as large, and infinity for another kind."""
        if self.kind != other.kind:
            return math.inf

        def octaves(a: int, b: int) -> float:
            return abs(math.log2(max(a, 1) / max(b, 1)))

        sizes = ("batch", "rows", "columns", "depth")
        found = sum(octaves(getattr(self, name), getattr(other, name)) for name in sizes) / 4
        found += octaves(min(self.rows, FEW_ROWS), min(other.rows, FEW_ROWS)) / 2
        found += octaves(self.element_bytes, other.element_bytes)
        return found if self.layout == other.layout else found + 1


def of(dispatch: Dispatch, launch: Launch) -> Outline:
    """The outline of a dispatch at one launch."""

    def steps(*loops: Expr) -> int:
        return math.prod(launch.value(loop.extent) for loop in loops)

    read = [dispatch.buffers[i] for i in sorted(dispatch.read)] or dispatch.buffers
    size = dtypes.size_of(max(read, key=lambda buffer: launch.value(buffer.length)).dtype)
    *outer, last = dispatch.loops
    if fused := attention.of(dispatch):
        batch, rows = steps(*outer[:-1]), steps(*outer[-1:])
        return Outline("attention", size, "", batch, rows, steps(last), steps(fused.k))
    if shape := structure.contraction(dispatch):
        operands = ((shape.a, "m"), (shape.b, "n"))
        layout = "".join("k" if structure.contiguous(x, shape.k) else name for x, name in operands)
        sizes = (steps(*shape.batch), steps(shape.m), steps(shape.n), steps(shape.k))
        return Outline("contraction", size, layout, *sizes)
    if dispatch.reductions:
        rowwise = structure.rows(dispatch)
        depth = max(steps(reduction.args[0]) for reduction in dispatch.reductions)
        sizes = (1, steps(*rowwise.outer, rowwise.m, rowwise.n), 1, depth)
        return Outline("reduction", size, "n" if rowwise.across else "k", *sizes)
    if structure.plane(dispatch).transposed:
        return Outline("transpose", size, "", 1, steps(*outer), steps(last), 1)
    return Outline("map", size, "", 1, 1, steps(*dispatch.loops), 1)
