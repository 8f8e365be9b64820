"""Contractions with many rows, in any type: blocks in shared memory, a register tile per thread."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Choices
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import Index, bytes_of, literal
from tilefarm.codegen.native import scalar, structure
from tilefarm.codegen.native.epilogue import Column
from tilefarm.codegen.native.pipeline import StagedSettings, StagedTemplate
from tilefarm.codegen.native.template import is_power_of_two
from tilefarm.codegen.space import Guess
from tilefarm.codegen.targets import Target

RUN = 4  # Elements per read of shared memory: 16 bytes of f32.


@dataclass(frozen=True)
class Settings(StagedSettings):
    """A config of the template `staged`. A workgroup is `threads_n` threads wide."""

    threads_n: int


class GpuMatmul(StagedTemplate[Settings]):
    """The template `staged`: a contraction by plain multiply-adds, with no matrix instruction."""

    name = "staged"
    settings = Settings

    @classmethod
    def of(cls, dispatch: Dispatch, target: Target) -> Self | None:
        shape = structure.contraction(dispatch) if target.is_gpu else None
        return cls(dispatch, target, shape) if shape else None

    def parameters(self) -> Choices:
        return self.staging_parameters() | {
            "threads_n": (4, 8, 16, 32),
            "register_m": (1, 2, 4, 8),
            "register_n": (1, 2, 4, 8),
            "block_k": (8, 16, 32, 64),
        }

    def tile(self, s: Settings) -> tuple[int, int]:
        threads_m, rest = divmod(s.workgroup_size, s.threads_n)
        return (0, 0) if rest else (threads_m * s.register_m, s.threads_n * s.register_n)

    def working_registers(self, s: Settings) -> int:
        values = s.register_m * s.register_n + RUN * (s.register_m + s.register_n)
        return values * max(1, bytes_of(scalar.register_type(self.shape.total.dtype)) // 4)

    def legal(self, s: Settings) -> bool:
        runs = s.block_k % RUN == 0 and all(map(is_power_of_two, (s.register_m, s.register_n)))
        return runs and super().legal(s)

    def starts(self, launch: Launch) -> list[Guess]:
        return [
            {"workgroup_size": threads, "threads_n": 16, "block_k": block, "stages": 2}
            | {"register_m": rows, "register_n": columns, "vector_width": self.full_width}
            for threads, rows, columns, block in ((256, 8, 8, 16), (256, 4, 4, 16), (128, 2, 2, 32))
        ]

    def emit(self, b: GpuBuilder, s: Settings) -> None:
        left, right = self.stage(b, s)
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

        zeros = [literal(left.layout.element, 0)] * (s.register_m * s.register_n)
        block = partial(b.fold, 0, s.block_k, RUN, multiply, unroll=1 if len(zeros) > 16 else 4)
        sums = iter(self.sweep(b, s, (left, right), block, zeros))
        outputs = [Column(self.output(s, left), column, run_n) for column in columns]
        for row in (first + i for first in rows for i in range(run_m)):
            for output in outputs:
                output.finish(row, b.vector([next(sums) for _ in range(run_n)]))
