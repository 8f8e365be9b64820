"""An operand of `wgmma`: its place in global memory, and its blocks in shared memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tilefarm.codegen import expr, indexing
from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.hopper import STEP, HopperBuilder, TensorMap
from tilefarm.codegen.llvm.values import I8, Index, Int, Value, choose, least
from tilefarm.codegen.native.body import Body
from tilefarm.codegen.native.layout import BANKS_BYTES, CHUNK_BYTES, Layout
from tilefarm.codegen.native.structure import divides

ELEMENT_BYTES = 2
CHUNK = CHUNK_BYTES // ELEMENT_BYTES
MOST_DIMENSIONS, MOST_LINES = 5, 256  # of a tensor map, and of its box


@dataclass(frozen=True)
class Operand:
    """A load that 16-byte copies can bring. If it is a plain strided tensor, so can TMA.

    `loops` has the contiguous loop, then the other one of the matrix, then any of the batch.
    """

    load: Expr
    outer: Expr
    k: Expr
    loops: tuple[Expr, ...]
    start: Expr | None = None  # of a strided tensor
    strides: tuple[Expr, ...] = ()  # in elements, from the second loop on

    @property
    def k_inner(self) -> bool:
        return self.loops[0] == self.k


def strided(dispatch: Dispatch, load: Expr, outer: Expr, k: Expr) -> Operand | None:
    """Read an operand as a strided tensor.

    That is None if the operand is computed or gathered, or if some line of it may be misaligned.
    """
    if load.op != "load" or load.args[0].reads or not {outer, k} <= load.loops:
        return None
    index, zeros = load.args[0], dict.fromkeys(load.loops, expr.const(0))
    start = indexing.simplify(expr.substitute(index, zeros))
    strides = {
        loop: indexing.simplify(expr.substitute(index, zeros | {loop: expr.const(1)}) - start)
        for loop in (k, outer, *(each for each in dispatch.loops if each in load.loops))
    }
    linear = sum((loop * stride for loop, stride in strides.items()), start)
    inner = next((loop for loop in (k, outer) if strides[loop].static == 1), None)
    if inner is None or indexing.simplify(index - linear).static != 0:
        return None
    del strides[inner]
    usable = (
        len(strides) < MOST_DIMENSIONS
        and dispatch.buffers[load.number].alignment % CHUNK_BYTES == 0
        and all(indexing.divisor(each) % CHUNK == 0 for each in (start, *strides.values()))
        and all(stride.static is None or stride.static > 0 for stride in strides.values())
    )
    return (
        Operand(load, outer, k, (inner, *strides), start, (*strides.values(),)) if usable else None
    )


def gathered(dispatch: Dispatch, load: Expr, outer: Expr, k: Expr) -> Operand | None:
    """An operand such as a convolution's image, of which only each 16 bytes lie side by side."""
    layout = Layout(load, outer, k, STEP, STEP, CHUNK, "plain", bits=True)
    if not layout.copies_as_is(dispatch) or load.args[0].reads:
        return None
    return Operand(load, outer, k, (k, outer) if layout.k_inner else (outer, k))


