"""Recognises a plain matmul: one that a vendor's BLAS computes in a single call."""

from dataclasses import dataclass

from tilefarm.codegen import expr, indexing
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.expr import Expr, const
from tilefarm.codegen.native import structure

# For each type of the operands, the types of the result that the libraries offer.
_RESULTS = {"f16": ("f16", "f32"), "bf16": ("bf16", "f32"), "f32": ("f32",)}


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in one of a dispatch's buffers. All figures count elements."""

    buffer: int
    dtype: str
    start: int
    rows: int
    columns: int
    row_major: bool
    leading: int  # from one row to the next, or from one column to the next
    batch_stride: int


@dataclass(frozen=True)
class Gemm:
    """`d = a @ b`, plus `c` or a `bias` for each column, `batch` times."""

    batch: int
    a: Matrix
    b: Matrix
    d: Matrix
    c: Matrix | None = None
    bias: Matrix | None = None


def recognise(dispatch: Dispatch, launch: Launch) -> Gemm | None:
    """The dispatch at this launch as one call of a BLAS.

    That is None if the dispatch does anything more, or if its addresses are not those of matrices.
    """
    shape = structure.contraction(dispatch) if len(dispatch.stores) == 1 else None
    if shape is None or len(shape.batch) > 1:
        return None
    (store,), (batch,) = dispatch.stores, shape.batch or (structure.SECOND_UNIT,)
    value = _uncast(store.value)
    terms = [_uncast(term) for term in value.args] if value.op == "addf" else [value]
    added = [term for term in terms if term != shape.total]
    a, b, result = _uncast(shape.a), _uncast(shape.b), store.value.dtype
    if len(added) != len(terms) - 1 or any(node.op != "load" for node in (a, b, *added)):
        return None
    if a.dtype != b.dtype or result not in _RESULTS.get(a.dtype, ()):
        return None

    def matrix(buffer: int, index: Expr, down: Expr, across: Expr) -> Matrix | None:
        return _matrix(dispatch, launch, buffer, index, (batch, down, across))

    left = matrix(a.number, a.args[0], shape.m, shape.k)
    right = matrix(b.number, b.args[0], shape.k, shape.n)
    out = matrix(store.buffer, store.index, shape.m, shape.n)
    if not (left and right and out and out.row_major and (count := launch.value(batch.extent))):
        return None
    if not added:
        return Gemm(count, left, right, out)
    is_bias = added[0].loops == {shape.n}
    down = structure.UNIT if is_bias else shape.m
    addend = matrix(added[0].number, added[0].args[0], down, shape.n)
    if not addend or not addend.row_major or addend.dtype != result:
        return None
    return Gemm(count, left, right, out, **{"bias" if is_bias else "c": addend})


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if node.op in ("extf", "truncf") else node


def _matrix(
    dispatch: Dispatch, launch: Launch, buffer: int, index: Expr, loops: tuple[Expr, Expr, Expr]
) -> Matrix | None:
    """The matrix that `index` walks through, if it is one.

    `loops` run over the batch, the rows and the columns.
    """

    def settled(node: Expr) -> Expr:
        return expr.rewrite(node, lambda n: const(launch.value(n), n.dtype) if n.uniform else n)

    if index.reads or not index.loops <= set(loops):
        return None
    index, loops_here = settled(index), [settled(loop) for loop in loops]
    batch_stride, down, across = (indexing.stride(index, loop) for loop in loops_here)
    if batch_stride is None or down is None or across is None or batch_stride < 0:
        return None
    rows, columns = (launch.value(loop.extent) for loop in loops[1:])
    start = expr.evaluate(index, dict.fromkeys(loops_here, 0))
    dtype = dispatch.buffers[buffer].dtype
    # The step along a dimension of one element is never taken, so it may be any.
    for row_major, (inner, step), (outer, leading) in (
        (True, (columns, across), (rows, down)),
        (False, (rows, down), (columns, across)),
    ):
        leading = inner if outer == 1 else leading
        if rows and columns and (step == 1 or inner == 1) and leading >= inner:
            return Matrix(buffer, dtype, start, rows, columns, row_major, leading, batch_stride)
    return None
