"""Runs a GPU kernel's workgroups on the host, one at a time, and reports what a GPU would punish.

It finds accesses out of bounds or misaligned, writes to inputs, races on shared memory, and threads
that disagree about a barrier or a shuffle. It does not find races on global memory.
"""

import ctypes
import functools
import importlib.resources
import math
import mmap
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import llvmlite.binding as llvm
import numpy as np

from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.llvm import backend
from tilefarm.codegen.targets import MAX_WORKGROUP_SIZE
from tilefarm.workers.case import WrongResult
from tilefarm.workers.emulator.translate import NotEmulated, translate

STACK_BYTES = 256 << 10
MAX_REGIONS, MAX_ARGUMENTS = 64, 128  # as in runtime.ll
_FAULTS = {
    1: "a misaligned access",
    2: "an access outside its buffers, or a write to an input",
    3: "an access outside shared memory, at byte {address}",
    4: "a race on byte {address} of shared memory",
    5: "threads stop at different barriers or shuffles",
    6: "more asynchronous copies under way than the emulator can hold",
}


class Fault(WrongResult):
    """The kernel does something that is wrong on a GPU."""


@dataclass(frozen=True)
class Span:
    """Host memory that stands for a buffer."""

    address: int
    size: int
    writable: bool


class _Runtime:
    def __init__(self) -> None:
        text = importlib.resources.files(__package__).joinpath("runtime.ll").read_text()
        host = backend.machine(llvm.get_process_triple(), llvm.get_host_cpu_name())
        self.engine = backend.jit(str(backend.optimise(text, host)))
        for name in re.findall(r"^(?:define \w+ )?@(emu\.\w+)", text, re.M):
            llvm.add_symbol(name, self.address(name.removeprefix("emu.")))
        self.run_workgroup = ctypes.CFUNCTYPE(None)(self.address("run_workgroup"))
        self.stacks = np.frombuffer(mmap.mmap(-1, MAX_WORKGROUP_SIZE * STACK_BYTES), np.uint8)
        self.set("stacks", [self.stacks.ctypes.data])
        self.set("stack_bytes", [STACK_BYTES])

    def address(self, name: str) -> int:
        return int(self.engine.get_global_value_address(f"emu.{name}"))

    def words(self, name: str, count: int) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * count).from_address(self.address(name))

    def set(self, name: str, values: Sequence[int]) -> None:
        self.words(name, len(values))[:] = list(values)


_runtime = functools.cache(_Runtime)


class Emulator:
    def __init__(self, llvm_ir: str, subgroup_size: int, symbol: str = "") -> None:
        self.runtime, self.subgroup_size = _runtime(), subgroup_size
        self.translation = translate(llvm_ir, self.runtime.address("shared"), symbol)
        self._engine = backend.jit(self.translation.text, level=0)

    @classmethod
    def of(cls, kernel: Kernel) -> Self:
        return cls(kernel.llvm, kernel.geometry.subgroup_size or 1, kernel.symbol)

    def launch(
        self,
        grid: Sequence[int],
        size: Sequence[int],
        arguments: Sequence[int],
        spans: Sequence[Span],
        workgroups: Iterable[int] | None = None,
        dynamic_shared_bytes: int = 0,
        log: np.ndarray | None = None,
    ) -> int:
        """Run `workgroups`, or all. Pointers are host addresses. Returns the number of accesses.

        The rows of `log` receive the first subgroup's accesses; see `emu.log` in runtime.ll.
        """
        if len(spans) > MAX_REGIONS or len(arguments) > MAX_ARGUMENTS:
            raise NotEmulated("the kernel has too many arguments")
        bounds = [n for s in spans for n in (s.address, s.address + s.size, s.writable)]
        settings = {
            "entry": [self._engine.get_function_address("emu.kernel")],
            "args": [ctypes.c_int64(word).value for word in arguments],
            "grid": grid,
            "size": size,
            "threads": [math.prod(size)],
            "wave": [self.subgroup_size],
            "regions": [*bounds, 0],
            "shared_bytes": [self.translation.shared_bytes + dynamic_shared_bytes],
            "accesses": [0],
            "fault": [0],
            "log": [0 if log is None else log.ctypes.data],
            "log_room": [0 if log is None else len(log)],
            "logged": [0],
        }
        for name, values in settings.items():
            self.runtime.set(name, values)
        position, fault = self.runtime.words("group", 3), self.runtime.words("fault", 4)
        for group in range(math.prod(grid)) if workgroups is None else workgroups:
            position[:] = [group % grid[0], group // grid[0] % grid[1], group // grid[0] // grid[1]]
            self.runtime.run_workgroup()
            if fault[0]:
                kind, line, address, thread = fault
                where = self.translation.lines[abs(line)].strip()[:160] or "the kernel's end"
                what = _FAULTS[kind].format(address=address)
                raise Fault(f"{what}, in thread {thread} of workgroup {group}: {where}")
        return self.runtime.words("accesses", 1)[0]
