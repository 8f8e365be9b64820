"""Scalar expressions: the one language for a dispatch's body, its addresses and its launch.

Arithmetic keeps the names and meanings of MLIR's `arith` and `math` dialects. The other ops are:

| op | args | attr | meaning |
|---|---|---|---|
| `const` | | value | a literal |
| `constant` | | ordinal | one of the launch's 32-bit constants |
| `workload` | value, or none | ordinal | a number that the workgroup count may depend on |
| `input` | | `2` or `2.0` | the function's scalar argument 2, or dimension 0 of its tensor 2 |
| `loop` | extent | number | the index of a loop |
| `load` | element index | buffer | one element of a buffer |
| `bounded` | value, extent | | `value`, which the program promises to be in `[0, extent)` |
| `reduce` | loop, value | op | `value` combined by `op` over the loop, in any order |
| `logit` | loop, query, key, scale | | `scale` times the sum of `query * key` over the loop |
| `attention` | loop, score, value | | the sum of `value` over the loop, by the softmax of `score` |
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping

from tilefarm.codegen import dtypes

Attr = int | float | str | None

# Of `cmpi`, in the order of the numbers that MLIR gives them.
PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
INTEGER_DIVISIONS = {"divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"}


class Unsupported(Exception):
    """Something that the model of a dispatch cannot express. The message is for the user."""


class Expr:
    """An immutable node. Two nodes are equal when their whole trees are."""

    __slots__ = ("args", "attr", "digest", "dtype", "loops", "op", "reads")

    def __init__(self, op: str, dtype: str, args: Iterable[Expr] = (), attr: Attr = None) -> None:
        self.op, self.dtype, self.args, self.attr = op, dtype, tuple(args), attr
        content = repr((op, dtype, attr)).encode() + b"".join(a.digest for a in self.args)
        self.digest: bytes = hashlib.blake2b(content, digest_size=16).digest()
        self.reads: bool = op == "load" or any(a.reads for a in self.args)
        # The loops that the value depends on.
        self.loops: frozenset[Expr] = frozenset().union(*(a.loops for a in self.args))
        if op == "loop":
            self.loops = frozenset([self])
        elif op in ("reduce", "logit", "attention"):
            self.loops -= {self.args[0]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[type[Expr], tuple[object, ...]]:
        return Expr, (self.op, self.dtype, self.args, self.attr)

    def __repr__(self) -> str:
        attr = "" if self.attr is None else f"<{self.attr}>"
        return f"{self.op}{attr}({', '.join(map(repr, self.args))})"

    @property
    def number(self) -> int:
        """The attribute, for ops whose attribute is an integer."""
        assert isinstance(self.attr, int)
        return self.attr

    @property
    def static(self) -> int | None:
        """The value, if this is an integer literal."""
        return self.attr if self.op == "const" and isinstance(self.attr, int) else None

    @property
    def extent(self) -> Expr:
        """How many steps this loop takes."""
        assert self.op == "loop"
        return self.args[0]

    @property
    def uniform(self) -> bool:
        """Whether the launch's constants alone decide the value."""
        return not self.loops and not self.reads

    def like(self, other: Expr | float) -> Expr:
        """`other` as an expression. A plain number becomes a literal of this node's type."""
        return other if isinstance(other, Expr) else const(other, self.dtype)

    def _arithmetic(self, name: str, other: Expr | float) -> Expr:
        return apply(name + ("f" if dtypes.is_float(self.dtype) else "i"), self, other)

    def __add__(self, other: Expr | float) -> Expr:
        return self._arithmetic("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("divf", self, other)


def const(value: float, dtype: str = "i64") -> Expr:
    """A literal. An integer wraps around to fit its type."""
    exact = float(value) if dtypes.is_float(dtype) else dtypes.wrap(int(value), dtype)
    return Expr("const", dtype, attr=exact)


def loop(number: int, extent: Expr) -> Expr:
    """The index of a loop with `extent` steps.

    `number` tells it from other loops of that length.
    """
    return Expr("loop", "i64", [extent], number)


def apply(op: str, first: Expr, *rest: Expr | float) -> Expr:
    """An op whose result has its operands' type. Integer literals fold."""
    node = Expr(op, first.dtype, [first, *map(first.like, rest)])
    if op in _INTEGER and all(a.static is not None for a in node.args):
        return const(evaluate(node, {}), node.dtype)
    if op in ("muli", "ceildivsi", "divui") and node.args[1].static == 1:
        return first
    return node.args[1] if op == "muli" and first.static == 1 else node


def cast(op: str, value: Expr, dtype: str) -> Expr:
    """Convert a value by the cast `op`. One that already has the type is returned as it is."""
    return value if value.dtype == dtype else Expr(op, dtype, [value])


def compare(predicate: str, left: Expr, right: Expr | float) -> Expr:
    op = "cmpf" if dtypes.is_float(left.dtype) else "cmpi"
    return Expr(op, "i1", [left, left.like(right)], predicate)


def select(condition: Expr, yes: Expr, no: Expr | float) -> Expr:
    return Expr("select", yes.dtype, [condition, yes, yes.like(no)])


def ceil_div(value: Expr, divisor: Expr | int) -> Expr:
    return apply("ceildivsi", value, divisor)


def product(factors: Iterable[Expr]) -> Expr:
    return math.prod(factors, start=const(1))


def nodes(*roots: Expr) -> list[Expr]:
    """Every node under the roots, once, each after its arguments."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            for arg in node.args:
                visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Rebuild from the leaves up, passing each rebuilt node through `rule`."""
    done: dict[Expr, Expr] = {}
    for node in nodes(root):
        done[node] = rule(Expr(node.op, node.dtype, [done[a] for a in node.args], node.attr))
    return done[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, lambda node: replacements.get(node, node))


def _truncating_division(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_UNSIGNED = {"divui", "remui", "ceildivui", "shrui", "minui", "maxui", "extui"}
_INTEGER: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "divsi": _truncating_division,
    "remsi": lambda a, b: a - b * _truncating_division(a, b),
    "remui": operator.mod,
    "select": lambda condition, yes, no: yes if condition else no,
    **dict.fromkeys(["divui", "floordivsi"], operator.floordiv),
    **dict.fromkeys(["ceildivsi", "ceildivui"], lambda a, b: -(-a // b)),
    **dict.fromkeys(["shrsi", "shrui"], operator.rshift),
    **dict.fromkeys(["minsi", "minui"], min),
    **dict.fromkeys(["maxsi", "maxui"], max),
    **dict.fromkeys(["extsi", "extui", "trunci", "bitcast", "workload"], int),
}


def evaluate(root: Expr, leaves: Mapping[Expr, int]) -> int:
    """The value of an integer expression, such as a size, an offset or a workgroup count."""
    values: dict[Expr, int] = {}
    for node in nodes(root):
        args = [values[a] for a in node.args]
        if node.op in _UNSIGNED or str(node.attr).startswith("u"):
            args = [values[a] % (1 << dtypes.bits_of(a.dtype)) for a in node.args]
        if node in leaves:
            value = leaves[node]
        elif node.static is not None:
            value = node.static
        elif node.op == "cmpi":
            value = getattr(operator, str(node.attr)[-2:])(*args)
        elif node.op in _INTEGER and args:
            try:
                value = _INTEGER[node.op](*args)
            except (ZeroDivisionError, ValueError) as error:
                raise Unsupported(f"its sizes are undefined: {error}") from None
        else:
            raise Unsupported(f"its launch depends on `{node.op}`, known only when it runs")
        values[node] = dtypes.wrap(value, node.dtype)
    return values[root]
