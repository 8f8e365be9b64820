"""The AMD lowering: LLVM IR to an object, and the object to an HSACO."""

import subprocess
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import msgpack

from tilefarm.codegen.domain import Choices
from tilefarm.codegen.iree.tools import tool
from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.codegen.llvm import backend
from tilefarm.codegen.llvm.gpu import SHARED, GpuBuilder
from tilefarm.codegen.llvm.values import I1, I32, VOID, Index, Value, literal, raw
from tilefarm.codegen.targets import Target

CODE_OBJECT_VERSION = 500  # LLVM's default, 600, needs ROCm 6.3 or later.
# The DPP controls that swap lanes at each distance: two permutations of four lanes; a mirror of
# eight, then one of four; and a rotation of sixteen by half.
_DPP = {1: [0xB1], 2: [0x4E], 4: [0x141, 0x1B], 8: [0x128]}
PRELOADING_CHIPS = ("gfx942", "gfx950")
_MOST_LOADS, _MOST_SHARED = 63, 15  # The largest counts of `s_waitcnt`, which wait for nothing.


def metadata(code: bytes, symbol: str = "") -> dict[str, Any]:
    """What the note of an object or an HSACO says of the kernel `symbol`, or else of the first."""
    name = code.index(b"AMDGPU\0\0")
    length = int.from_bytes(code[name - 8 : name - 4], "little")
    for kernel in msgpack.unpackb(code[name + 8 : name + 8 + length])["amdhsa.kernels"]:
        if symbol in ("", kernel[".name"]):
            return dict(kernel)
    raise CompileError(f"{symbol} is not a kernel")


def resources_of(code: bytes, symbol: str = "") -> dict[str, int]:
    """The registers, shared memory and spills of a kernel in an object or an HSACO."""
    kernel = metadata(code, symbol)
    return {
        "registers": kernel[".vgpr_count"],
        "shared_bytes": kernel[".group_segment_fixed_size"],
        "spill_bytes": 4 * kernel[".vgpr_spill_count"],
    }


