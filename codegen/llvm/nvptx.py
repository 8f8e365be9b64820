"""The NVIDIA lowering: LLVM IR to PTX, and PTX to a cubin."""

import re

from tilefarm.codegen.domain import Choices
from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.codegen.llvm import backend
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import I32, VOID, Index, Value, literal, raw
from tilefarm.codegen.targets import STATIC_SHARED_BYTES, Target


def symbol_of(name: str) -> str:
    """The name under which IREE's CUDA runtime looks up an export."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def resources_of(log: str, symbol: str = "") -> dict[str, int]:
    """Read the log of ptxas: the part about `symbol`, or else the most that any kernel takes."""
    parts = log.split("Compiling entry function ")
    log = next((part for part in parts if part.startswith(f"'{symbol}'")), log)
    patterns = {
        "registers": r"(\d+) registers",
        "shared_bytes": r"(\d+) bytes smem",
        "spill_bytes": r"(\d+) bytes spill stores",
    }
    return {k: max(map(int, re.findall(p, log)), default=0) for k, p in patterns.items()}


def assemble(ptx: bytes, chip: str, symbol: str = "") -> tuple[bytes, dict[str, int]]:
    """A cubin and its resources. nvJitLink holds ptxas, and needs no driver."""
    from cuda.bindings import nvjitlink

    options = [f"-arch={chip}", "-Xptxas=-v", "-no-cache"]
    link = nvjitlink.create(len(options), options)

    def fetch(what: str) -> bytes:
        data = bytearray(getattr(nvjitlink, f"get_{what}_size")(link))
        getattr(nvjitlink, f"get_{what}")(link, data)
        return bytes(data)

    try:
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(link)
        cubin, log = fetch("linked_cubin"), fetch("info_log").decode()
    except nvjitlink.nvJitLinkError as error:
        raise CompileError(fetch("error_log").decode().strip("\0\n") or str(error)) from None
    finally:
        nvjitlink.destroy(link)
    return cubin, resources_of(log, symbol)


class NvptxBuilder(GpuBuilder):
    thread_intrinsic = "llvm.nvvm.read.ptx.sreg.tid.x"
    group_intrinsic = "llvm.nvvm.read.ptx.sreg.ctaid.x"

    @classmethod
    def tunables(cls, target: Target) -> Choices:
        return {"max_registers": (0, 64, 128, 168)}  # 0 leaves the choice to ptxas.

    @property
    def dynamic_shared_bytes(self) -> int:
        return self.scratch_bytes if self.scratch_bytes > STATIC_SHARED_BYTES else 0

    def copy_async(self, target: Value, source: Value, size: Index) -> None:
        """Start filling 16 bytes of shared memory: `size` bytes from `source`, and then zeros."""
        count = self.code.trunc(raw(size), I32)
        self.call("llvm.nvvm.cp.async.cg.shared.global.16.s", VOID, target, source, count)

    def commit_copies(self) -> None:
        """Make a group of this thread's copies since the last call."""
        self.call("llvm.nvvm.cp.async.commit.group", VOID)

    def await_copies(self, newest: int) -> None:
        """Wait for all of this thread's groups but the `newest`."""
        self.call("llvm.nvvm.cp.async.wait.group", VOID, literal(I32, newest))

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, literal(I32, 0))

    def swap_word(self, word: Value, distance: int, dpp: bool) -> Value:
        everyone, xor, last_lane = (literal(I32, n) for n in (-1, distance, 31))
        return self.call("llvm.nvvm.shfl.sync.bfly.i32", I32, everyone, word, xor, last_lane)

    def compile(self) -> Kernel:
        self.function.calling_convention = "ptx_kernel"
        self.function.attributes.add(f'"nvvm.maxntid"="{self.threads}"')
        if cap := self.config.get("max_registers"):
            # The cap overrides what the workgroup's size would allow, so it must not exceed that.
            cap = min(int(cap), self.target.thread_registers(self.threads))
            self.function.attributes.add(f'"nvvm.maxnreg"="{cap}"')
        machine = backend.machine_for(self.target)
        module = backend.optimise(self.finish(), machine)
        text = str(module)
        ptx = machine.emit_assembly(module)
        cubin, resources = assemble(ptx.encode(), self.target.chip)
        resources["shared_bytes"] = self.scratch_bytes
        code = (ptx.encode(), text, ptx, cubin)
        return Kernel(
            "native", self.symbol, self.geometry, *code, self.dynamic_shared_bytes, resources
        )
