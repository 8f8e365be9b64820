"""Two kernels that IREE made for a real model, as they were dumped, made ready to run.

Inside a model they also receive buffer offsets, so their constants are in other places.
"""

import dataclasses

from tilefarm.codegen import expr
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.expr import Expr, const
from tilefarm.codegen.kernel import Geometry, Kernel
from tilefarm.codegen.llvm import backend, nvptx

WORKLOAD = Expr("workload", "i64", attr=0)


def _moved(dispatch: Dispatch, launch: Launch, places: list[int]) -> tuple[Dispatch, Launch]:
    """Constant `i` goes to `places[i]`. The others are offsets, and zero."""
    moves = {
        Expr("constant", "i32", attr=i): Expr("constant", "i32", attr=n)
        for i, n in enumerate(places)
    }

    def move(item: object) -> object:
        if isinstance(item, Expr):
            return expr.substitute(item, moves)
        if isinstance(item, tuple):
            return tuple(map(move, item))
        if dataclasses.is_dataclass(item):
            return dataclasses.replace(
                item, **{f.name: move(getattr(item, f.name)) for f in dataclasses.fields(item)}
            )
        return item

    given = dict(zip(places, launch.constants, strict=True))
    constants = tuple(given.get(i, 0) for i in range(max(places) + 1))
    return dataclasses.replace(move(dispatch), constants=len(constants)), Launch(
        constants, launch.workload
    )


def _kernel(ptx: str, llvm: str, chip: str, threads: int, count: Expr, shared: int) -> Kernel:
    symbol = ptx.partition(".entry ")[2].partition("(")[0]
    cubin, resources = nvptx.assemble(ptx.encode(), chip)
    geometry = Geometry((threads, 1, 1), 32, (count, const(1), const(1)))
    return Kernel("iree", symbol, geometry, ptx.encode(), llvm, ptx, cubin, shared, resources)


def linear(
    text: str, chip: str, dispatch: Dispatch, launch: Launch
) -> tuple[Kernel, Dispatch, Launch]:
    """From a fragment of LLVM IR: 896 threads for each output."""
    llvm = (
        "@__dynamic_shared_memory__ = external addrspace(3) global [0 x i8], align 16\n"
        f'{text}\nattributes #6 = {{ "nvvm.maxntid"="896" }}'
    )
    machine = backend.machine("nvptx64-nvidia-cuda", chip)
    ptx = machine.emit_assembly(backend.parse(llvm, machine))
    return _kernel(ptx, llvm, chip, 896, WORKLOAD * 3584, 112), *_moved(dispatch, launch, [4, 5])


def flat_index(
    text: str, chip: str, dispatch: Dispatch, launch: Launch
) -> tuple[Kernel, Dispatch, Launch]:
    """From PTX with no header: 32 threads, one element each."""
    ptx = f".version 8.0\n.target sm_80\n.address_size 64\n{text}\n"
    kernel = _kernel(ptx, "", chip, 32, expr.ceil_div(WORKLOAD, 32), 0)
    return kernel, *_moved(dispatch, launch, [4, 5, 6, 7, 8, 9, 2, 3])
