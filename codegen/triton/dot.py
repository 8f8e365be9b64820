"""What matmul and attention share: products of blocks by `tl.dot`, in a pipelined loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilefarm.codegen import dtypes
from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.targets import CDNA_CHIPS, Target
from tilefarm.codegen.triton import scalar
from tilefarm.codegen.triton.source import Source, Span
from tilefarm.codegen.triton.template import Blocks, TritonTemplate
from tilefarm.codegen.triton.tile import Tile, extent_of, span_of

SMALLEST = 16  # Each side of a product is at least this long.
MOST_UNROLLED = 2048  # products for each thread and trip, where there is no matrix instruction


@dataclass(frozen=True)
class DotBlocks(Blocks):
    """The parameters of a template with a main loop.

    `block_k` counts the steps of the reduction in one trip of the main loop.
    """

    block_k: int
    stages: int


Settings = TypeVar("Settings", bound=DotBlocks)


def factors(a: Expr, b: Expr) -> tuple[Expr, Expr] | None:
    """The factors of a product as `tl.dot` takes them, before they are widened, if it does."""
    if a.op == b.op in ("extf", "extsi") and a.args[0].dtype == b.args[0].dtype:
        narrow = a.args[0].dtype
        if dtypes.is_float(narrow) or (narrow, a.dtype) == ("i8", "i32"):
            return a.args[0], b.args[0]
    return (a, b) if dtypes.is_float(a.dtype) else None


def dot(left: str, right: str, total: str, dtype: str) -> str:
    """`total + left @ right`, for factors of `dtype`. By default Triton would cut f32 to tf32."""
    return f"tl.dot({left}, {right}, {total}, input_precision='ieee', out_dtype={summed(dtype)})"


def zeros(rows: int, columns: int, dtype: str) -> str:
    """What products of `dtype` are added to."""
    return f"tl.full(({rows}, {columns}), 0, {summed(dtype)})"


def summed(dtype: str) -> str:
    """The type in which products of `dtype` are added up."""
    return scalar.TYPES["f32" if dtypes.is_float(dtype) else "i32"]


def contract(
    source: Source, origin: Sequence[Span], axes: Sequence[Span], *operands: Expr, block: int
) -> str:
    """The sum of `a * b` over the loop `k`, for the rows and columns `axes`. `operands` are `a`,
    `b` and `k`, of which each trip takes `block` steps."""
    (m, n), (a, b, k) = axes, operands
    total = source.let(zeros(m.size, n.size, a.dtype), "total")
    with source.loop(f"range(0, {extent_of(source, k)}, {block})") as start:
        depth = span_of(k, start, block)
        left = Tile(source, origin, (m, depth)).factor(a, k)
        right = Tile(source, origin, (depth, n)).factor(b, k)
        source.add(f"{total} = {dot(left, right, total, a.dtype)}")
    return total


class DotTemplate(TritonTemplate[Settings]):
    """A template whose main loop multiplies blocks of `dtype`."""

    def __init__(self, dispatch: Dispatch, target: Target, dtype: str) -> None:
        super().__init__(dispatch, target)
        self.dtype, self.cuda = dtype, target.kind == "cuda"
        # Hopper and its successors multiply blocks straight out of shared memory.
        self.direct = target.chip in ("sm_90", "sm_100", "sm_110") and dtype != "f32"
        if target.chip in CDNA_CHIPS:
            self._tunables = {**self._tunables, "mfma": (16, 32)}  # The instruction's side.
        # With no matrix instruction, Triton unrolls a whole block's products into each thread.
        self.unrolled = target.chip.startswith(("sm_75", "gfx10")) or (
            dtype == "f32" and target.chip not in CDNA_CHIPS
        )

    def stage_choices(self) -> tuple[int, ...]:
        return (1, 2, 3, 4, 5, 6) if self.target.has_async_copy else (1, 2, 3)

    def staged_bytes(self, s: Settings, elements: int) -> int:
        """The shared memory of a loop that loads `elements` in each trip. The stage in use has
        moved to registers, unless it is multiplied where it lies."""
        held = s.stages if self.direct and s.block_m >= 64 else s.stages - 1
        return max(1, held) * elements * dtypes.size_of(self.dtype)

    def compiles_quickly(self, s: Settings, products: int) -> bool:
        """Whether a trip of so many products is of a size that the compiler can take."""
        return not self.unrolled or products <= MOST_UNROLLED * self.threads(s)
