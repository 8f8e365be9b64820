"""Contractions with many rows, on a GPU: blocks in shared memory, a register tile per thread."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.expr import Expr, nodes
from tilefarm.codegen.llvm.builder import Values
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import Index, bytes_of, least, literal
from tilefarm.codegen.native import scalar
from tilefarm.codegen.native.body import Body
from tilefarm.codegen.native.stage import Layout, Stage
from tilefarm.codegen.native.structure import Contraction, divides
from tilefarm.codegen.native.template import (
    Template,
    Tiles,
    is_power_of_two,
    lanes_at,
    origins,
    powers,
    untiled,
)
from tilefarm.codegen.space import Choices, Config, Guess
from tilefarm.codegen.targets import Target

RUN = 4  # Elements per read of shared memory: 16 bytes of f32.


@dataclass(frozen=True)
class Settings:
    workgroup_size: int
    threads_n: int
    register_m: int
    register_n: int
    block_k: int
    vector_width: int
    padding: int
    prefetch: bool  # Load the next block into registers while this one is multiplied.

    @property
    def tile_m(self) -> int:
        return self.workgroup_size // self.threads_n * self.register_m

    @property
    def tile_n(self) -> int:
        return self.threads_n * self.register_n


class GpuMatmul(Template[Settings]):
    name = "staged"
    settings = Settings

    def __init__(self, dispatch: Dispatch, target: Target, shape: Contraction) -> None:
        super().__init__(dispatch, target)
        self.shape = shape
        self.element = scalar.register_type(shape.total.dtype)
        loads = (node for node in nodes(shape.a, shape.b) if node.op == "load")
        self.full_width = target.vector_bytes // self.widest(loads)

    def choices(self) -> Choices:
        return {
            "workgroup_size": powers(64, 512),
            "threads_n": (4, 8, 16, 32),
            "register_m": (1, 2, 4, 8),
            "register_n": (1, 2, 4, 8),
            "block_k": (8, 16, 32, 64),
            "vector_width": powers(1, self.full_width),
            "padding": (0, RUN),
            "prefetch": (False, True),
        }

    def tiles(self, s: Settings) -> Tiles:
        return {**untiled(self.shape.batch), self.shape.m: s.tile_m, self.shape.n: s.tile_n}

    def layouts(self, s: Settings) -> tuple[Layout, Layout]:
        c, rest = self.shape, (s.block_k, s.vector_width, s.padding)
        return Layout(c.a, c.m, c.k, s.tile_m, *rest), Layout(c.b, c.n, c.k, s.tile_n, *rest)

    def legal(self, s: Settings) -> bool:
        if s.workgroup_size % s.threads_n or s.block_k % RUN:
            return False
        staged = -(-(s.tile_m + s.tile_n) * s.block_k // s.workgroup_size)
        values = s.register_m * s.register_n + RUN * (s.register_m + s.register_n) + staged
        registers = values * max(1, bytes_of(self.element) // 4) + 24
        return (
            all(map(is_power_of_two, (s.vector_width, s.register_m, s.register_n)))
            and registers <= self.target.thread_registers(s.workgroup_size)
            and sum(layout.size + 16 for layout in self.layouts(s)) <= self.target.shared_bytes
        )

    def sensible(self, s: Settings, extent: Callable[[Expr], int]) -> bool:
        m, n, k = (extent(loop) for loop in (self.shape.m, self.shape.n, self.shape.k))
        copies = sum(x.lines * x.line // x.vector for x in self.layouts(s)) / s.workgroup_size
        return s.tile_m <= 2 * m and s.tile_n < 2 * n and s.block_k < 2 * k and copies <= 16

    def starts(self, launch: Launch) -> list[Guess]:
        common: Config = {"vector_width": self.full_width, "padding": RUN, "prefetch": True}
        return [
            {**common, "workgroup_size": threads, "threads_n": 16, "block_k": block}
            | {"register_m": rows, "register_n": columns}
            for threads, rows, columns, block in ((256, 8, 8, 16), (256, 4, 4, 16), (128, 2, 2, 32))
        ]

    def emit(self, b: GpuBuilder, s: Settings) -> None:
        body, shape = Body(b, self.dispatch), self.shape
        origin = origins(body, self.tiles(s))
        left, right = (Stage(body, layout, origin) for layout in self.layouts(s))
        # A thread's rows and columns come in short runs, which alternate with its neighbours'.
        run_m, run_n = min(RUN, s.register_m), min(RUN, s.register_n)
        threads_m = s.workgroup_size // s.threads_n
        y, x = b.thread() // s.threads_n, b.thread() % s.threads_n
        rows = [y * run_m + i * threads_m for i in range(0, s.register_m, run_m)]
        columns = [x * run_n + j * s.threads_n for j in range(0, s.register_n, run_n)]

        def multiply(step: Index, sums: Values) -> Values:
            lefts = [left.read(row, run_m, step, RUN) for row in rows]
            rights = [right.read(column, run_n, step, RUN) for column in columns]
            for k in range(RUN):
                a_values = [value for patch in lefts for value in patch[k]]
                b_values = [value for patch in rights for value in patch[k]]
                pairs = ((p, q) for p in a_values for q in b_values)
                sums = [scalar.multiply_add(b, *pq, t) for pq, t in zip(pairs, sums, strict=True)]
            return sums

        zeros = [literal(self.element, 0)] * (s.register_m * s.register_n)
        unroll = 2 if len(zeros) > 16 else 4
        block = partial(b.fold, 0, s.block_k, RUN, multiply, unroll=unroll)
        sums = iter(_sweep(b, body.extent(shape.k), s, left, right, block, zeros))

        def finish(at: dict[Expr, Index], values: Values) -> None:
            known = {shape.total: scalar.rounded(b, b.vector(values), shape.total.dtype)}
            body.at(at, lanes_at(body, shape.n, at[shape.n], run_n), known).store_all()

        for row in (first + i for first in rows for i in range(run_m)):
            for column in columns:
                at = {**origin, shape.m: origin[shape.m] + row, shape.n: origin[shape.n] + column}
                in_m = divides(s.tile_m, shape.m) or at[shape.m] < body.extent(shape.m)
                in_n = divides(s.tile_n, shape.n) or at[shape.n] < body.extent(shape.n)
                b.when(in_m & in_n, partial(finish, at, [next(sums) for _ in range(run_n)]))


def _sweep(
    b: GpuBuilder,
    depth: Index,
    s: Settings,
    left: Stage,
    right: Stage,
    multiply: Callable[[Values], Values],
    zeros: Values,
) -> Values:
    """Take every block of k through shared memory, and `multiply` it into the sums."""
    count = len(zeros)

    def fetch(k0: Index) -> list[Values]:
        return [left.fetch(k0), right.fetch(k0)]

    def block(k0: Index, carried: Values) -> Values:
        sums, ahead = carried[:count], carried[count:]
        a, other = (ahead[: left.copies], ahead[left.copies :]) if s.prefetch else fetch(k0)
        left.commit(a)
        right.commit(other)
        b.barrier()
        if s.prefetch:  # The last block is fetched twice, which spares the loop a branch.
            last = (depth - 1) // s.block_k * s.block_k
            ahead = [v for vectors in fetch(least(k0 + s.block_k, last)) for v in vectors]
        sums = multiply(sums)
        b.barrier()
        return [*sums, *ahead]

    def run() -> Values:
        first = [v for vectors in fetch(0) for v in vectors] if s.prefetch else []
        return b.fold(0, depth, s.block_k, block, [*zeros, *first])[:count]

    return b.when(depth > 0, run, lambda: zeros)
