"""One operand of a contraction on its way through a GPU's shared memory, a block at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from tilefarm.codegen import dtypes, indexing
from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.nvptx import NvptxBuilder
from tilefarm.codegen.llvm.values import (
    I16,
    Condition,
    Flag,
    Index,
    Type,
    Value,
    bytes_of,
    choose,
    least,
    literal,
    shaped,
)
from tilefarm.codegen.native import scalar
from tilefarm.codegen.native.body import Body, Lanes, Point
from tilefarm.codegen.native.structure import contiguous, divides

CHUNK_BYTES, BANKS_BYTES = 16, 128
# How lines are kept from meeting in the same banks: not at all, by a chunk of padding after each,
# or by permuting each line's chunks.
ARRANGEMENTS = ("swizzled", "padded", "plain")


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
    arrangement: str
    bits: bool = False  # The operand stays 16 bits wide, for a matrix instruction.

    @property
    def element(self) -> Type:
        return I16 if self.bits else scalar.register_type(self.operand.dtype)

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // bytes_of(self.element)

    @property
    def k_inner(self) -> bool:
        return contiguous(self.operand, self.k)

    @property
    def inner(self) -> Expr:
        return self.k if self.k_inner else self.outer

    @property
    def line(self) -> int:
        return self.block if self.k_inner else self.tile

    @property
    def lines(self) -> int:
        return self.tile if self.k_inner else self.block

    @property
    def pitch(self) -> int:
        return self.line + self.chunk * (self.arrangement == "padded")

    @property
    def size(self) -> int:
        """Bytes, in whole chunks."""
        return -(-self.lines * self.pitch // self.chunk) * CHUNK_BYTES

    @property
    def vector(self) -> int:
        """The widest copy that never straddles the end of a line or of the operand."""
        width = self.width
        while self.line % width or not divides(width, self.inner):
            width //= 2
        return width

    @property
    def vectors(self) -> int:
        return self.lines * self.line // self.vector

    def copies_as_is(self, dispatch: Dispatch) -> bool:
        """Whether each copy is 16 aligned bytes of a buffer, which need no conversion."""
        load = self.operand
        if load.op != "load" or self.vector != self.chunk:
            return False
        same = dtypes.size_of(load.dtype) == bytes_of(self.element)
        aligned = indexing.divisor(load.args[0], {self.inner: self.chunk}) % self.chunk == 0
        aligned &= dispatch.buffers[load.number].alignment % CHUNK_BYTES == 0
        return same and aligned and indexing.stride(load.args[0], self.inner) == 1


class Stage:
    """Shared memory for `slots` blocks. `slot` is the one that stores and reads now go to."""

    def __init__(
        self, body: Body, layout: Layout, origin: Mapping[Expr, Index], slots: int = 1
    ) -> None:
        self.body, self.b, self.layout, self.origin = body, body.b, layout, origin
        self.memory = self.b.scratch(layout.size * slots)
        self.slot: Index = 0
        self._passes = range(0, layout.vectors, self.b.threads)
        self.copies = len(self._passes)  # per thread and block

    def fetch(self, k0: Index) -> Values:
        """Load this thread's part of the block at `k0`, which is inside `k`, into registers."""
        layout, vectors = self.layout, []
        for first in self._passes:
            point, inside = self._source(k0, *self._cell(first)[:2])
            value = point.stored(layout.operand) if layout.bits else point.vector(layout.operand)
            value = self.b.code.bitcast(value, shaped(layout.element, layout.vector))
            if isinstance(inside, Flag):
                zeros = literal(layout.element, 0, layout.vector)
                value = self.b.code.select(inside.value, value, zeros)
            vectors.append(value)
        return vectors

    def commit(self, vectors: Values) -> None:
        """Store what `fetch` gave into shared memory."""
        for first, vector in zip(self._passes, vectors, strict=True):
            outer, step, mine = self._cell(first)
            self.b.when(mine, partial(self._write, outer, step, vector))

    def start_copy(self, k0: Index) -> None:
        """`fetch` and `commit` in one, without waiting. The layout must copy as it is."""
        assert isinstance(self.b, NvptxBuilder)
        load = self.layout.operand
        for first in self._passes:
            outer, step, mine = self._cell(first)
            point, inside = self._source(k0, outer, step)
            source, size = point.address(load.number, load.args[0]), choose(inside, CHUNK_BYTES, 0)
            self.b.when(mine, partial(self.b.copy_async, self.place(outer, step), source, size))

    def place(self, outer: Index, step: Index) -> Value:
        layout = self.layout
        line, within = (outer, step) if layout.k_inner else (step, outer)
        if layout.arrangement == "swizzled" and layout.line % layout.chunk == 0:
            # Short lines share a row of banks, and so take the same permutation.
            kinds = math.gcd(layout.line // layout.chunk, BANKS_BYTES // CHUNK_BYTES)
            sharing = BANKS_BYTES // CHUNK_BYTES // kinds
            within = within ^ line // sharing % kinds * layout.chunk
        start = self.slot * (layout.size // bytes_of(layout.element))
        return self.b.offset(self.memory, layout.element, start + (line * layout.pitch + within))

    def read(self, outer: Index, outers: int, step: Index, steps: int) -> list[list[Value]]:
        """The scalars `[step][outer]` of a patch that starts at multiples of its two sizes."""

        def run(outer: Index, step: Index, count: int) -> list[Value]:
            pieces = self._pieces(outer, step, count)
            loads = (
                self.b.load(p, shaped(self.layout.element, n), align) for p, n, align in pieces
            )
            return [scalar for vector in loads for scalar in self.b.lanes(vector)]

        if not self.layout.k_inner:
            return [run(outer, step + i, outers) for i in range(steps)]
        lines = [run(outer + i, step, steps) for i in range(outers)]
        return [list(column) for column in zip(*lines, strict=True)]

    def _write(self, outer: Index, step: Index, vector: Value) -> None:
        lanes = self.b.lanes(vector)
        for i, (place, count, align) in enumerate(self._pieces(outer, step, len(lanes))):
            self.b.store(place, self.b.vector(lanes[i * count : (i + 1) * count]), align)

    def _pieces(self, outer: Index, step: Index, count: int) -> list[tuple[Value, int, int]]:
        """The address, length and alignment of each chunk of a run along a line."""
        layout, length = self.layout, min(count, self.layout.chunk)
        align = bytes_of(layout.element) * math.gcd(length, layout.pitch)
        moves = ((0, i) if layout.k_inner else (i, 0) for i in range(0, count, length))
        return [(self.place(outer + down, step + on), length, align) for down, on in moves]

    def _cell(self, first: int) -> tuple[Index, Index, Condition]:
        """This thread's vector in one pass, and whether the block has that many vectors."""
        layout, cell = self.layout, self.b.thread() + first
        mine: Condition = True
        if first + self.b.threads > layout.vectors:
            mine, cell = cell < layout.vectors, least(cell, layout.vectors - 1)
        per_line = layout.line // layout.vector
        line, within = cell // per_line, cell % per_line * layout.vector
        return (line, within, mine) if layout.k_inner else (within, line, mine)

    def _source(self, k0: Index, outer: Index, step: Index) -> tuple[Point, Condition]:
        """A vector of the operand, moved back inside it, and whether it counts.

        Past the end of `k` it must become zeros. Past the end of `outer` it is never used.
        """
        layout, body = self.layout, self.body
        at = {**self.origin, layout.outer: self.origin[layout.outer] + outer, layout.k: k0 + step}
        inside = divides(layout.block, layout.k) or at[layout.k] < body.extent(layout.k)
        for loop, tile in ((layout.outer, layout.tile), (layout.k, layout.block)):
            if not divides(tile, loop):
                length = layout.vector if loop == layout.inner else 1
                at[loop] = least(at[loop], body.extent(loop) - length)
        return body.at(at, Lanes(layout.inner, layout.vector)), inside
