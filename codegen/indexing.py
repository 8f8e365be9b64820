"""What can be known of an address without running it: strides and alignment.

An address is read as a polynomial. Its variables are the nodes that are not sums or products.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilefarm.codegen.expr import Expr, apply, const, product

# Each term's variables, sorted, and its coefficient.
Polynomial = dict[tuple[Expr, ...], int]
Indices = tuple[Expr, ...]


@dataclass(frozen=True)
class Tensor:
    """A tensor as its shape, and a function that gives the expression of any one element."""

    shape: Sequence[Expr]
    at: Callable[[Indices], Expr]


def _polynomial(node: Expr) -> Polynomial:
    """An address with its sums and products multiplied out."""
    if node.static is not None:
        return {(): node.static} if node.static else {}
    if node.op not in ("addi", "subi", "muli"):
        return {(node,): 1}
    left, right = map(_polynomial, node.args)
    total: Counter[tuple[Expr, ...]] = Counter()
    if node.op == "muli":
        for a, x in left.items():
            for b, y in right.items():
                total[tuple(sorted(a + b, key=lambda v: v.digest))] += x * y
    else:
        total.update(left)
        (total.update if node.op == "addi" else total.subtract)(right)
    return {term: factor for term, factor in total.items() if factor}


def _expression(polynomial: Polynomial) -> Expr:
    order = sorted(polynomial, key=lambda term: [v.digest for v in term])
    terms = [product(term) * polynomial[term] for term in order]
    return sum(terms[1:], terms[0]) if terms else const(0)


def simplify(index: Expr) -> Expr:
    """The same address in normal form, with the terms that cancel removed."""
    return _expression(_polynomial(index))


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The position of an element in row-major order."""
    flat = const(0)
    for index, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index
    return simplify(flat)


def unflatten(flat: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The inverse of `flatten`.

    A remainder is written as `x - q * n`, so that the quotients cancel wherever the indices are
    flattened again, and the address stays contiguous.
    """
    indices = []
    for position in reversed(range(1, len(shape))):
        leading = all(extent.static == 1 for extent in shape[:position])
        quotient = const(0) if leading else apply("divui", flat, shape[position])
        indices.append(simplify(flat - quotient * shape[position]))
        flat = quotient
    return [flat, *reversed(indices)][: len(shape)]


def stride(index: Expr, loop: Expr) -> int | None:
    """How far `index` moves per step of `loop`, or None if that is not a fixed number."""
    moving = {t: c for t, c in _polynomial(index).items() if any(loop in v.loops for v in t)}
    return moving.get((loop,), 0) if set(moving) <= {(loop,)} else None


def divisor(value: Expr, multiples: Mapping[Expr, int] | None = None) -> int:
    """A number that always divides `value`, given what divides some variables. 0 divides 0."""
    known = multiples or {}
    terms = _polynomial(value).items()
    return math.gcd(*(c * math.prod(known.get(v, 1) for v in term) for term, c in terms))
