"""The loops that take the blocks of a contraction through a GPU's shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilefarm.codegen.llvm.amdgpu import AmdgpuBuilder
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.nvptx import NvptxBuilder
from tilefarm.codegen.llvm.values import Index, Int, choose, least, raw
from tilefarm.codegen.native.stage import Stage
from tilefarm.codegen.native.structure import divides

Multiply = Callable[[Values], Values]


@dataclass(frozen=True)
class Product:
    """Multiplies a block into the sums, in parts between which other work can go.

    `first` reads the operands of the first step. `most` takes those and the sums, does all other
    reading, and gives the last step's operands and the sums. `last` takes those two.
    """

    first: Callable[[], Values]
    most: Callable[[Values, Values], tuple[Values, Values]]
    last: Callable[[Values, Values], Values]

    def __call__(self, sums: Values) -> Values:
        return self.last(*self.most(self.first(), sums))


def through_registers(
    b: GpuBuilder, stages: Sequence[Stage], ahead: bool, multiply: Multiply, zeros: Values
) -> Values:
    """The main loop for copies that pass through registers. It returns the sums.

    One block is in shared memory. With `ahead`, the next is on its way into registers.
    """
    count, size = len(zeros), stages[0].layout.block
    depth = stages[0].body.extent(stages[0].layout.k)

    def fetch(k0: Index) -> Values:
        return [vector for stage in stages for vector in stage.fetch(k0)]

    def block(k0: Index, carried: Values) -> Values:
        sums, vectors = carried[:count], iter(carried[count:] if ahead else fetch(k0))
        for stage in stages:
            stage.commit([next(vectors) for _ in range(stage.copies)])
        b.barrier()
        # The last block is fetched twice, which spares the loop a branch.
        last = (depth - 1) // size * size
        following = fetch(least(k0 + size, last)) if ahead else []
        sums = multiply(sums)
        b.barrier()
        return [*sums, *following]

    return b.fold(0, depth, size, block, [*zeros, *(fetch(0) if ahead else [])])[:count]


class AsyncLoop:
    """Blocks go round the slots of shared memory, by copies that bypass the registers.

    A block's slot is refilled as soon as its last operands are read, and the next block's first
    operands are read while those are multiplied.
    """

    def __init__(self, b: GpuBuilder, stages: Sequence[Stage], slots: int) -> None:
        self.b, self.stages, self.slots = b, stages, slots
        self.k, self.size = stages[0].layout.k, stages[0].layout.block
        self.depth = stages[0].body.extent(self.k)

    def run(self, multiply: Multiply, zeros: Values) -> Values:
        """Emit the loop, and return the sums.

        Afterwards no copy is under way, but other threads may still read shared memory.
        """
        b, count, lead = self.b, len(zeros), self.slots * self.size
        product = multiply
        if not isinstance(product, Product):
            product = Product(list, lambda none, sums: (none, multiply(sums)), lambda _, sums: sums)

        def block(steady: bool, k0: Index, carried: Values) -> Values:
            slot = Int(b.code, carried[0])
            following = choose(slot < self.slots - 1, slot + 1, 0)
            self._select(slot)
            operands, sums = product.most(carried[1 + count :], carried[1 : 1 + count])
            self._select(following)
            self._land(k0 + self.size, self.slots - 2, steady)
            self._select(slot)
            inside = steady or (not divides(self.size, self.k) and k0 + lead < self.depth)
            b.when(inside, partial(self._copy, k0 + lead, steady))
            self._commit()
            self._select(following)
            upcoming = product.first()
            return [raw(following), *product.last(operands, sums), *upcoming]

        filled = isinstance(self.depth, int) and self.depth >= lead
        for slot in range(self.slots):
            self._select(slot)
            b.when(slot * self.size < self.depth, partial(self._copy, slot * self.size, filled))
            self._commit()
        self._select(0)
        self._land(0, self.slots - 1, filled)
        # While the blocks to copy are whole, the loop has no branch and no edge to look out for.
        end = self.depth // self.size * self.size - lead
        end = choose(end > 0, end, 0)
        carried: Values = [raw(0), *zeros, *product.first()]
        carried = b.fold(0, end, self.size, partial(block, True), carried)
        carried = b.fold(end, self.depth, self.size, partial(block, False), carried, unroll=0)
        return carried[1 : 1 + count]

    def _select(self, slot: Index) -> None:
        for stage in self.stages:
            stage.slot = slot

    def _copy(self, k0: Index, whole: bool) -> None:
        for stage in self.stages:
            stage.start_copy(k0, whole)

    def _commit(self) -> None:
        """On NVIDIA, close a group of copies.

        An empty group counts too, so that the count of newer groups is always the same.
        """
        if isinstance(self.b, NvptxBuilder):
            self.b.commit_copies()

    def _land(self, k0: Index, newer: int, steady: bool) -> None:
        """Wait until every thread's part of the block at `k0` is in its slot, which is selected.

        With `steady`, that block and the `newer` ones after it are all whole.
        """
        b = self.b
        if isinstance(b, NvptxBuilder):
            b.await_copies(newer)
            b.barrier()
            return
        assert isinstance(b, AmdgpuBuilder)
        # AMD counts single loads. A subgroup may have no part in a block's last pass.
        loads = sum(stage.layout.vectors // b.threads for stage in self.stages)
        b.await_loads(newer * loads if steady else 0)
        if not steady:
            for stage in self.stages:
                stage.clear(k0)
        b.barrier_with_loads_under_way()
