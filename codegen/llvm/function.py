"""One LLVM function under construction: control flow and vectors, for any target."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from tilefarm.codegen.llvm.values import (
    I32,
    I64,
    VOID,
    Condition,
    Index,
    Int,
    Type,
    Value,
    literal,
    raw,
    shaped,
    width_of,
)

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
        """End the function, and return the module's IR, not yet optimised. Call it once."""
        self.code.ret_void()
        return str(self.module)

    def call(self, name: str, result: Type, *args: Value) -> Value:
        """Call a function or an intrinsic, which is declared on first use."""
        callee = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [a.type for a in args]), name
        )
        return self.code.call(callee, args)

    def index(self, value: Value) -> Int:
        """An unsigned integer of any width as an index, which has Python's operators."""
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

    def each(
        self, start: Index, stop: Index, step: Index, body: Callable[[Index], Any], unroll: int = 1
    ) -> None:
        """`for i in range(start, stop, step): body(i)`."""

        def once(i: Index, carried: Values) -> Values:
            body(i)
            return carried

        self.fold(start, stop, step, once, [], unroll)

    def fold(
        self,
        start: Index,
        stop: Index,
        step: Index,
        body: Callable[[Index, Values], Values],
        carried: Values,
        unroll: int = 1,
    ) -> Values:
        """`for i in range(start, stop, step): carried = body(i, carried)`.

        ptxas may unroll a loop further, unless `unroll` is 0.
        """
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            steps = range(start, stop, step)
            if len(steps) <= unroll:
                for i in steps:
                    carried = body(i, carried)
                return carried
        if unroll <= 1:
            return self._loop(start, stop, step, body, carried, rolled=unroll == 0)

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
        rolled: bool,
    ) -> Values:
        """Emit a real loop for `fold`. With `rolled`, later compilers are told not to unroll it."""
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
        back = code.branch(head)
        if rolled:
            # A loop's metadata must name itself first, which `add_metadata` cannot write.
            hint = self.module.add_metadata(["llvm.loop.unroll.disable"])
            loop = ir.MDValue(self.module, [hint], str(len(self.module.metadata)))
            loop.operands = (loop, hint)
            back.set_metadata("llvm.loop", loop)
        code.position_at_end(after)
        return phis[1:]

    def pick(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        """The given lanes of two vectors laid end to end."""
        if len(lanes) == 1 and lanes[0] < width_of(left):
            return self.lane(left, lanes[0])
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.code.shuffle_vector(left, right, order)

    def lane(self, vector: Value, position: int) -> Value:
        """One element of a vector. Here and below, a scalar counts as a vector of one lane."""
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
        """The vector `first, first + 1, ...`."""
        steps = ir.Constant(ir.VectorType(I64, width), list(range(width)))
        return self.code.add(self.splat(raw(first), width), steps)

    def mask(self, count: Index, width: int) -> Value:
        """A vector of conditions that is true in the first `count` lanes."""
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
        """The address that is `index` elements past `pointer`."""
        return self.code.gep(pointer, [raw(index)], source_etype=element)
