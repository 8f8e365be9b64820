"""Dispatches that are written without IREE, for a GPU machine that lacks it.

Each takes two constants: its dynamic size, and the offset in bytes of its output.
"""

from tilefarm.codegen import attention as fused
from tilefarm.codegen import expr, indexing
from tilefarm.codegen.dispatch import Buffer, Dispatch, Launch, Store
from tilefarm.codegen.expr import Expr, apply, cast, const

_SIZE, _OFFSET = (cast("extui", Expr("constant", "i32", attr=i), "i64") for i in (0, 1))


def launch(size):
    return Launch((size, 8192), (size,))


class Writer:
    """Each letter names a loop. A size of `?` is the dynamic one."""

    def __init__(self, **sizes):
        dynamic, self.buffers = Expr("workload", "i64", [_SIZE], 0), []
        self.loops = {
            letter: expr.loop(i, dynamic if size == "?" else const(size))
            for i, (letter, size) in enumerate(sizes.items())
        }

    def _buffer(self, dims, dtype, offset):
        loops = [self.loops[letter] for letter in dims]
        shape = [loop.extent for loop in loops]
        self.buffers.append(Buffer(len(self.buffers), offset, expr.product(shape), dtype, 64))
        return len(self.buffers) - 1, indexing.flatten(loops, shape)

    def load(self, dims, dtype):
        buffer, index = self._buffer(dims, dtype, const(0))
        return Expr("load", dtype, [index], buffer)

    def dispatch(self, name, dims, *values):
        stores = tuple(Store(*self._buffer(dims, each.dtype, _OFFSET), each) for each in values)
        loops = tuple(self.loops[letter] for letter in dims)
        return Dispatch(f"by$hand_{name}", len(self.buffers), 2, tuple(self.buffers), loops, stores)


def matmul(m, n, k, dtype="f16", a="zmk", b="zkn", batch=2):
    """A batch of products, with a bias."""
    w = Writer(z=batch, m=m, n=n, k=k)
    left, right = (cast("extf", w.load(dims, dtype), "f32") for dims in (a, b))
    total = Expr("reduce", "f32", [w.loops["k"], left * right], "addf")
    return w.dispatch("matmul", "zmn", cast("truncf", total, dtype) + w.load("n", dtype))


def softmax(m, n):
    w = Writer(m=m, n=n, j=n)
    x, j = w.load("mn", "f32"), w.loops["j"]
    each = expr.substitute(x, {w.loops["n"]: j})
    largest = Expr("reduce", "f32", [j, each], "maxnumf")
    total = Expr("reduce", "f32", [j, apply("exp", each - largest)], "addf")
    return w.dispatch("softmax", "mn", apply("exp", x - largest) / total)


def attention(m, k, d, dtype="f16", mask=None, heads=2):
    """`mask` is the type of a mask that all heads share."""
    w = Writer(z=heads, m=m, n=d, k=k, d=d)
    query, key, value = (w.load(dims, dtype) for dims in ("zmd", "zkd", "zkn"))
    score = fused.logit(w.loops["d"], query, key, const(0.125, dtype))
    if mask == "i1":
        kept = cast("trunci", w.load("mk", "i8"), "i1")
        score += expr.select(kept, const(0, "f32"), float("-inf"))
    elif mask:
        score += cast("extf", w.load("mk", mask), "f32")
    total = fused.attend(w.loops["k"], score, value)
    return w.dispatch("attention", "zmn", cast("truncf", total, dtype))
