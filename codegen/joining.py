"""Makes one loop of several of a dispatch's parallel loops."""

from collections.abc import Sequence
from dataclasses import replace

from tilefarm.codegen import expr, indexing
from tilefarm.codegen.dispatch import Dispatch, Store
from tilefarm.codegen.expr import Expr


def join_loops(dispatch: Dispatch, group: Sequence[Expr], flat: Expr) -> Dispatch:
    """The loop `flat` runs over all of `group` in row-major order, in the place of its last."""
    extents = [loop.extent for loop in group]
    parts = dict(zip(group, indexing.unflatten(flat, extents), strict=True))

    def rule(node: Expr) -> Expr:
        if node.op == "load":
            return Expr("load", node.dtype, [indexing.simplify(node.args[0])], node.attr)
        return parts.get(node, node)

    stores = tuple(
        Store(s.buffer, indexing.simplify(expr.rewrite(s.index, rule)), expr.rewrite(s.value, rule))
        for s in dispatch.stores
    )
    kept = (loop for loop in dispatch.loops if loop not in group[:-1])
    loops = tuple(flat if loop == group[-1] else loop for loop in kept)
    return replace(dispatch, loops=loops, stores=stores)
