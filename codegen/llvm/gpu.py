"""What GPU templates may ask of either vendor."""

from abc import abstractmethod
from functools import partial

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
    address_space = GLOBAL
    thread_intrinsic: str
    group_intrinsic: str

    @abstractmethod
    def barrier(self) -> None:
        """Wait for the whole workgroup, and for its stores to shared memory."""

    @abstractmethod
    def swap_word(self, word: Value, distance: int) -> Value:
        """The i32 held by lane `this lane ^ distance`. The whole subgroup must take part."""

    def group(self) -> Index:
        return self.index(self.call(self.group_intrinsic, I32))

    def thread(self) -> Index:
        return self.index(self.call(self.thread_intrinsic, I32))

    def scratch(self, size: int) -> Value:
        self.scratch_bytes += size
        kind = ir.ArrayType(I8, size)
        memory = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("shared"), SHARED)
        memory.linkage, memory.align = "internal", 16
        memory.initializer = ir.Constant(kind, ir.Undefined)
        memory.type = ir.PointerType(addrspace=SHARED)
        return memory

    def swap(self, value: Value, distance: int) -> Value:
        """A butterfly shuffle of a value of any type."""
        size = bytes_of(element_of(value.type))
        if size < 4:
            wide = self.code.zext(value, shaped(I32, width_of(value)))
            return self.code.trunc(self.swap(wide, distance), value.type)
        words = self.code.bitcast(value, shaped(I32, bytes_of(value.type) // 4))
        swapped = self.vector([self.swap_word(word, distance) for word in self.lanes(words)])
        return self.code.bitcast(swapped, value.type)

    def load_first(self, pointer: Value, kind: Type, count: Index) -> Value:
        element, last = kind.element, count - 1
        pointers = [self.offset(pointer, element, least(i, last)) for i in range(kind.count)]
        return self.vector([self.load(p, element, bytes_of(element)) for p in pointers])

    def store_first(self, pointer: Value, vector: Value, count: Index) -> None:
        for i, lane in enumerate(self.lanes(vector)):
            place = self.offset(pointer, lane.type, i)
            self.when(i < count, partial(self.store, place, lane, bytes_of(lane.type)))
