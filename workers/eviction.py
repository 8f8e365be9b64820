"""Times a CPU kernel as it runs in a large model: with its weights in memory, and the rest warm."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from tilefarm.codegen.llvm import backend
from tilefarm.codegen.llvm.cpu import LINE_BYTES
from tilefarm.codegen.llvm.function import Function
from tilefarm.codegen.llvm.values import I8, I64, VOID
from tilefarm.workers import stopwatch


@functools.cache
def _evictor() -> tuple[object, Callable[[int, int], None]]:
    """Machine code that takes a range out of every cache. It does nothing without `clflushopt`."""
    f = Function("evict", [ir.PointerType(), I64])
    start, size = f.function.args
    if llvm.get_host_cpu_features().get("clflushopt"):
        flush = functools.partial(f.call, "llvm.x86.clflushopt", VOID)
        f.each(0, f.index(size), LINE_BYTES, lambda i: flush(f.offset(start, I8, i)))
        f.code.fence("seq_cst")
    return backend.procedure(f.finish(), "evict", ctypes.c_void_p, ctypes.c_int64)


def timed(launch: Callable[[int], None], launches: int, weights: Sequence[np.ndarray]) -> float:
    """The microseconds per launch. Before each, and off the clock, `weights` leave the caches."""
    evict, total = _evictor()[1], 0.0
    for _ in range(launches):
        for array in weights:
            evict(array.ctypes.data, array.nbytes)
        total += stopwatch.elapsed_us(functools.partial(launch, 1))
    return total / launches
