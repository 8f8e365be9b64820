"""What the GPU templates that stage a contraction through shared memory have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.expr import Expr, nodes
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.nvptx import NvptxBuilder
from tilefarm.codegen.llvm.values import Index, bytes_of, least
from tilefarm.codegen.native import scalar
from tilefarm.codegen.native.body import Body
from tilefarm.codegen.native.stage import ARRANGEMENTS, Layout, Stage
from tilefarm.codegen.native.structure import Contraction, divides
from tilefarm.codegen.native.template import Template, is_power_of_two, powers
from tilefarm.codegen.native.tiling import Tiles, grouped_origins, lanes_at, untiled
from tilefarm.codegen.targets import Target

Multiply = Callable[[Values], Values]
SPARE_REGISTERS = 32  # for addresses and counters


@dataclass(frozen=True)
class StagedSettings:
    workgroup_size: int
    register_m: int
    register_n: int
    block_k: int
    vector_width: int
    shared_layout: str
    stages: int  # blocks under way at once
    group_m: int  # tiles in a band of workgroups


Settings = TypeVar("Settings", bound=StagedSettings)


class StagedTemplate(Template[Settings]):
    bits = False  # See `Layout`.
    fewest_rows = 1  # that a tile can have

    def __init__(self, dispatch: Dispatch, target: Target, shape: Contraction) -> None:
        super().__init__(dispatch, target)
        self.shape, self.operands = shape, (shape.a, shape.b)
        loads = (node for node in nodes(shape.a, shape.b) if node.op == "load")
        self.full_width = target.vector_bytes // self.widest(loads)

    @abstractmethod
    def tile(self, s: Settings) -> tuple[int, int]:
        """A workgroup's rows and columns, or zeros if its threads do not divide evenly."""

    @abstractmethod
    def working_registers(self, s: Settings) -> int:
        """What a thread's sums and operands take."""

    def staging_parameters(self) -> Choices:
        return {
            "workgroup_size": powers(64, 512),
            "vector_width": powers(1, self.full_width),
            "shared_layout": ARRANGEMENTS,
            "stages": (1, 2, 3, 4) if self.target.has_async_copy else (1, 2),
            "group_m": (1, 4, 8),
        }

    def tiles(self, s: Settings) -> Tiles:
        rows, columns = self.tile(s)
        return {**untiled(self.shape.batch), self.shape.m: rows, self.shape.n: columns}

    def layouts(self, s: Settings) -> list[Layout]:
        rest = (s.block_k, s.vector_width, s.shared_layout, self.bits)
        sides = zip(self.operands, (self.shape.m, self.shape.n), self.tile(s), strict=True)
        return [Layout(operand, outer, self.shape.k, tile, *rest) for operand, outer, tile in sides]

    def slots(self, s: Settings) -> int:
        """The blocks in shared memory. With one, the next block can only wait in registers."""
        direct = all(layout.copies_as_is(self.dispatch) for layout in self.layouts(s))
        return s.stages if self.target.has_async_copy and direct else 1

    def legal(self, s: Settings) -> bool:
        if not all(self.tile(s)) or not is_power_of_two(s.vector_width):
            return False
        layouts, slots = self.layouts(s), self.slots(s)
        words = sum(x.vectors * -(-x.vector * bytes_of(x.element) // 4) for x in layouts)
        registers = self.working_registers(s) + (slots == 1) * words // s.workgroup_size
        return (
            s.stages <= max(2, slots)
            and slots * sum(layout.size for layout in layouts) <= self.target.shared_bytes
            and registers + SPARE_REGISTERS <= self.target.thread_registers(s.workgroup_size)
        )

    def sensible(self, s: Settings, extent: Callable[[Expr], int]) -> bool:
        m, n, k = (extent(loop) for loop in (self.shape.m, self.shape.n, self.shape.k))
        (rows, columns), vectors = self.tile(s), sum(x.vectors for x in self.layouts(s))
        return (
            rows <= max(2 * m, self.fewest_rows)
            and columns < max(2 * n, 17)
            and s.block_k < max(2 * k, 17)
            and vectors <= 24 * s.workgroup_size
            and (s.group_m - 1) * rows < m
        )

    def stage(self, b: GpuBuilder, s: Settings) -> tuple[Stage, Stage]:
        body = Body(b, self.dispatch)
        origin = grouped_origins(body, self.tiles(s), s.group_m)
        left, right = (Stage(body, layout, origin, self.slots(s)) for layout in self.layouts(s))
        return left, right

    def sweep(
        self, b: GpuBuilder, s: Settings, stages: Sequence[Stage], multiply: Multiply, zeros: Values
    ) -> Values:
        """Take every block of k through shared memory, and `multiply` it into the sums."""
        depth = stages[0].body.extent(self.shape.k)
        run = _by_async_copies if self.slots(s) > 1 else _through_registers
        return b.when(depth > 0, partial(run, b, s, stages, depth, multiply, zeros), lambda: zeros)

    def finish(self, s: Settings, stage: Stage, row: Index, column: Index, sums: Values) -> None:
        """The epilogue of a run of sums along n, at this position in the workgroup's tile."""
        body, b, shape, origin = stage.body, stage.b, self.shape, stage.origin
        at = {**origin, shape.m: origin[shape.m] + row, shape.n: origin[shape.n] + column}
        in_m, in_n = (
            divides(tile, loop) or at[loop] < body.extent(loop)
            for loop, tile in zip((shape.m, shape.n), self.tile(s), strict=True)
        )

        def store() -> None:
            known = {shape.total: scalar.rounded(b, b.vector(sums), shape.total.dtype)}
            body.at(at, lanes_at(body, shape.n, at[shape.n], len(sums)), known).store_all()

        b.when(in_m & in_n, store)


def _through_registers(
    b: GpuBuilder,
    s: StagedSettings,
    stages: Sequence[Stage],
    depth: Index,
    multiply: Multiply,
    zeros: Values,
) -> Values:
    count, ahead = len(zeros), s.stages > 1

    def fetch(k0: Index) -> Values:
        return [vector for stage in stages for vector in stage.fetch(k0)]

    def block(k0: Index, carried: Values) -> Values:
        sums, vectors = carried[:count], iter(carried[count:] if ahead else fetch(k0))
        for stage in stages:
            stage.commit([next(vectors) for _ in range(stage.copies)])
        b.barrier()
        # The last block is fetched twice, which spares the loop a branch.
        last = (depth - 1) // s.block_k * s.block_k
        following = fetch(least(k0 + s.block_k, last)) if ahead else []
        sums = multiply(sums)
        b.barrier()
        return [*sums, *following]

    return b.fold(0, depth, s.block_k, block, [*zeros, *(fetch(0) if ahead else [])])[:count]


def _by_async_copies(
    b: GpuBuilder,
    s: StagedSettings,
    stages: Sequence[Stage],
    depth: Index,
    multiply: Multiply,
    zeros: Values,
) -> Values:
    assert isinstance(b, NvptxBuilder)
    lead = (s.stages - 1) * s.block_k

    def select(k0: Index) -> None:
        for stage in stages:
            stage.slot = k0 // s.block_k % s.stages

    def start(k0: Index) -> None:
        def copy() -> None:
            select(k0)
            for stage in stages:
                stage.start_copy(k0)

        b.when(k0 < depth, copy)
        b.commit_copies()  # even if empty, so that the count of newer groups is always the same

    def block(k0: Index, sums: Values) -> Values:
        b.await_copies(s.stages - 2)
        b.barrier()  # This block is there, and the slot of the one before it is free.
        start(k0 + lead)
        select(k0)
        return multiply(sums)

    for k0 in range(0, lead, s.block_k):
        start(k0)
    return b.fold(0, depth, s.block_k, block, zeros)
