"""Contractions of f16 or bf16 on a GPU's matrix instructions. Each subgroup has a grid of tiles."""

from dataclasses import dataclass
from functools import partial

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm import matrix
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.matrix import TILE
from tilefarm.codegen.llvm.values import Index, Value
from tilefarm.codegen.native.pipeline import StagedSettings, StagedTemplate
from tilefarm.codegen.native.stage import Stage
from tilefarm.codegen.native.structure import Contraction
from tilefarm.codegen.space import Guess
from tilefarm.codegen.targets import Target


def _narrow(operand: Expr) -> Expr:
    return operand.args[0] if operand.op == "extf" else operand


def matrix_type(shape: Contraction, target: Target) -> str | None:
    """The operands' type, if the target has a matrix instruction for it."""
    a, b = _narrow(shape.a).dtype, _narrow(shape.b).dtype
    usable = target.is_gpu and matrix.unit_for(target.chip) and a == b and a in ("f16", "bf16")
    return a if usable else None


@dataclass(frozen=True)
class Settings(StagedSettings):
    """`register_m` and `register_n` count a subgroup's tiles of 16 by 16."""

    subgroups_n: int


class GpuMatrix(StagedTemplate[Settings]):
    name = "matrix"
    settings = Settings
    bits, fewest_rows = True, TILE

    def __init__(self, dispatch: Dispatch, target: Target, shape: Contraction) -> None:
        super().__init__(dispatch, target, shape)
        self.operands = (_narrow(shape.a), _narrow(shape.b))
        unit = matrix.unit_for(target.chip)
        assert unit
        self.unit = unit

    def parameters(self) -> Choices:
        return self.staging_parameters() | {
            "subgroups_n": (1, 2, 4, 8),
            "register_m": (1, 2, 4),
            "register_n": (1, 2, 4),
            "block_k": (16, 32, 64, 128, 256),
        }

    def tile(self, s: Settings) -> tuple[int, int]:
        down, rest = divmod(s.workgroup_size // self.target.subgroup_size, s.subgroups_n)
        return (0, 0) if rest else (down * s.register_m * TILE, s.subgroups_n * s.register_n * TILE)

    def working_registers(self, s: Settings) -> int:
        operands = (s.register_m + s.register_n) * self.unit.operand_words
        return s.register_m * s.register_n * self.unit.sums + operands

    def legal(self, s: Settings) -> bool:
        return s.block_k % TILE == 0 and super().legal(s)

    def starts(self, launch: Launch) -> list[Guess]:
        lanes, deep = self.target.subgroup_size, 4 if self.target.has_async_copy else 2
        large = (4, 4) if self.target.kind == "cuda" or lanes == 64 else (2, 4)
        rows = launch.value(self.shape.m.extent)
        # Subgroups down and across, their tiles down and across, the block, and the stages.
        # With few rows, narrow tiles fill the device, and deep blocks keep enough loads under way.
        shapes = [(1, 2, 1, 1, 256, deep), (1, 2, 1, 1, 128, deep), (1, 4, 1, 1, 64, 2)]
        if rows > 2 * TILE:
            shapes = [
                (2, 2, *large, 32, deep),
                (2, 4, *large, 64, min(3, deep)),
                (2, 2, 2, 2, 32, 2),
            ]
        return [
            {"workgroup_size": down * across * lanes, "subgroups_n": across, "block_k": block}
            | {"register_m": tall, "register_n": wide, "stages": stages}
            | {"vector_width": self.full_width, "group_m": 8 if rows >= 2048 else 1}
            for down, across, tall, wide, block, stages in [*shapes, (1, 2, 1, 1, 16, 2)]
        ]

    def emit(self, b: GpuBuilder, s: Settings) -> None:
        left, right = self.stage(b, s)
        unit, subgroup = self.unit(b, self.operands[0].dtype), b.thread() // b.target.subgroup_size
        top, side = (
            subgroup // s.subgroups_n * s.register_m,
            subgroup % s.subgroups_n * s.register_n,
        )
        rows = [(top + i) * TILE for i in range(s.register_m)]
        columns = [(side + j) * TILE for j in range(s.register_n)]

        def load(stage: Stage, outer: Index, step: Index) -> Value:
            read = unit.load_right if stage is right else unit.load
            return read(lambda i, k: stage.place(outer + i, step + k), stage.layout.k_inner)

        def multiply(step: Index, sums: Values) -> Values:
            lefts = [load(left, row, step) for row in rows]
            rights = [load(right, column, step) for column in columns]
            pairs = ((p, q) for p in lefts for q in rights)
            return [unit.multiply(*pq, tile) for pq, tile in zip(pairs, sums, strict=True)]

        zeros = [unit.zero()] * (len(rows) * len(columns))
        block = partial(b.fold, 0, s.block_k, TILE, multiply, unroll=4)
        tiles = iter(self.sweep(b, s, (left, right), block, zeros))
        for row in rows:
            for column in columns:
                sums = b.lanes(next(tiles))
                for i in range(0, unit.sums, unit.run):
                    down, across = unit.position(i)
                    self.finish(s, left, row + down, column + across, sums[i : i + unit.run])
