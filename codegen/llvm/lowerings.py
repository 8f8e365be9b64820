"""The builder for each kind of target."""

from tilefarm.codegen.llvm.amdgpu import AmdgpuBuilder
from tilefarm.codegen.llvm.builder import Builder
from tilefarm.codegen.llvm.cpu import CpuBuilder
from tilefarm.codegen.llvm.nvptx import NvptxBuilder

BUILDERS: dict[str, type[Builder]] = {"cpu": CpuBuilder, "cuda": NvptxBuilder, "hip": AmdgpuBuilder}
