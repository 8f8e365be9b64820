"""The builder that templates write against: control flow, vectors and memory, for any target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from tilefarm.codegen.kernel import Geometry, Kernel
from tilefarm.codegen.llvm.values import (
    I32,
    I64,
    VOID,
    Condition,
    Index,
    Int,
    Type,
    Value,
    element_of,
    literal,
    raw,
    shaped,
    width_of,
)
from tilefarm.codegen.space import Choices, Config
from tilefarm.codegen.targets import Target

Values = Sequence[Value]


class _Attributes(ir.values.FunctionAttributes):
    """llvmlite knows a fixed list of function attributes. The back ends' own are not on it."""

    def add(self, name: str) -> None:
        set.add(self, name)

    def _to_list(self, _: Type) -> list[str]:
        return sorted(self)


class Function:
    """One LLVM function under construction, with structured control flow."""

    def __init__(self, symbol: str, parameters: Sequence[Type]) -> None:
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(VOID, parameters), symbol)
        self.function.attributes = _Attributes()
        self.function.attributes.add("nounwind")
        self.code = ir.IRBuilder(self.function.append_basic_block("entry"))

    def finish(self) -> str:
        self.code.ret_void()
        return str(self.module)

    def call(self, name: str, result: Type, *args: Value) -> Value:
        callee = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [a.type for a in args]), name
        )
        return self.code.call(callee, args)

    def index(self, value: Value) -> Int:
        return Int(self.code, self.code.zext(value, I64))

    def when(
        self,
        condition: Condition,
        then: Callable[[], Any],
        otherwise: Callable[[], Any] = lambda: None,
    ) -> Values:
        """Branch. If the two sides return lists of values, so does this."""
        if isinstance(condition, bool):
            return (then() if condition else otherwise()) or []
        sides = []
        with self.code.if_else(condition.value) as branches:
            for branch, side in zip(branches, (then, otherwise), strict=True):
                with branch:
                    sides.append((side() or [], self.code.block))
        (yes, yes_block), (no, no_block) = sides
        merged = [self.code.phi(value.type) for value in yes]
        for phi, a, b in zip(merged, yes, no, strict=True):
            phi.add_incoming(a, yes_block)
            phi.add_incoming(b, no_block)
        return merged

    def each(self, start: Index, stop: Index, step: Index, body: Callable[[Index], Any]) -> None:
        """`for i in range(start, stop, step): body(i)`."""

        def once(i: Index, carried: Values) -> Values:
            body(i)
            return carried

        self.fold(start, stop, step, once, [])

    def fold(
        self,
        start: Index,
        stop: Index,
        step: Index,
        body: Callable[[Index, Values], Values],
        carried: Values,
        unroll: int = 1,
    ) -> Values:
        """`for i in range(start, stop, step): carried = body(i, carried)`."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            steps = range(start, stop, step)
            if len(steps) <= unroll:
                for i in steps:
                    carried = body(i, carried)
                return carried
        if unroll == 1:
            return self._loop(start, stop, step, body, carried)

        def several(i: Index, values: Values) -> Values:
            for copy in range(unroll):
                values = body(i + step * copy, values)
            return values

        # The span is not negative in any caller that unrolls.
        split = stop - (stop - start) % (step * unroll)
        carried = self.fold(start, split, step * unroll, several, carried)
        return self.fold(split, stop, step, body, carried)

    def _loop(
        self,
        start: Index,
        stop: Index,
        step: Index,
        body: Callable[[Index, Values], Values],
        carried: Values,
    ) -> Values:
        code, before = self.code, self.code.block
        head, inside, after = (code.append_basic_block(n) for n in ("loop", "body", "done"))
        code.branch(head)
        code.position_at_end(head)
        first = [raw(start), *carried]
        phis = [code.phi(value.type) for value in first]
        code.cbranch(code.icmp_signed("<", phis[0], raw(stop)), inside, after)
        code.position_at_end(inside)
        results = body(Int(code, phis[0]), phis[1:])
        following = [code.add(phis[0], raw(step), flags=["nsw"]), *results]
        for phi, initial, value in zip(phis, first, following, strict=True):
            phi.add_incoming(initial, before)
            phi.add_incoming(value, code.block)
        code.branch(head)
        code.position_at_end(after)
        return phis[1:]

    def pick(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        """The given lanes of two vectors laid end to end."""
        if len(lanes) == 1 and lanes[0] < width_of(left):
            return self.lane(left, lanes[0])
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.code.shuffle_vector(left, right, order)

    def lane(self, vector: Value, position: int) -> Value:
        if width_of(vector) == 1:
            return vector
        return self.code.extract_element(vector, literal(I32, position))

    def lanes(self, vector: Value) -> list[Value]:
        return [self.lane(vector, i) for i in range(width_of(vector))]

    def vector(self, scalars: Values) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        result = ir.Constant(shaped(scalars[0].type, len(scalars)), ir.Undefined)
        for position, scalar in enumerate(scalars):
            result = self.code.insert_element(result, scalar, literal(I32, position))
        return result

    def splat(self, value: Value, width: int) -> Value:
        """`value` in every lane. A value that already has this width stays as it is."""
        if width_of(value) == width:
            return value
        empty = ir.Constant(ir.VectorType(value.type, 2), ir.Undefined)
        pair = self.code.insert_element(empty, value, literal(I32, 0))
        return self.pick(pair, empty, [0] * width)

    def iota(self, first: Index, width: int) -> Value:
        steps = ir.Constant(ir.VectorType(I64, width), list(range(width)))
        return self.code.add(self.splat(raw(first), width), steps)

    def mask(self, count: Index, width: int) -> Value:
        """True in the first `count` lanes."""
        limit = self.splat(self.code.trunc(raw(count), I32), width)
        return self.code.icmp_signed("<", ir.Constant(limit.type, list(range(width))), limit)

    def transpose(self, rows: Values) -> list[Value]:
        """Transpose a square of vectors whose width is a power of two."""
        width, result = len(rows), list(rows)
        low = [i // 2 + i % 2 * width for i in range(width)]
        for _ in range(width.bit_length() - 1):
            pairs = zip(result[: width // 2], result[width // 2 :], strict=True)
            result = [
                self.pick(a, b, [lane + half for lane in low])
                for a, b in pairs
                for half in (0, width // 2)
            ]
        return result

    def offset(self, pointer: Value, element: Type, index: Index) -> Value:
        return self.code.gep(pointer, [raw(index)], source_etype=element)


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
        """With `stream`, hint that the value is not read again soon."""
        store = self.code.store(value, pointer, align=align)
        if stream:
            store.set_metadata("nontemporal", self.module.add_metadata([literal(I32, 1)]))

    def gather(self, base: Value, kind: Type, indices: Value, align: int) -> Value:
        element = element_of(kind)
        pointers = [self.offset(base, element, self.index(i)) for i in self.lanes(indices)]
        return self.vector([self.load(pointer, element, align) for pointer in pointers])
