"""One operand of a contraction on its way through a GPU's shared memory, a block at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.amdgpu import AmdgpuBuilder
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.nvptx import NvptxBuilder
from tilefarm.codegen.llvm.values import (
    Condition,
    Flag,
    Index,
    Int,
    Value,
    bytes_of,
    choose,
    least,
    literal,
    shaped,
)
from tilefarm.codegen.native import implicit_gemm
from tilefarm.codegen.native.body import Body, Lanes, Point
from tilefarm.codegen.native.layout import BANKS_BYTES, CHUNK_BYTES, Layout
from tilefarm.codegen.native.structure import divides

FEW_ROWS = 32  # A tile of no more may lie mostly past the end of its operand.


@dataclass(frozen=True)
class Cell:
    """Where a thread's vector or patch starts in a block: at `outer + down` and `step + on`."""

    outer: Index
    step: Index
    down: int
    on: int
    mine: Condition  # whether the block has that many cells


class Stage:
    """Copies blocks of one operand into shared memory, and says where their elements lie.

    It has room for `slots` blocks. `slot` is the one that stores and reads now go to.
    """

    def __init__(
        self, body: Body, layout: Layout, origin: Mapping[Expr, Index], slots: int = 1
    ) -> None:
        self.body, self.b, self.layout, self.origin = body, body.b, layout, origin
        self.memory = self.b.scratch(layout.size * slots)
        self.slot: Index = 0
        self._cells = layout.vectors // layout.patch
        self._passes = range(0, self._cells, self.b.threads)
        self.copies = len(self._passes) * layout.patch  # per thread and block

    def fetch(self, k0: Index) -> Values:
        """Load this thread's part of the block at `k0`, which is inside `k`, into registers."""
        layout, vectors = self.layout, []
        for cell in map(self._cell, self._passes):
            for i in range(layout.patch):
                point, inside = self._source(k0, replace(cell, on=cell.on + i))
                value = point.stored(layout.source) if layout.bits else point.vector(layout.source)
                value = self.b.code.bitcast(value, shaped(layout.element, layout.vector))
                if isinstance(inside, Flag):
                    zeros = literal(layout.element, 0, layout.vector)
                    value = self.b.code.select(inside.value, value, zeros)
                vectors.append(value)
        return vectors

    def commit(self, vectors: Values) -> None:
        """Store what `fetch` gave into shared memory."""
        patch = self.layout.patch
        for i, cell in enumerate(map(self._cell, self._passes)):
            self.b.when(cell.mine, partial(self._write, cell, vectors[i * patch : (i + 1) * patch]))

    def start_copy(self, k0: Index, whole: bool = False) -> None:
        """`fetch` and `commit` in one, without waiting. The layout must copy as it is.

        With `whole`, all of the block is inside `k`. Otherwise AMD also needs `clear`.
        """
        b, layout = self.b, self.layout
        for first in self._passes:
            if isinstance(b, AmdgpuBuilder):
                # A subgroup fills memory in the order of its lanes, so the sources are swizzled.
                cell = self._swizzled(self._cell(first))
                source, _ = self._address(k0, cell, whole)
                target = self._in_order(b.first_in_subgroup(), first)
                b.when(cell.mine, partial(b.load_direct, target, source))
                continue
            assert isinstance(b, NvptxBuilder)
            cell = self._cell(first)
            source, wanted = self._address(k0, cell, whole)
            if layout.tile <= FEW_ROWS and not divides(layout.tile, layout.outer):
                position = self.origin[layout.outer] + cell.outer + cell.down
                wanted = wanted & (position < self.body.extent(layout.outer))
            target = self.place(cell.outer, cell.step, cell.down, cell.on)
            size = choose(wanted, CHUNK_BYTES, 0)
            b.when(cell.mine, partial(b.copy_async, target, source, size))

    def clear(self, k0: Index) -> None:
        """Zero what this thread's direct loads, which have landed, put past the end of `k`."""
        b, layout = self.b, self.layout
        if divides(layout.block, layout.k):
            return
        zeros = literal(layout.element, 0, layout.chunk)
        for first in self._passes:
            cell = self._swizzled(self._cell(first))
            outside = k0 + cell.step + cell.on >= self.body.extent(layout.k)
            place = self._in_order(b.thread(), first)
            b.when(cell.mine & outside, partial(b.store, place, zeros, CHUNK_BYTES))

    def place(self, outer: Index, step: Index, down: int = 0, on: int = 0) -> Value:
        """The address of the element at `outer + down` and `step + on`.

        As much of `down` and `on` as the swizzle allows is added last. It then costs no register.
        """
        layout = self.layout
        line, within = (outer, step) if layout.k_inner else (step, outer)
        lines, along = (down, on) if layout.k_inner else (on, down)
        near_lines, near = lines % layout.period, along % (layout.kinds * layout.chunk)
        line = line + near_lines
        position = line * layout.pitch + ((within + near) ^ layout.swizzle(line))
        return self._element(position, (lines - near_lines) * layout.pitch + along - near)

    def read(self, outer: Index, outers: int, step: Index, steps: int) -> list[list[Value]]:
        """The scalars `[step][outer]` of a patch that starts at multiples of its two sizes."""

        def run(outer: Index, step: Index, count: int) -> list[Value]:
            pieces = self._pieces(Cell(outer, step, 0, 0, True), count)
            loads = (
                self.b.load(p, shaped(self.layout.element, n), align) for p, n, align in pieces
            )
            return [scalar for vector in loads for scalar in self.b.lanes(vector)]

        if not self.layout.k_inner:
            return [run(outer, step + i, outers) for i in range(steps)]
        lines = [run(outer + i, step, steps) for i in range(outers)]
        return [list(column) for column in zip(*lines, strict=True)]

    def _element(self, position: Index, further: int) -> Value:
        element, pointer = self.layout.element, self.memory
        for offset in (position, self.slot * (self.layout.size // bytes_of(element)), further):
            pointer = self.b.offset(pointer, element, offset)
        return pointer

    def _in_order(self, thread: Index, first: int) -> Value:
        """The address of chunk `thread + first` of the block."""
        return self._element(thread * self.layout.chunk, first * self.layout.chunk)

    def _write(self, cell: Cell, patch: Values) -> None:
        rows = [self.b.lanes(vector) for vector in patch]
        lines = rows if len(rows) == 1 else [list(column) for column in zip(*rows, strict=True)]
        for j, lanes in enumerate(lines):
            pieces = self._pieces(replace(cell, down=cell.down + j), len(lanes))
            for i, (place, count, align) in enumerate(pieces):
                self.b.store(place, self.b.vector(lanes[i * count : (i + 1) * count]), align)

    def _pieces(self, cell: Cell, count: int) -> list[tuple[Value, int, int]]:
        """The address, length and alignment of each chunk of a run along a line."""
        layout, length = self.layout, min(count, self.layout.chunk)
        align = bytes_of(layout.element) * math.gcd(length, layout.pitch)
        moves = ((0, i) if layout.k_inner else (i, 0) for i in range(0, count, length))
        places = (self.place(cell.outer, cell.step, cell.down + i, cell.on + j) for i, j in moves)
        return [(place, length, align) for place in places]

    def _cell(self, first: int) -> Cell:
        """This thread's cell in the pass that starts with cell number `first`."""
        layout, threads = self.layout, self.b.threads
        per_line = (layout.block if layout.inner == layout.k else layout.tile) // layout.vector
        number, lines = self.b.thread() + first, 0
        mine: Condition = True
        if first + threads > self._cells:
            mine, number = number < self._cells, least(number, self._cells - 1)
        elif threads % per_line == 0 and layout.patch == 1:
            number, lines = self.b.thread(), first // per_line
        if layout.patch > 1:
            # Neighbours read 128 bytes of a line. The next take the next patch, beside it in k.
            near = math.gcd(per_line, BANKS_BYTES // bytes_of(layout.element) // layout.vector)
            patches = layout.block // layout.patch
            across = number % near + number // (near * patches) * near
            return Cell(across * layout.vector, number // near % patches * layout.patch, 0, 0, mine)
        line, within = number // per_line, number % per_line * layout.vector
        if layout.k_inner:
            return Cell(line, within, lines, 0, mine)
        return Cell(within, line, 0, lines, mine)

    def _swizzled(self, cell: Cell) -> Cell:
        """The cell that the swizzle puts where `cell` would lie without one."""
        swizzle, period = self.layout.swizzle, self.layout.period
        if self.layout.k_inner:
            return replace(cell, step=cell.step ^ swizzle(cell.outer + cell.down % period))
        return replace(cell, outer=cell.outer ^ swizzle(cell.step + cell.on % period))

    def _address(self, k0: Index, cell: Cell, whole: bool) -> tuple[Value, Condition]:
        """As `_source`, for an operand that is a load."""
        layout, load = self.layout, self.layout.source
        separable = whole and layout.run % layout.block == 0
        if not separable or not (parts := implicit_gemm.parted(load.args[0], layout.k)):
            point, inside = self._source(k0, cell, whole)
            return point.address(load.number, load.args[0]), inside
        # The main loop then only adds one number to each pointer.
        start = self._source(0, cell, whole)[0].address(load.number, parts[0])
        moved = self.body.at({implicit_gemm.BLOCK: k0}).value(parts[1])
        return self.b.offset(start, layout.element, Int(self.b.code, moved)), True

    def _source(self, k0: Index, cell: Cell, whole: bool = False) -> tuple[Point, Condition]:
        """A vector of the operand, moved back inside it, and whether it counts.

        Past the end of `k` it must become zeros. Past the end of `outer` it is never used.
        """
        layout, body = self.layout, self.body
        at = {**self.origin, layout.k: k0 + cell.step + cell.on}
        at[layout.outer] = at[layout.outer] + cell.outer + cell.down
        whole = whole or divides(layout.block, layout.k)
        inside = whole or at[layout.k] < body.extent(layout.k)
        for loop, fits in ((layout.outer, divides(layout.tile, layout.outer)), (layout.k, whole)):
            if not fits:
                length = layout.vector if loop == layout.inner else 1
                at[loop] = least(at[loop], body.extent(loop) - length)
        at[implicit_gemm.RUN] = k0 if layout.run % layout.block == 0 else at[layout.k]
        return body.at(at, Lanes(layout.inner, layout.vector)), inside
