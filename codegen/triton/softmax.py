"""Softmax in Triton, and whatever else reduces a row and then writes it again, such as a norm."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilefarm.codegen import dtypes, expr
from tilefarm.codegen.dispatch import Dispatch, Launch, Store
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.native import structure
from tilefarm.codegen.native.scalar import starting_value
from tilefarm.codegen.native.template import powers
from tilefarm.codegen.native.tiling import Tiles, untiled
from tilefarm.codegen.space import Guess
from tilefarm.codegen.targets import Target
from tilefarm.codegen.triton import scalar
from tilefarm.codegen.triton.source import Source, Span
from tilefarm.codegen.triton.template import Blocks, TritonTemplate
from tilefarm.codegen.triton.tile import Tile, extent_of, span_of, workgroup

MOST_ELEMENTS = 128  # of a block, for each thread
LONGEST_BLOCK = 32768


@dataclass(frozen=True)
class Settings(Blocks):
    """A config of `triton_softmax`.

    A row of known length that fits in `block_n` is read once. Others are read for each pass.
    """

    block_n: int


class TritonSoftmax(TritonTemplate[Settings]):
    """Each workgroup takes `block_m` rows through their reductions, and then writes them."""

    name = "triton_softmax"
    settings = Settings

    def __init__(self, dispatch: Dispatch, target: Target, column: Expr) -> None:
        super().__init__(dispatch, target)
        self.shape, self.column = structure.rows(dispatch), column

    def parameters(self) -> Choices:
        return {
            "warps": powers(1, 1024 // self.target.subgroup_size),
            "block_m": powers(1, 64),
            "block_n": powers(8, LONGEST_BLOCK),
        }

    def tiles(self, s: Settings) -> Tiles:
        return {**untiled([*self.shape.outer, self.shape.m]), self.shape.n: s.block_m}

    def legal(self, s: Settings) -> bool:
        most = min(MOST_ELEMENTS, self.target.thread_registers(self.threads(s)) // 2)
        return s.block_m * s.block_n <= most * self.threads(s)

    def sensible(self, s: Settings, extent: Callable[[Expr], int]) -> bool:
        return (
            s.block_m < 2 * extent(self.shape.n)
            and s.block_n < max(16, 2 * extent(self.column))
            and (s.warps == 1 or s.block_m * s.block_n >= self.threads(s))
        )

    def starts(self, launch: Launch) -> list[Guess]:
        def covering(loop: Expr, most: int) -> int:
            return min(most, 1 << max(0, launch.value(loop.extent) - 1).bit_length())

        if self.shape.across:  # Neighbouring rows share their sectors.
            rows, length = covering(self.shape.n, 32), covering(self.column, 256)
        else:
            length = covering(self.column, LONGEST_BLOCK if self.column.extent.static else 2048)
            rows = covering(self.shape.n, max(1, 1024 // length))
        return [
            {"block_m": rows, "block_n": length}
            | {"warps": rows * length // (each * self.target.subgroup_size)}
            for each in (16, 8, 32)
        ]

    def emit(self, b: Source, s: Settings) -> None:
        spans = workgroup(b, self.tiles(s))
        origin, rows, column = list(spans.values()), spans[self.shape.n], self.column
        length = column.extent.static
        loops = [reduction.args[0] for reduction in self.dispatch.reductions]
        if length and length <= s.block_n and all(each.extent == column.extent for each in loops):
            columns = span_of(column, b.let(scalar.literal(0, "i64")), s.block_n)
            self._whole_rows(Tile(b, origin, (rows, columns)), dict.fromkeys(loops, column))
            return
        known: dict[Expr, str] = {}
        for reduction in self.dispatch.reductions:
            known[reduction] = _pass(b, reduction, origin, rows, s.block_n, known)
        with b.loop(f"range(0, {extent_of(b, column)}, {s.block_n})") as start:
            tile = Tile(b, origin, (rows, span_of(column, start, s.block_n)), known)
            tile.store_all(self.dispatch.stores)

    def _whole_rows(self, tile: Tile, one_loop: dict[Expr, Expr]) -> None:
        """Write rows that fit in one block.

        With one loop for every pass, what the passes have in common is computed once.
        """
        stores = [
            Store(each.buffer, each.index, expr.substitute(each.value, one_loop))
            for each in self.dispatch.stores
        ]
        for reduction in replace(self.dispatch, stores=tuple(stores)).reductions:
            tile.know(reduction, _across(tile.source, reduction, _terms(tile, reduction)))
        tile.store_all(stores)


def _wide(reduction: Expr) -> str:
    """The type in which terms are combined. A narrow float is rounded once, at the end."""
    return "f32" if dtypes.is_float(reduction.dtype) else reduction.dtype


def _identity(reduction: Expr) -> str:
    return scalar.literal(starting_value(str(reduction.attr), reduction.dtype), _wide(reduction))


def _terms(tile: Tile, reduction: Expr) -> str:
    """A full block of terms, with the reduction's identity past the end of its loop."""
    loop, term = reduction.args
    block = tile.block(expr.cast("extf", term, _wide(reduction)))
    return tile.padded(block, loop, _identity(reduction))


def _across(source: Source, reduction: Expr, terms: str) -> str:
    """The reduction's value for each row of a block."""
    total = source.row_total(terms, str(reduction.attr), _wide(reduction))
    return source.let(f"{total}[:, None].to({scalar.TYPES[reduction.dtype]})", "total")


def _pass(
    source: Source,
    reduction: Expr,
    origin: list[Span],
    rows: Span,
    block: int,
    known: dict[Expr, str],
) -> str:
    """One reduction, in a loop along the rows. Threads meet only after it."""
    loop = reduction.args[0]
    totals = source.let(
        f"tl.broadcast_to({_identity(reduction)}, ({rows.size}, {block}))", "totals"
    )
    with source.loop(f"range(0, {extent_of(source, loop)}, {block})") as start:
        terms = _terms(Tile(source, origin, (rows, span_of(loop, start, block)), known), reduction)
        source.add(
            f"{totals} = {scalar.operate(str(reduction.attr), _wide(reduction), totals, terms)}"
        )
    return _across(source, reduction, totals)