def link(code: bytes) -> bytes:
    """Link an object into an HSACO, which is what HIP loads."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.o").write_bytes(code)
        options = ["-flavor", "gnu", "-shared", "--no-undefined", "k.o", "-o", "k.hsaco"]
        done = subprocess.run(
            [tool("iree-lld"), *options], cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            raise CompileError(done.stderr.strip())
        return Path(folder, "k.hsaco").read_bytes()


def assemble(text: str, target: Target, level: int = 2) -> tuple[bytes, str, str]:
    """As `backend.emit`, with an HSACO in place of the object."""
    if "amdhsa_code_object_version" not in text:
        flag = f'!{{i32 1, !"amdhsa_code_object_version", i32 {CODE_OBJECT_VERSION}}}'
        text += f"\n!llvm.module.flags = !{{!2000000000}}\n!2000000000 = {flag}"
    code, optimised, asm = backend.emit(text, backend.machine_for(target), level)
    return link(code), optimised, asm


def _reads_shared_memory(step: Value) -> bool:
    spaces = (getattr(operand.type, "addrspace", None) for operand in step.operands)
    return step.opname in ("load", "call") and SHARED in spaces


class AmdgpuBuilder(GpuBuilder):
    """Writes a kernel for an AMD GPU, and compiles it to an HSACO."""

    thread_intrinsic = "llvm.amdgcn.workitem.id.x"
    group_intrinsic = "llvm.amdgcn.workgroup.id.x"

    @classmethod
    def tunables(cls, target: Target) -> Choices:
        choices: Choices = {"waves_per_eu": (0, 1, 2, 4)}  # at least; 0 leaves it to LLVM
        return {**choices, "preload": (False, True)} if target.chip in PRELOADING_CHIPS else choices

    def barrier(self) -> None:
        # The bare barrier does not wait for earlier stores. The fences add the s_waitcnt.
        self.code.fence("release", "workgroup")
        self.call("llvm.amdgcn.s.barrier", VOID)
        self.code.fence("acquire", "workgroup")

    def first_in_subgroup(self) -> Index:
        """The number of this subgroup's first thread, in a scalar register."""
        first = self.code.trunc(raw(self.thread() - self.thread() % self.target.subgroup_size), I32)
        return self.index(self.call("llvm.amdgcn.readfirstlane.i32", I32, first))

    def load_direct(self, target: Value, source: Value) -> None:
        """Start copying each lane's 16 bytes at `source` to shared memory, where they lie in the
        order of the lanes from `target`. That must be the same in every lane."""
        size, offset, cache_policy = (literal(I32, n) for n in (16, 0, 0))
        operands = (source, target, size, offset, cache_policy)
        self._direct_loads.append(self.call("llvm.amdgcn.global.load.lds", VOID, *operands))

    def await_loads(self, newest: int) -> None:
        """Wait for all of this subgroup's loads from global memory but the `newest`."""
        self._wait(min(newest, _MOST_LOADS), _MOST_SHARED)

    def barrier_with_loads_under_way(self) -> None:
        """As `barrier`, whose fences would wait for every direct load."""
        self.code.fence("release", "wavefront")  # These only keep LLVM from moving accesses.
        self._wait(_MOST_LOADS, 0)
        self.call("llvm.amdgcn.s.barrier", VOID)
        self.code.fence("acquire", "wavefront")

    def _wait(self, loads: int, shared: int) -> None:
        """`s_waitcnt`, as CDNA encodes it: the count of loads is split over two fields."""
        no_exports = 7 << 4
        counts = loads % 16 | no_exports | shared << 8 | loads // 16 << 14
        self.call("llvm.amdgcn.s.waitcnt", VOID, literal(I32, counts))

    @cached_property
    def _direct_loads(self) -> list[Value]:
        return []

    def finish(self) -> str:
        # Unless it is told that they cannot meet, LLVM makes each read of shared memory wait for
        # every direct load. The kernel's own waits are in their place.
        if self._direct_loads:
            domain = self.module.add_metadata(["direct loads"])
            scopes = self.module.add_metadata([self.module.add_metadata(["under way", domain])])
            others = self.module.add_metadata([self.module.add_metadata(["landed", domain])])
            for step in (step for block in self.function.blocks for step in block.instructions):
                if any(step is load for load in self._direct_loads):
                    step.set_metadata("alias.scope", scopes)
                elif _reads_shared_memory(step):
                    step.set_metadata("alias.scope", others)
                    step.set_metadata("noalias", scopes)
        return super().finish()

    def swap_word(self, word: Value, distance: int, dpp: bool) -> Value:
        if dpp and distance in _DPP:
            every_row_and_bank, zero_if_missing = [literal(I32, 0xF)] * 2, literal(I1, 1)
            for control in _DPP[distance]:
                operands = (word, word, literal(I32, control), *every_row_and_bank, zero_if_missing)
                word = self.call("llvm.amdgcn.update.dpp.i32", I32, *operands)
            return word
        lane = self.thread() % self.target.subgroup_size
        address = self.code.trunc(raw((lane ^ distance) * 4), I32)
        return self.call("llvm.amdgcn.ds.bpermute", I32, address, word)

    def compile(self) -> Kernel:
        self.function.calling_convention = "amdgpu_kernel"
        sizes = f"{self.threads},{self.threads}"
        self.function.attributes.add(f'"amdgpu-flat-work-group-size"="{sizes}"')
        if least := self.config.get("waves_per_eu"):
            self.function.attributes.add(f'"amdgpu-waves-per-eu"="{least}"')
        if self.config.get("preload"):
            for argument in self.function.args:
                argument.add_attribute("inreg")  # The hardware puts as many as fit into registers.
        binary, text, asm = assemble(self.finish(), self.target)
        resources = resources_of(binary)
        return Kernel("native", self.symbol, self.geometry, binary, text, asm, resources=resources)
