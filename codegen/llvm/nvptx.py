"""The NVIDIA lowering: LLVM IR to PTX, and PTX to a cubin."""

import re

from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.codegen.llvm import backend
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import I32, VOID, Value, literal


def symbol_of(name: str) -> str:
    """The name under which IREE's CUDA runtime looks up an export."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def assemble(ptx: bytes, chip: str) -> tuple[bytes, dict[str, int]]:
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
    patterns = {
        "registers": r"(\d+) registers",
        "shared_bytes": r"(\d+) bytes smem",
        "spill_bytes": r"(\d+) bytes spill stores",
    }
    return cubin, {k: max(map(int, re.findall(p, log)), default=0) for k, p in patterns.items()}


class NvptxBuilder(GpuBuilder):
    thread_intrinsic = "llvm.nvvm.read.ptx.sreg.tid.x"
    group_intrinsic = "llvm.nvvm.read.ptx.sreg.ctaid.x"

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, literal(I32, 0))

    def swap_word(self, word: Value, distance: int) -> Value:
        everyone, xor, last_lane = (literal(I32, n) for n in (-1, distance, 31))
        return self.call("llvm.nvvm.shfl.sync.bfly.i32", I32, everyone, word, xor, last_lane)

    def compile(self) -> Kernel:
        self.function.calling_convention = "ptx_kernel"
        self.function.attributes.add(f'"nvvm.maxntid"="{self.threads}"')
        machine = backend.machine("nvptx64-nvidia-cuda", self.target.chip)
        module = backend.optimise(self.finish(), machine)
        text = str(module)
        ptx = machine.emit_assembly(module)
        cubin, resources = assemble(ptx.encode(), self.target.chip)
        return Kernel(
            "native", self.symbol, self.geometry, ptx.encode(), text, ptx, cubin, 0, resources
        )
