"""LLVM's optimiser and code generators. Run them in a process that may die: LLVM aborts."""

import ctypes
import functools
from collections.abc import Callable

import llvmlite.binding as llvm

from tilefarm.codegen.kernel import CompileError
from tilefarm.codegen.targets import Target

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@functools.cache
def machine(triple: str, chip: str, features: str = "") -> llvm.TargetMachine:
    """LLVM's code generator for a chip. Each is made once."""
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=chip, features=features, opt=3, reloc="pic", codemodel="small"
    )


def machine_for(target: Target) -> llvm.TargetMachine:
    if target.kind == "hip":
        return machine("amdgcn-amd-amdhsa", target.chip, f"+wavefrontsize{target.subgroup_size}")
    return machine(target.triple or "nvptx64-nvidia-cuda", target.chip, target.features)


def parse(text: str, target: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parse and verify IR for a target. Raises CompileError."""
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
    except RuntimeError as error:
        raise CompileError(str(error)) from None
    return module


def optimise(text: str, target: llvm.TargetMachine, level: int = 2) -> llvm.ModuleRef:
    """Parse IR, and run LLVM's standard passes on it at this level."""
    module = parse(text, target)
    options = llvm.create_pipeline_tuning_options(level)
    # Unrolling and vector widths are tunables. Below level 3, LLVM must not choose them again.
    options.loop_unrolling = options.loop_interleaving = level == 3
    options.loop_vectorization = options.slp_vectorization = level == 3
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return module


def emit(text: str, target: llvm.TargetMachine, level: int = 2) -> tuple[bytes, str, str]:
    """The object file, the optimised IR that it is made from, and its assembly."""
    module = optimise(text, target, level)
    optimised = str(module)  # A back end changes the module that it is given.
    return target.emit_object(module.clone()), optimised, target.emit_assembly(module)


def jit(text: str = "", objects: tuple[bytes, ...] = (), level: int = 2) -> llvm.ExecutionEngine:
    """Load IR and object files into this process. The code lives as long as the result."""
    host = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=level,
        jit=True,
    )
    engine = llvm.create_mcjit_compiler(parse(text, host), host)
    for code in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def procedure(
    text: str, name: str, *types: type, objects: tuple[bytes, ...] = ()
) -> tuple[object, Callable[..., None]]:
    """A function with no result, as `jit` loads it, after the engine that must outlive it."""
    engine = jit(text, objects)
    return engine, ctypes.CFUNCTYPE(None, *types)(engine.get_function_address(name))
