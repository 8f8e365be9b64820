"""Elementwise dispatches with a transposed operand, on a GPU.

The operand passes through shared memory, so that both its loads and the stores are contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import Index, Value, bytes_of
from tilefarm.codegen.native import scalar, structure
from tilefarm.codegen.native.body import Body
from tilefarm.codegen.native.structure import Plane
from tilefarm.codegen.native.template import Template, powers
from tilefarm.codegen.native.tiling import Tiles, origins, span, untiled
from tilefarm.codegen.space import Guess
from tilefarm.codegen.targets import Target


@dataclass(frozen=True)
class Settings:
    """A config of the template `transpose`."""

    workgroup_size: int
    tile_m: int
    tile_n: int
    padding: int  # elements after each row, which move the next row to other banks


class GpuTranspose(Template[Settings]):
    """The template `transpose`: a tile is read down its columns, and written along its rows."""

    name = "transpose"
    settings = Settings

    @classmethod
    def of(cls, dispatch: Dispatch, target: Target) -> Self | None:
        if not target.is_gpu or dispatch.reductions:
            return None
        plane = structure.plane(dispatch)
        return cls(dispatch, target, plane) if plane.transposed else None

    def __init__(self, dispatch: Dispatch, target: Target, shape: Plane) -> None:
        super().__init__(dispatch, target)
        self.shape = shape
        self.kinds = {load: scalar.register_type(load.dtype) for load in shape.transposed}

    def parameters(self) -> Choices:
        return {
            "workgroup_size": powers(self.target.subgroup_size, 1024),
            "tile_m": (16, 32, 64, 128),
            "tile_n": (16, 32, 64, 128),
            "padding": (0, 1),
        }

    def tiles(self, s: Settings) -> Tiles:
        return {**untiled(self.shape.outer), self.shape.m: s.tile_m, self.shape.n: s.tile_n}

    def legal(self, s: Settings) -> bool:
        sizes = [s.tile_n * (s.tile_m + s.padding) * bytes_of(k) for k in self.kinds.values()]
        even = s.tile_m * s.tile_n % s.workgroup_size == 0
        return even and sum(size + 16 for size in sizes) <= self.target.shared_bytes

    def sensible(self, s: Settings, extent: Callable[[Expr], int]) -> bool:
        return s.tile_m * s.tile_n <= 32 * s.workgroup_size

    def starts(self, launch: Launch) -> list[Guess]:
        return [{"workgroup_size": 256, "tile_m": t, "tile_n": t, "padding": 1} for t in (32, 64)]

    def emit(self, b: GpuBuilder, s: Settings) -> None:
        body, m, n = Body(b, self.dispatch), self.shape.m, self.shape.n
        origin, pitch = origins(body, self.tiles(s)), s.tile_m + s.padding
        rows, columns = span(body, m, origin[m], s.tile_m), span(body, n, origin[n], s.tile_n)
        memory = {x: b.scratch(s.tile_n * pitch * bytes_of(k)) for x, k in self.kinds.items()}

        def place(load: Expr, row: Index, column: Index) -> Value:
            return b.offset(memory[load], self.kinds[load], column * pitch + row)

        def at(row: Index, column: Index) -> dict[Expr, Index]:
            return {**origin, m: origin[m] + row, n: origin[n] + column}

        def read(row: Index, column: Index) -> None:
            for load, kind in self.kinds.items():
                value = body.at(at(row, column)).value(load)
                b.store(place(load, row, column), value, bytes_of(kind))

        def write(row: Index, column: Index) -> None:
            known = {
                x: b.load(place(x, row, column), k, bytes_of(k)) for x, k in self.kinds.items()
            }
            body.at(at(row, column), None, known).store_all()

        def cover(visit: Callable[[Index, Index], None], rows_first: bool) -> None:
            """Visit each cell of the tile that is inside the loops, with one thread to a cell."""

            def once(first: Index) -> None:
                cell = first + b.thread()
                row, column = cell // s.tile_n, cell % s.tile_n
                if rows_first:
                    row, column = cell % s.tile_m, cell // s.tile_m
                b.when((row < rows) & (column < columns), lambda: visit(row, column))

            b.each(0, s.tile_m * s.tile_n, s.workgroup_size, once, unroll=4)

        cover(read, rows_first=True)
        b.barrier()
        cover(write, rows_first=False)
