"""Elementwise dispatches on a GPU. Neighbouring threads take neighbouring vectors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tilefarm.codegen import expr
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import Index, ceil_div, least
from tilefarm.codegen.native.body import Body, Lanes, Point, division_choices
from tilefarm.codegen.native.structure import divides
from tilefarm.codegen.native.template import Template, is_power_of_two, powers
from tilefarm.codegen.native.tiling import Tiles, lanes_at, split
from tilefarm.codegen.space import Guess
from tilefarm.codegen.targets import MAX_WORKGROUP_COUNT, Target


@dataclass(frozen=True)
class Settings:
    """A config of the template `map` on a GPU."""

    workgroup_size: int
    vector_width: int
    items: int  # vectors per thread and pass
    max_workgroups: int  # Each makes as many passes as it takes. 0: the most that can launch.
    division: str = "integer"

    @property
    def tile(self) -> int:
        """The elements that a workgroup takes in one pass."""
        return self.workgroup_size * self.vector_width * self.items


class GpuMap(Template[Settings]):
    """The template `map` on a GPU: all loops as one, covered by a grid-stride loop."""

    name = "map"
    settings = Settings

    @classmethod
    def of(cls, dispatch: Dispatch, target: Target) -> Self | None:
        return cls(dispatch, target) if target.is_gpu and not dispatch.reductions else None

    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        super().__init__(dispatch, target)
        self.flat = expr.loop(-1, expr.product(loop.extent for loop in dispatch.loops))
        self.full_width = target.vector_bytes // self.widest()

    def parameters(self) -> Choices:
        return {
            "workgroup_size": powers(self.target.subgroup_size, 1024),
            "vector_width": powers(1, min(16, 8 * self.full_width)),
            "items": (1, 2, 4, 8),
            "max_workgroups": (0, 512, 2048, 8192),
            **division_choices(self.dispatch),
        }

    def tiles(self, s: Settings) -> Tiles:
        return {self.flat: s.tile}

    def _most(self, s: Settings) -> int:
        """The most workgroups that are launched."""
        # HIP counts a launch's threads in 32 bits.
        hip = (2**32 - 1) // s.workgroup_size
        limit = hip if self.target.kind == "hip" else MAX_WORKGROUP_COUNT
        return min(s.max_workgroups or limit, limit)

    def count(self, s: Settings) -> Expr:
        return expr.apply("minsi", super().count(s), self._most(s))

    def legal(self, s: Settings) -> bool:
        *outer, last = self.dispatch.loops
        registers = s.items * s.vector_width * max(1, self.widest() // 4) + 16
        return (
            is_power_of_two(s.vector_width)
            and (not outer or divides(s.vector_width, last))  # No vector spans two rows.
            and registers <= self.target.thread_registers(s.workgroup_size)
        )

    def sensible(self, s: Settings, extent: Callable[[Expr], int]) -> bool:
        total = extent(self.flat)
        compact = s.items * s.vector_width * len(self.dispatch.body) <= 2048
        return compact and s.tile <= max(2 * total, 64) and s.max_workgroups * s.tile < total

    def starts(self, launch: Launch) -> list[Guess]:
        return [
            {"workgroup_size": threads, "vector_width": width, "items": items}
            | {"division": "reciprocal"}
            for threads, items in ((256, 2), (128, 4), (64, 1))
            for width in (self.full_width, 2 * self.full_width, 1)
        ]

    def emit(self, b: GpuBuilder, s: Settings) -> None:
        body, loops, width = Body(b, self.dispatch, s.division), self.dispatch.loops, s.vector_width
        extents = [body.extent(loop) for loop in loops]
        total: Index = math.prod(extents)
        mine, stride = b.thread() * width, s.workgroup_size * width

        def point(position: Index, ragged: bool) -> Point:
            at, last = dict(zip(loops, split(position, extents), strict=True)), loops[-1]
            return body.at(
                at, lanes_at(body, last, at[last], width) if ragged else Lanes(last, width)
            )

        def whole(start: Index) -> None:
            points = [point(start + mine + item * stride, False) for item in range(s.items)]
            for each in points:  # Every load is under way before the first store.
                each.compute()
            for each in points:
                each.store_all()

        def edge(start: Index) -> None:
            b.each(start + mine, total, stride, lambda at: point(at, True).store_all())

        def one_pass(start: Index) -> None:
            full = divides(s.tile, self.flat) or start + s.tile <= total
            b.when(full, lambda: whole(start), lambda: edge(start))

        groups = least(ceil_div(total, s.tile), self._most(s))
        b.each(b.group() * s.tile, total, groups * s.tile, one_pass)
