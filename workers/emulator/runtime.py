"""The compiled runtime.ll, with its globals as arrays. A process has one."""

import ctypes
import functools
import importlib.resources
import math
import mmap
import re
from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np

from tilefarm.codegen.llvm import backend
from tilefarm.codegen.targets import MAX_WORKGROUP_SIZE

STACK_BYTES = 256 << 10
_FAULTS = {
    1: "a misaligned access",
    2: "an access outside its buffers, or a write to an input",
    3: "an access outside shared memory, at byte {address}",
    4: "a race on byte {address} of shared memory",
    5: "threads stop at different barriers or shuffles",
    6: "more asynchronous copies under way than the emulator can hold",
}


class Runtime:
    """The code that switches between a kernel's threads and checks their accesses."""

    def __init__(self) -> None:
        text = importlib.resources.files(__package__).joinpath("runtime.ll").read_text()
        host = backend.machine(llvm.get_process_triple(), llvm.get_host_cpu_name())
        self.engine = backend.jit(str(backend.optimise(text, host)))
        for name in re.findall(r"^(?:define \w+ )?@(emu\.\w+)", text, re.M):
            llvm.add_symbol(name, self.address(name.removeprefix("emu.")))
        self.run_workgroup = ctypes.CFUNCTYPE(None)(self.address("run_workgroup"))
        self.reset_threads = ctypes.CFUNCTYPE(None)(self.address("reset_threads"))
        self.run_lanes = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2)(self.address("run_lanes"))
        self.stacks = np.frombuffer(mmap.mmap(-1, MAX_WORKGROUP_SIZE * STACK_BYTES), np.uint8)
        self.set("stacks", [self.stacks.ctypes.data])
        self.set("stack_bytes", [STACK_BYTES])
        self.logged, self._fault = self.words("logged", 1), self.words("fault", 4)
        self._grid, self._group = self.words("grid", 3), self.words("group", 3)

    def address(self, name: str) -> int:
        return int(self.engine.get_global_value_address(f"emu.{name}"))

    def words(self, name: str, count: int) -> ctypes.Array[ctypes.c_int64]:
        """A view of the global `emu.NAME`, as 64-bit words."""
        return (ctypes.c_int64 * count).from_address(self.address(name))

    def array(self, name: str, *shape: int) -> np.ndarray:
        return np.ctypeslib.as_array(self.words(name, math.prod(shape))).reshape(shape)

    def set(self, name: str, values: Sequence[int]) -> None:
        self.words(name, len(values))[:] = list(values)

    def place(self, group: int) -> None:
        """Make this workgroup of the grid the one that runs."""
        x, y, _ = self._grid
        self._group[:] = [group % x, group // x % y, group // x // y]

    def fault(self) -> tuple[str, int, int] | None:
        """What went wrong, if anything did, with the line and the thread."""
        kind, line, address, thread = self._fault
        return (_FAULTS[kind].format(address=address), line, thread) if kind else None


shared_runtime = functools.cache(Runtime)
