"""The `native` generator: kernels written with llvmlite, chosen by a dispatch's structure."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilefarm.codegen import codec
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Config, Setting
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.llvm import nvptx
from tilefarm.codegen.llvm.builder import Builder
from tilefarm.codegen.llvm.lowerings import BUILDERS as BUILDERS
from tilefarm.codegen.native import structure
from tilefarm.codegen.native.cpu_map import CpuMap
from tilefarm.codegen.native.cpu_matmul import CpuMatmul
from tilefarm.codegen.native.cpu_reduce import CpuReduce
from tilefarm.codegen.native.gpu_map import GpuMap
from tilefarm.codegen.native.gpu_matmul import GpuMatmul
from tilefarm.codegen.native.gpu_matrix import GpuMatrix, matrix_type
from tilefarm.codegen.native.gpu_reduce import GpuReduce
from tilefarm.codegen.native.gpu_transpose import GpuTranspose
from tilefarm.codegen.native.gpu_wgmma import GpuWgmma
from tilefarm.codegen.native.template import Template
from tilefarm.codegen.space import Space
from tilefarm.codegen.targets import Target


def templates(dispatch: Dispatch, target: Target) -> list[Template[Any]]:
    """Every dispatch has at least one."""
    if not dispatch.reductions:
        if not target.is_gpu:
            return [CpuMap(dispatch, target)]
        plane = structure.plane(dispatch)
        turning = [GpuTranspose(dispatch, target, plane)] if plane.transposed else []
        return [*turning, GpuMap(dispatch, target)]
    shape = structure.contraction(dispatch)
    if target.is_gpu:
        found: list[Template[Any]] = []
        if shape and (wgmma := GpuWgmma.of(dispatch, target, shape)):
            found.append(wgmma)
        if shape and matrix_type(shape, target):
            found.append(GpuMatrix(dispatch, target, shape))
        if shape:
            found.append(GpuMatmul(dispatch, target, shape))
        return [*found, GpuReduce(dispatch, target)]
    if shape is None:
        return [CpuReduce(dispatch, target)]
    blocked = CpuMatmul(dispatch, target, shape)
    # Dot products straight from memory suit few rows, where turning the weights never pays.
    dots = structure.contiguous(shape.b, shape.k)
    return [blocked, CpuReduce(dispatch, target)] if dots else [blocked]


def space(
    dispatch: Dispatch,
    target: Target,
    launch: Launch,
    overrides: Mapping[str, Sequence[Setting]] | None = None,
) -> Space:
    return Space(templates(dispatch, target), launch, overrides)


def write(dispatch: Dispatch, target: Target, config: Config) -> Builder:
    """The kernel for `config`, ready to compile."""
    template = next(t for t in templates(dispatch, target) if t.name == config["template"])
    if not template.fits(config):
        raise ValueError(f"{config} is outside the limits of {target.name}")
    # IREE looks a GPU kernel up by the dispatch's name. On a CPU its wrapper has that name.
    symbol = {
        "cpu": f"tilefarm_{codec.fingerprint([dispatch, config])}",
        "cuda": nvptx.symbol_of(dispatch.name),
        "hip": dispatch.name,
    }[target.kind]
    settings = template.read(config)
    geometry = template.geometry(settings)
    b = template.lowering(target, symbol, dispatch.bindings, dispatch.constants, geometry)
    b.config = config
    template.emit(b, settings)
    return b


def build(dispatch: Dispatch, target: Target, config: Config) -> Kernel:
    """Raises CompileError. Call it in a process that may die."""
    return write(dispatch, target, config).compile()
