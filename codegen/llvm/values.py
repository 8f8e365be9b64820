"""LLVM types, and integers that fold while they are known and emit code once they are not."""

from __future__ import annotations

from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any  # an llvmlite.ir.Value; llvmlite has no annotations
Type: TypeAlias = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64, VOID = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.VoidType()


def shaped(element: Type, width: int) -> Type:
    """A vector type, or the element type for a width of one."""
    return element if width == 1 else ir.VectorType(element, width)


def width_of(value: Value) -> int:
    return value.type.count if isinstance(value.type, ir.VectorType) else 1


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def bytes_of(kind: Type) -> int:
    if isinstance(kind, ir.VectorType):
        return kind.count * bytes_of(kind.element)
    return -(-kind.width // 8) if isinstance(kind, ir.IntType) else {F16: 2, F32: 4, F64: 8}[kind]


def mangled(kind: Type) -> str:
    """The type as the name of an overloaded intrinsic spells it."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return str(kind.intrinsic_name)


def literal(element: Type, value: object, width: int = 1) -> Value:
    """A constant, with the same value in each of `width` lanes."""
    return ir.Constant(shaped(element, width), value if width == 1 else [value] * width)


class Int:
    """A 64-bit index known only at run time. Division takes both sides to be non-negative."""

    def __init__(self, code: ir.IRBuilder, value: Value) -> None:
        self.code, self.value = code, value

    def _emit(self, name: str, left: Index, right: Index) -> Int:
        return Int(self.code, getattr(self.code, name)(raw(left), raw(right)))

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else self._emit("add", self, other)

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else self._emit("sub", self, other)

    def __rsub__(self, other: Index) -> Index:
        return self._emit("sub", other, self)

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else self._emit("mul", self, other)

    def __floordiv__(self, other: Index) -> Index:
        return self if other == 1 else self._emit("udiv", self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return self._emit("udiv", other, self)

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else self._emit("urem", self, other)

    def __rmod__(self, other: Index) -> Index:
        return self._emit("urem", other, self)

    def __xor__(self, other: Index) -> Index:
        return self if other == 0 else self._emit("xor", self, other)

    def __lt__(self, other: Index) -> Flag:
        return Flag(self.code, self.code.icmp_signed("<", self.value, raw(other)))

    def __le__(self, other: Index) -> Flag:
        return Flag(self.code, self.code.icmp_signed("<=", self.value, raw(other)))

    def __gt__(self, other: Index) -> Flag:
        return Flag(self.code, self.code.icmp_signed(">", self.value, raw(other)))

    def __ge__(self, other: Index) -> Flag:
        return Flag(self.code, self.code.icmp_signed(">=", self.value, raw(other)))

    __radd__ = __add__
    __rmul__ = __mul__
    __rxor__ = __xor__


class Flag:
    """A condition known only at run time."""

    def __init__(self, code: ir.IRBuilder, value: Value) -> None:
        self.code, self.value = code, value

    def __and__(self, other: Condition) -> Condition:
        if isinstance(other, bool):
            return self if other else False
        return Flag(self.code, self.code.and_(self.value, other.value))

    def __bool__(self) -> bool:
        raise TypeError("a run-time condition cannot steer the generator; use Builder.when")

    __rand__ = __and__


Index: TypeAlias = int | Int
Condition: TypeAlias = bool | Flag


def raw(index: Index) -> Value:
    """An index as an LLVM value of type i64."""
    return index.value if isinstance(index, Int) else ir.Constant(I64, index)


def choose(condition: Condition, yes: Index, no: Index) -> Index:
    """`yes if condition else no`, decided now if it can be, and otherwise at run time."""
    if isinstance(condition, bool):
        return yes if condition else no
    return Int(condition.code, condition.code.select(condition.value, raw(yes), raw(no)))


def least(a: Index, b: Index) -> Index:
    """`min(a, b)`, for indices that may be known only at run time."""
    return choose(a < b, a, b)


def ceil_div(value: Index, divisor: int) -> Index:
    return (value + (divisor - 1)) // divisor
