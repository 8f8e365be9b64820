"""The builder that templates write against: a kernel's arguments and memory, for any target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from llvmlite import ir

from tilefarm.codegen.domain import Choices, Config
from tilefarm.codegen.kernel import Geometry, Kernel
from tilefarm.codegen.llvm.function import Function
from tilefarm.codegen.llvm.values import (
    I32,
    Index,
    Type,
    Value,
    element_of,
    literal,
)
from tilefarm.codegen.targets import Target


class Builder(Function, ABC):
    """A kernel with IREE's arguments: a pointer per binding, then an i32 per constant."""

    address_space = 0
    extra_parameters: Sequence[Type] = ()

    def __init__(
        self, target: Target, symbol: str, bindings: int, constants: int, geometry: Geometry
    ) -> None:
        pointer = ir.PointerType(addrspace=self.address_space)
        super().__init__(
            symbol, [*[pointer] * bindings, *[I32] * constants, *self.extra_parameters]
        )
        self.target, self.symbol, self.geometry = target, symbol, geometry
        self.threads = geometry.workgroup_size[0]
        self.bindings = self.function.args[:bindings]
        self.constants = self.function.args[bindings : bindings + constants]
        self.scratch_bytes = 0
        self.config: Config = {}  # with a value for each of `tunables`, or for none
        for binding in self.bindings:
            # Two bindings may be one buffer, but never are the written bytes reached through both.
            binding.add_attribute("noalias")

    @classmethod
    def tunables(cls, target: Target) -> Choices:
        """The parameters that steer the back end, whatever the template."""
        return {}

    @abstractmethod
    def group(self) -> Index:
        """The number of this workgroup."""

    @abstractmethod
    def thread(self) -> Index:
        """The number of this thread in its workgroup."""

    @abstractmethod
    def scratch(self, size: int) -> Value:
        """A pointer to `size` bytes that the workgroup's threads share."""

    @abstractmethod
    def load_first(self, pointer: Value, kind: Type, count: Index) -> Value:
        """Load a vector without touching memory past its first `count` lanes, at least one."""

    @abstractmethod
    def store_first(self, pointer: Value, vector: Value, count: Index) -> None:
        """Store only the first `count` lanes."""

    @abstractmethod
    def compile(self) -> Kernel:
        """Finish the function and compile it. LLVM may end the process instead."""

    def load(self, pointer: Value, kind: Type, align: int) -> Value:
        return self.code.load(pointer, align=align, typ=kind)

    def store(self, pointer: Value, value: Value, align: int, stream: bool = False) -> None:
        """Store a value. With `stream`, hint that it is not read again soon."""
        store = self.code.store(value, pointer, align=align)
        if stream:
            store.set_metadata("nontemporal", self.module.add_metadata([literal(I32, 1)]))

    def gather(self, base: Value, kind: Type, indices: Value, align: int) -> Value:
        """A vector of the elements at `indices` from `base`."""
        element = element_of(kind)
        pointers = [self.offset(base, element, self.index(i)) for i in self.lanes(indices)]
        return self.vector([self.load(pointer, element, align) for pointer in pointers])
