"""What GPU templates may ask of either vendor."""

from abc import abstractmethod
from functools import cached_property, partial

from llvmlite import ir

from tilefarm.codegen.llvm.builder import Builder
from tilefarm.codegen.llvm.values import (
    I8,
    I32,
    Index,
    Type,
    Value,
    bytes_of,
    element_of,
    least,
    shaped,
    width_of,
)

GLOBAL, SHARED = 1, 3  # Both back ends number these address spaces alike.


class GpuBuilder(Builder):
    """Adds shared memory, barriers and shuffles, so that one template serves both vendors."""

    address_space = GLOBAL
    thread_intrinsic: str
    group_intrinsic: str

    @abstractmethod
    def barrier(self) -> None:
        """Wait for the whole workgroup, and for its stores to shared memory."""

    @abstractmethod
    def swap_word(self, word: Value, distance: int, dpp: bool) -> Value:
        """The i32 held by lane `this lane ^ distance`. The whole subgroup must take part.

        With `dpp`, AMD's data-parallel primitives carry it, as far as they reach.
        """

    def group(self) -> Index:
        return self.index(self.call(self.group_intrinsic, I32))

    def thread(self) -> Index:
        return self.index(self.call(self.thread_intrinsic, I32))

    @cached_property
    def shared(self) -> Value:
        """The workgroup's one shared variable. `finish` gives it its size."""
        memory = ir.GlobalVariable(self.module, I8, "shared", SHARED)
        memory.align, memory.type = 16, ir.PointerType(addrspace=SHARED)
        return memory

    @property
    def dynamic_shared_bytes(self) -> int:
        """The shared memory that the launch must ask for, because the binary cannot declare it."""
        return 0

    def scratch(self, size: int) -> Value:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + -(-size // 16) * 16
        return self.offset(self.shared, I8, start)

    def reuse_scratch(self, size: int) -> Value:
        """As `scratch`, but on top of the memory that was handed out before."""
        self.scratch(max(0, size - self.scratch_bytes))
        return self.shared

    def finish(self) -> str:
        # The emulator reads this, to round as the chip does.
        self.function.attributes.add(f'"target-cpu"="{self.target.chip}"')
        if self.scratch_bytes:
            kind = ir.ArrayType(I8, self.scratch_bytes - self.dynamic_shared_bytes)
            self.shared.value_type = kind
            if not self.dynamic_shared_bytes:
                self.shared.linkage = "internal"
                self.shared.initializer = ir.Constant(kind, ir.Undefined)
        return super().finish()

    def swap(self, value: Value, distance: int, dpp: bool = False) -> Value:
        """A butterfly shuffle of a value of any type."""
        size = bytes_of(element_of(value.type))
        if size < 4:
            wide = self.code.zext(value, shaped(I32, width_of(value)))
            return self.code.trunc(self.swap(wide, distance, dpp), value.type)
        words = self.code.bitcast(value, shaped(I32, bytes_of(value.type) // 4))
        swapped = self.vector([self.swap_word(word, distance, dpp) for word in self.lanes(words)])
        return self.code.bitcast(swapped, value.type)

    def load_first(self, pointer: Value, kind: Type, count: Index) -> Value:
        element, last = kind.element, count - 1
        pointers = [self.offset(pointer, element, least(i, last)) for i in range(kind.count)]
        return self.vector([self.load(p, element, bytes_of(element)) for p in pointers])

    def store_first(self, pointer: Value, vector: Value, count: Index) -> None:
        for i, lane in enumerate(self.lanes(vector)):
            place = self.offset(pointer, lane.type, i)
            self.when(i < count, partial(self.store, place, lane, bytes_of(lane.type)))
