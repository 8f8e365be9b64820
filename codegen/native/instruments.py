"""The kernels that a GPU's timer needs: one that does nothing, and one that empties the caches."""

import functools

from tilefarm.codegen.expr import const
from tilefarm.codegen.kernel import Geometry, Kernel
from tilefarm.codegen.llvm.builder import Builder
from tilefarm.codegen.llvm.lowerings import BUILDERS
from tilefarm.codegen.llvm.values import I32, shaped
from tilefarm.codegen.targets import Target

EMPTY, FLUSH = "tilefarm_empty", "tilefarm_flush"
_THREADS, _LOADS, _WORDS = 256, 4, 4
FLUSH_STEP_BYTES = _THREADS * _LOADS * _WORDS * 4  # what one workgroup reads


def fixed_launch(target: Target, symbol: str, bindings: int, threads: int, groups: int) -> Builder:
    """The builder of a kernel that belongs to no dispatch, and is always launched alike."""
    subgroup = target.subgroup_size if target.is_gpu else None
    geometry = Geometry((threads, 1, 1), subgroup, (const(groups), const(1), const(1)))
    return BUILDERS[target.kind](target, symbol, bindings, 0, geometry)


def empty(target: Target) -> Kernel:
    """A kernel that takes one pointer and returns at once, in one subgroup."""
    return fixed_launch(target, EMPTY, 1, target.subgroup_size, 1).compile()


def flush(target: Target, size: int) -> Kernel:
    """A kernel that reads `size` bytes of zeros. It leaves no line to be written back."""
    b = fixed_launch(target, FLUSH, 1, _THREADS, size // FLUSH_STEP_BYTES)
    kind, first = shaped(I32, _WORDS), b.group() * (_THREADS * _LOADS) + b.thread()
    places = [b.offset(b.bindings[0], kind, first + i * _THREADS) for i in range(_LOADS)]
    words = [word for place in places for word in b.lanes(b.load(place, kind, 16))]
    seen = functools.reduce(b.code.or_, words)
    # The store never happens. It keeps the compilers from dropping the loads.
    b.when(b.index(seen) > 0, lambda: b.store(places[0], seen, 4))
    return b.compile()
