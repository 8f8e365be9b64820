"""Contractions in Triton: a tile of the output for each workgroup, then the dispatch's epilogue."""

from collections.abc import Callable
from dataclasses import dataclass

from tilefarm.codegen import dtypes
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.native.structure import Contraction
from tilefarm.codegen.native.template import powers
from tilefarm.codegen.native.tiling import Tiles, untiled
from tilefarm.codegen.space import Guess
from tilefarm.codegen.targets import Target
from tilefarm.codegen.triton import scalar
from tilefarm.codegen.triton.dot import SMALLEST, DotBlocks, DotTemplate, contract
from tilefarm.codegen.triton.source import Source
from tilefarm.codegen.triton.tile import Tile, workgroup


@dataclass(frozen=True)
class Settings(DotBlocks):
    """A config of `triton_matmul`. Tiles run in bands that are `group_m` tiles high."""

    block_n: int
    group_m: int


class TritonMatmul(DotTemplate[Settings]):
    """A batch of matrix products, with operands in any layout."""

    name = "triton_matmul"
    settings = Settings

    def __init__(
        self, dispatch: Dispatch, target: Target, shape: Contraction, factors: tuple[Expr, Expr]
    ) -> None:
        super().__init__(dispatch, target, factors[0].dtype)
        self.shape, self.factors = shape, factors
        self.shallowest = 2 * SMALLEST if self.dtype == "i8" else SMALLEST

    def parameters(self) -> Choices:
        return {
            "warps": (1, 2, 4, 8),
            "block_m": powers(SMALLEST, 256),
            "block_n": powers(SMALLEST, 256),
            "block_k": powers(self.shallowest, 512),
            "stages": self.stage_choices(),
            "group_m": (1, 4, 8, 16),
        }

    def tiles(self, s: Settings) -> Tiles:
        return {**untiled(self.shape.batch), self.shape.m: s.block_m, self.shape.n: s.block_n}

    def legal(self, s: Settings) -> bool:
        sums = s.block_m * s.block_n // self.threads(s)
        staged = self.staged_bytes(s, (s.block_m + s.block_n) * s.block_k)
        return (
            min(s.block_m, s.block_n) >= SMALLEST
            and s.block_k >= self.shallowest
            and sums + 32 <= self.target.thread_registers(self.threads(s))
            and staged <= self.target.shared_bytes
            and self.compiles_quickly(s, s.block_m * s.block_n * s.block_k)
        )

    def sensible(self, s: Settings, extent: Callable[[Expr], int]) -> bool:
        sides = ((s.block_m, self.shape.m), (s.block_n, self.shape.n), (s.block_k, self.shape.k))
        loaded = (s.block_m + s.block_n) * s.block_k * dtypes.size_of(self.dtype)
        return (
            all(side <= self.shallowest or side < 2 * extent(loop) for side, loop in sides)
            and 2 * self.threads(s) <= s.block_m * s.block_n
            and loaded <= 512 * self.threads(s)
            and (s.group_m == 1 or extent(self.shape.m) > 2 * s.block_m)
        )

    def starts(self, launch: Launch) -> list[Guess]:
        rows, deep = launch.value(self.shape.m.extent), 4 if self.target.has_async_copy else 2
        # The warps, the three sides of a block, and the stages.
        if rows <= 2 * SMALLEST:
            shapes = [(2, 16, 32, 256, deep), (1, 16, 16, 256, deep), (4, 16, 64, 128, deep)]
        elif self.unrolled:
            shapes = [(8, 128, 128, 16, deep), (4, 64, 64, 16, deep)]
        elif self.direct:
            shapes = [(8, 128, 256, 64, 3), (8, 128, 256, 64, 4), (4, 128, 128, 64, 3)]
        elif self.cuda:
            shapes = [(4, 128, 128, 32, 4), (8, 128, 256, 64, 3)]
        else:
            shapes = [(4, 128, 128, 64, 2), (8, 128, 256, 64, 2)]
        return [
            {"warps": warps, "block_m": m, "block_n": n, "block_k": k, "stages": stages}
            | {"group_m": 8 if rows >= 2048 else 1}
            for warps, m, n, k, stages in [*shapes, (4, 64, 64, 32, 2), (1, 16, 16, 16, 2)]
        ]

    def emit(self, b: Source, s: Settings) -> None:
        shape, spans = self.shape, workgroup(b, self.tiles(s), s.group_m)
        origin, axes = list(spans.values()), (spans[shape.m], spans[shape.n])
        total = contract(b, origin, axes, *self.factors, shape.k, block=s.block_k)
        known = {shape.total: b.let(scalar.narrowed(total, shape.total.dtype))}
        Tile(b, origin, axes, known).store_all(self.dispatch.stores)
