"""One operand of a contraction on its way through a GPU's shared memory, a block at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.builder import Values
from tilefarm.codegen.llvm.values import (
    Condition,
    Flag,
    Index,
    Value,
    bytes_of,
    least,
    literal,
    shaped,
)
from tilefarm.codegen.native import scalar
from tilefarm.codegen.native.body import Body, Lanes
from tilefarm.codegen.native.structure import contiguous, divides


@dataclass(frozen=True)
class Layout:
    """A block of `tile` steps of `outer` by `block` steps of `k`.

    It keeps the orientation that it has in global memory, so that it is copied by whole vectors.
    """

    operand: Expr
    outer: Expr
    k: Expr
    tile: int
    block: int
    width: int  # the most elements in one copy
    padding: int  # elements after each line

    @property
    def k_inner(self) -> bool:
        return contiguous(self.operand, self.k)

    @property
    def line(self) -> int:
        return self.block if self.k_inner else self.tile

    @property
    def lines(self) -> int:
        return self.tile if self.k_inner else self.block

    @property
    def pitch(self) -> int:
        return self.line + self.padding

    @property
    def size(self) -> int:
        """Bytes."""
        return self.lines * self.pitch * bytes_of(scalar.register_type(self.operand.dtype))

    @property
    def vector(self) -> int:
        """The widest copy that never straddles the end of a line or of the operand."""
        inner, width = self.k if self.k_inner else self.outer, self.width
        while self.line % width or not divides(width, inner):
            width //= 2
        return width


class Stage:
    def __init__(self, body: Body, layout: Layout, origin: Mapping[Expr, Index]) -> None:
        self.body, self.b, self.layout, self.origin = body, body.b, layout, origin
        self.element = scalar.register_type(layout.operand.dtype)
        self.memory = self.b.scratch(layout.size)
        self.width = layout.vector
        self.cells = layout.lines * layout.line // self.width
        self.copies = len(self._passes())  # per thread and block

    def fetch(self, k0: Index) -> Values:
        """Load this thread's part of the block at `k0`, which is inside `k`, into registers."""
        return [self._load(k0, *self._cell(first)[:2]) for first in self._passes()]

    def commit(self, vectors: Values) -> None:
        """Store what `fetch` gave into shared memory."""
        for first, vector in zip(self._passes(), vectors, strict=True):
            outer, step, mine = self._cell(first)
            place, align = self.place(outer, step), self._alignment(self.width)
            self.b.when(mine, partial(self.b.store, place, vector, align))

    def place(self, outer: Index, step: Index) -> Value:
        line, within = (outer, step) if self.layout.k_inner else (step, outer)
        return self.b.offset(self.memory, self.element, line * self.layout.pitch + within)

    def read(self, outer: Index, outers: int, step: Index, steps: int) -> list[list[Value]]:
        """The scalars `[step][outer]` of a patch that starts at multiples of its two sizes."""

        def run(outer: Index, step: Index, count: int) -> list[Value]:
            kind = shaped(self.element, count)
            return self.b.lanes(self.b.load(self.place(outer, step), kind, self._alignment(count)))

        if not self.layout.k_inner:
            return [run(outer, step + i, outers) for i in range(steps)]
        lines = [run(outer + i, step, steps) for i in range(outers)]
        return [list(column) for column in zip(*lines, strict=True)]

    def _alignment(self, count: int) -> int:
        pitch = self.layout.pitch
        return min(16, bytes_of(self.element) * min(count, pitch & -pitch))

    def _passes(self) -> range:
        return range(0, self.cells, self.b.threads)

    def _cell(self, first: int) -> tuple[Index, Index, Condition]:
        """This thread's vector in one pass, and whether the block has that many vectors."""
        cell, per_line = self.b.thread() + first, self.layout.line // self.width
        mine: Condition = True
        if first + self.b.threads > self.cells:
            mine, cell = cell < self.cells, least(cell, self.cells - 1)
        line, within = cell // per_line, cell % per_line * self.width
        return (line, within, mine) if self.layout.k_inner else (within, line, mine)

    def _load(self, k0: Index, outer: Index, step: Index) -> Value:
        """Past the end of `k` the value is zero. Past the end of `outer` it is never used."""
        layout, body = self.layout, self.body
        inner = layout.k if layout.k_inner else layout.outer
        at = {**self.origin, layout.outer: self.origin[layout.outer] + outer, layout.k: k0 + step}
        inside = divides(layout.block, layout.k) or at[layout.k] < body.extent(layout.k)
        for loop, tile in ((layout.outer, layout.tile), (layout.k, layout.block)):
            if not divides(tile, loop):
                at[loop] = least(at[loop], body.extent(loop) - (self.width if loop == inner else 1))
        value = body.at(at, Lanes(inner, self.width)).vector(layout.operand)
        if isinstance(inside, Flag):
            return self.b.code.select(inside.value, value, literal(self.element, 0, self.width))
        return value
