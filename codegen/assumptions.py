"""What IREE guarantees of a number, read from the text of its `util.assume.int` ops.

Nothing here needs IREE, so a stored dispatch can be held to its source on any machine.
"""

import math
import re
from dataclasses import dataclass, replace

from tilefarm.codegen import dtypes
from tilefarm.codegen.dispatch import Buffer, Dispatch
from tilefarm.codegen.expr import Expr, apply, compare, nodes

_NAME = r"%\w+(?:#\d+)?"
_ASSUME = re.compile(r"util\.assume\.int([^:]*):")
_CONSTANT = re.compile(r"(%\w+) = hal\.interface\.constant\.load .*ordinal\((\d+)\)")
_ARITHMETIC = re.compile(r"(%\w+) = arith\.(.*)")


@dataclass(frozen=True)
class Assumption:
    """What holds of a number in one of the calls of a function."""

    umin: int = 0
    umax: int = 2**64 - 1
    udiv: int = 1

    @property
    def divisor(self) -> int:
        """A number that divides every value that is allowed. 0 divides 0."""
        return self.umin if self.umin == self.umax else self.udiv

    def holds(self, value: Expr) -> Expr:
        """The condition that `value` is allowed."""
        inside = apply("andi", compare("uge", value, self.umin), compare("ule", value, self.umax))
        return apply("andi", inside, compare("eq", apply("remui", value, max(1, self.udiv)), 0))


def read(text: str) -> list[Assumption]:
    """The assumptions about one number, one for each call, from MLIR's `<umin = 0, udiv = 4>`."""
    entries = (re.findall(r"(umin|umax|udiv) = (\d+)", e) for e in re.findall(r"<([^<>]*)>", text))
    found = [Assumption(**{name: int(value) for name, value in entry}) for entry in entries]
    return found or [Assumption()]


def divisor(text: str) -> int:
    """What divides the number in every call."""
    return math.gcd(*(assumption.divisor for assumption in read(text)))


def alignment(base: int, offset_divisor: int, dtype: str) -> int:
    """The alignment of a buffer's first element, in bytes.

    `base` is that of its binding. IREE never cuts a binding inside an element.
    """
    return max(math.gcd(base, offset_divisor), min(base, dtypes.size_of(dtype)))


def realigned(dispatch: Dispatch, source: str) -> Dispatch:
    """The dispatch, with no more alignment than the executable in `source` guarantees.

    Files of the first release give a buffer at a dynamic offset the alignment of its binding.
    """
    divisors = _divisors(source)

    def corrected(buffer: Buffer) -> Buffer:
        if buffer.offset.static is not None:
            return buffer
        ordinals = frozenset(n.number for n in nodes(buffer.offset) if n.op == "constant")
        known = alignment(buffer.alignment, divisors.get(ordinals, 1), buffer.dtype)
        return replace(buffer, alignment=known)

    return replace(dispatch, buffers=tuple(map(corrected, dispatch.buffers)))


def _divisors(source: str) -> dict[frozenset[int], int]:
    """What divides each number that IREE describes, by the launch's constants that make it up."""
    ordinals = {name: frozenset([int(number)]) for name, number in _CONSTANT.findall(source)}
    for name, operands in _ARITHMETIC.findall(source):
        parts = (ordinals.get(operand, ()) for operand in re.findall(_NAME, operands))
        ordinals[name] = frozenset().union(*parts)
    found: dict[frozenset[int], int] = {}
    for operands in _ASSUME.findall(source):
        for operand, text in re.findall(rf"({_NAME})([^%]*)", operands):
            key = ordinals.get(operand, frozenset())
            found[key] = math.gcd(found.get(key, 0), divisor(text))
    return found
