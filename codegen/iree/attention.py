"""Reads `iree_linalg_ext.attention`."""

import math
from collections.abc import Callable

from iree.compiler import ir

from tilefarm.codegen import attention, dtypes, expr, indexing
from tilefarm.codegen.expr import Expr, Unsupported, cast, const
from tilefarm.codegen.indexing import Indices, Tensor
from tilefarm.codegen.iree.scalars import MlirValue, Op, Scalars, children

NAME = "iree_linalg_ext.attention"
# Any other attribute may change what the op computes.
_UNDERSTOOD = {"indexing_maps", "decomposition_config", "operandSegmentSizes"}


def read(
    op: Op, tensors: Callable[[MlirValue], Tensor], new_loop: Callable[[Expr], Expr]
) -> Tensor:
    """The op's result. `tensors` reads an operand, and `new_loop` makes a loop of some extent."""
    maps = [list(entry.value.results) for entry in op.attributes["indexing_maps"]]
    if not all(isinstance(tree, ir.AffineDimExpr) for trees in maps for tree in trees):
        raise Unsupported("an index map of its attention is not a permutation")
    if odd := sorted(set(op.attributes) - _UNDERSTOOD):
        raise Unsupported(f"attention with `{odd[0]}` is not supported")
    dims = [[tree.position for tree in trees] for trees in maps]
    *inputs, output = operands = [tensors(operand) for operand in op.operands]
    extents = {
        dim: size
        for places, operand in zip(dims, operands, strict=True)
        for dim, size in zip(places, operand.shape, strict=True)
    }
    # The dimensions of a head, and those of the keys, each become one loop.
    groups = [[dim for dim in dims[i] if dim not in dims[-1]] for i in (0, 2)]
    depth, keys = (new_loop(expr.product(extents[d] for d in group)) for group in groups)
    inner: dict[int, Expr] = {}
    for group, loop in zip(groups, (depth, keys), strict=True):
        inner |= zip(group, indexing.unflatten(loop, [extents[d] for d in group]), strict=True)

    def at(indices: Indices) -> Expr:
        given = dict(zip(dims[-1], indices, strict=True)) | inner
        query, key, value, scale, *masks = (
            operand.at(tuple(given[dim] for dim in places))
            for operand, places in zip(inputs, dims, strict=False)
        )
        if not all(dtypes.is_float(each.dtype) for each in (query, key, value)):
            raise Unsupported("attention over integers is not supported")
        score = _modified(op, attention.logit(depth, query, key, scale))
        total = attention.attend(keys, sum(map(_added, masks), score), value)
        return cast("truncf", total, str(op.results[0].type.element_type))

    return Tensor(output.shape, at)


def _modified(op: Op, logit: Expr) -> Expr:
    """The logit after the op's region. IREE's softmax is in base 2, and its region receives and
    yields scores in that base."""
    (argument,) = op.regions[0].blocks[0].arguments
    yielded = list(children(op))[-1].operands[0]
    if yielded == argument:
        return logit
    if str(argument.type) != "f32" or "decomposition_config" in op.attributes:
        raise Unsupported("its attention changes scores whose type or base is not the usual one")
    return Scalars({argument: logit * math.log2(math.e)})(yielded) * math.log(2)


def _added(mask: Expr) -> Expr:
    """What a mask adds to the score. The lowest bit of an integer says whether a key counts."""
    if dtypes.is_float(mask.dtype):
        return cast("extf", mask, "f32")
    return expr.select(cast("trunci", mask, "i1"), const(0, "f32"), -math.inf)
