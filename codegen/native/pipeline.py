"""What the GPU templates that stage a contraction through shared memory have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.expr import Expr, nodes
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import Index, bytes_of
from tilefarm.codegen.native.body import Body
from tilefarm.codegen.native.epilogue import Column, Tile
from tilefarm.codegen.native.implicit_gemm import as_matmul
from tilefarm.codegen.native.layout import ARRANGEMENTS, Layout
from tilefarm.codegen.native.main_loop import AsyncLoop, Multiply, through_registers
from tilefarm.codegen.native.stage import Stage
from tilefarm.codegen.native.structure import Contraction
from tilefarm.codegen.native.template import Template, is_power_of_two, powers
from tilefarm.codegen.native.tiling import Tiles, grouped_origins, untiled
from tilefarm.codegen.targets import Target

SPARE_REGISTERS = 32  # for addresses and counters


@dataclass(frozen=True)
class StagedSettings:
    """The parameters that the templates `staged` and `matrix` share."""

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
    """A contraction whose operands pass through shared memory, a block of k at a time.

    It owns the copies and the main loop. A subclass says how one block is multiplied.
    """

    bits = False  # See `Layout`.
    fewest_rows = 1  # that a tile can have

    def __init__(self, dispatch: Dispatch, target: Target, shape: Contraction) -> None:
        dispatch, shape = as_matmul(dispatch, shape)
        super().__init__(dispatch, target)
        self.shape, self.operands = shape, (shape.a, shape.b)
        loads = (node for node in nodes(shape.a, shape.b) if node.op == "load")
        self.full_width = target.vector_bytes // self.widest(loads)

    @abstractmethod
    def tile(self, s: Settings) -> tuple[int, int]:
        """A workgroup's rows and columns, or zeros if its threads do not divide evenly."""

    @abstractmethod
    def working_registers(self, s: Settings) -> int:
        """The registers that a thread's sums and operands take."""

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
        """How a block of each operand lies in shared memory."""
        rest = (s.block_k, s.vector_width, s.shared_layout, self.bits)
        sides = zip(self.operands, (self.shape.m, self.shape.n), self.tile(s), strict=True)
        return [Layout(operand, outer, self.shape.k, tile, *rest) for operand, outer, tile in sides]

    def bypasses_registers(self, s: Settings) -> bool:
        """Whether copies go straight into shared memory, where the operands allow it."""
        return self.target.has_async_copy

    def tile_number(self, body: Body, s: Settings) -> Index:
        """Which tile this workgroup takes, in the order of the bands."""
        return body.b.group()

    def slots(self, s: Settings) -> int:
        """The blocks in shared memory. With one, the next block can only wait in registers."""
        if s.stages == 1 or not self.bypasses_registers(s):
            return 1
        layouts = self.layouts(s)
        roomy = s.stages * sum(layout.size for layout in layouts) <= self.target.shared_bytes
        return s.stages if roomy and all(x.copies_as_is(self.dispatch) for x in layouts) else 1

    def legal(self, s: Settings) -> bool:
        if not all(self.tile(s)) or not is_power_of_two(s.vector_width):
            return False
        layouts, slots = self.layouts(s), self.slots(s)
        words = sum(x.vectors * -(-x.vector * bytes_of(x.element) // 4) for x in layouts)
        in_transit = words // s.workgroup_size if slots == 1 else 0
        registers = self.working_registers(s) + in_transit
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
        """Begin the kernel: find this workgroup's tile, and give each operand shared memory."""
        body = Body(b, self.dispatch)
        origin = grouped_origins(body, self.tiles(s), s.group_m, self.tile_number(body, s))
        left, right = (Stage(body, layout, origin, self.slots(s)) for layout in self.layouts(s))
        return left, right

    def sweep(
        self, b: GpuBuilder, s: Settings, stages: Sequence[Stage], multiply: Multiply, zeros: Values
    ) -> Values:
        """Take every block of k through shared memory, and `multiply` it into the sums."""
        depth, slots = stages[0].body.extent(self.shape.k), self.slots(s)

        def run() -> Values:
            if slots > 1:
                return AsyncLoop(b, stages, slots).run(multiply, zeros)
            return through_registers(b, stages, s.stages > 1, multiply, zeros)

        return b.when(depth > 0, run, lambda: zeros)

    def output(self, s: Settings, stage: Stage) -> Tile:
        """The tile of the output that this workgroup stores."""
        return Tile(stage.body, self.shape, stage.origin, *self.tile(s))

    def finish(self, s: Settings, stage: Stage, row: Index, column: Index, sums: Values) -> None:
        """The epilogue of a run of sums along n, at this position in the workgroup's tile."""
        Column(self.output(s, stage), column, len(sums)).finish(row, stage.b.vector(sums))