@dataclass(frozen=True)
class Panels:
    """A block of `tile` steps of the outer loop by `block` steps of k, in shared memory.

    It keeps its orientation. Its lines are cut into panels as wide as the swizzle, which lie one
    after another. `sharers` workgroups of a cluster need the same block, and each copies a part.
    """

    source: Operand
    tile: int
    block: int
    swizzle: int  # the most bytes in a panel's line
    sharers: int = 1

    @property
    def line_bytes(self) -> int:
        if self.source.k_inner:
            return min(BANKS_BYTES, self.block * ELEMENT_BYTES)
        return self.swizzle

    @property
    def width(self) -> int:
        """The elements in one line of a panel."""
        return self.line_bytes // ELEMENT_BYTES

    @property
    def lines(self) -> int:
        return self.tile if self.source.k_inner else self.block

    @property
    def count(self) -> int:
        """How many panels make a block."""
        return -(-(self.block if self.source.k_inner else self.tile) // self.width)

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def size(self) -> int:
        return self.count * self.panel_bytes

    @property
    def boxed(self) -> bool:
        """Whether each sharer's part of a panel is a box that starts where the swizzle does."""
        return self.lines % (8 * self.sharers) == 0 and self.lines <= MOST_LINES * self.sharers

    @property
    def chunked(self) -> bool:
        """Whether no 16-byte copy can straddle the end of one of the operand's lines."""
        return divides(CHUNK, self.source.loops[0])

    def place(self, outer: Index, step: int) -> Index:
        """The byte at which the operand of one `wgmma` starts, before swizzling."""
        line, within = (outer, step) if self.source.k_inner else (step, outer)
        across = within // self.width * self.panel_bytes + within % self.width * ELEMENT_BYTES
        return across + line * self.line_bytes

    def descriptors(self, b: HopperBuilder, block: Value, outer: Index) -> list[Value]:
        """The matrix descriptor for each 16 steps of k, from the position `outer` on."""
        start = b.offset(block, I8, self.place(outer, 0))
        first = b.matrix_descriptor(start, self.line_bytes, self.panel_bytes)
        moves = (self.place(0, step) // CHUNK_BYTES for step in range(0, self.block, STEP))
        return [b.code.add(first, first.type(move)) for move in moves]

    def tensor_map(self, body: Body) -> TensorMap:
        """What TMA must know of the operand. Its box is one sharer's part of one panel."""
        source, point = self.source, body.at({})
        assert source.start
        return TensorMap(
            point.address(source.load.number, source.start),
            [body.extent(loop) for loop in source.loops],
            [Int(body.b.code, point.value(stride)) * ELEMENT_BYTES for stride in source.strides],
            [self.width, self.lines // self.sharers, *[1] * (len(source.loops) - 2)],
        )

    def boxes(self, origin: Mapping[Expr, Index], rank: Index) -> list[tuple[Index, list[Index]]]:
        """For each tensor copy of the cluster's workgroup `rank`, its byte and its coordinates."""
        within, line, *batch = (origin[loop] for loop in self.source.loops)
        first = rank % self.sharers * (self.lines // self.sharers)
        return [
            (
                first * self.line_bytes + panel * self.panel_bytes,
                [within + panel * self.width, line + first, *batch],
            )
            for panel in range(self.count)
        ]

    def copy_chunks(
        self, body: Body, block: Value, origin: Mapping[Expr, Index], thread: Index, threads: int
    ) -> None:
        """Start this thread's share of the block's 16-byte copies. Past any edge they are zeros."""
        b, source, per_line = body.b, self.source, self.width // CHUNK
        assert isinstance(b, HopperBuilder)
        sides = {source.outer: self.tile, source.k: self.block}
        chunk, sharing = thread % per_line, BANKS_BYTES // self.line_bytes
        per_pass = threads // per_line  # a multiple of eight, so each pass swizzles alike
        swizzled = (chunk ^ thread // per_line // sharing % per_line) * CHUNK_BYTES
        for panel in range(self.count):
            overhangs = (panel + 1) * self.width > sides[source.loops[0]]
            for first in range(0, self.lines, per_pass):
                line = thread // per_line + first
                moves: Sequence[Index] = (chunk * CHUNK + panel * self.width, line)
                at, inside = dict(origin), not overhangs or moves[0] < sides[source.loops[0]]
                for loop, move, length in zip(source.loops, moves, (CHUNK, 1), strict=False):
                    at[loop] = origin[loop] + move
                    if overhangs or not divides(sides[loop], loop):
                        inside &= at[loop] < body.extent(loop)
                        at[loop] = least(at[loop], body.extent(loop) - length)
                address = body.at(at).address(source.load.number, source.load.args[0])
                byte = line * self.line_bytes + swizzled + panel * self.panel_bytes
                size = choose(inside, CHUNK_BYTES, 0)
                copy = partial(b.copy_async, b.offset(block, I8, byte), address, size)
                b.when(first + per_pass <= self.lines or line < self.lines, copy)
