"""LLVM IR, whole or as an excerpt, for any target."""

import importlib.metadata
import math
import re

import llvmlite.binding as llvm

from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.codegen.llvm import amdgpu, backend, spelling
from tilefarm.codegen.source import ptx, repairs
from tilefarm.codegen.source.recipe import ENTRY, Recipe, Unit

# A parameter of this name adds or removes `inreg` on an AMD kernel's arguments.
PRELOAD = "preload"
_HEADER = re.compile(
    r'(?m)^[ \t]*define ([^@\n]*)@("[^"\n]+"|[-\w$.]+)\s*'
    r"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)([^{]*)\{"
)


def version(recipe: Recipe) -> str:
    return f"llvmlite {importlib.metadata.version('llvmlite')}"


def _headers(text: str) -> dict[str, re.Match[str]]:
    """The header of each function that is defined, by its name.

    The groups are what precedes the name, the name, the parameters, and what follows them.
    """
    return {found[2].strip('"'): found for found in _HEADER.finditer(text)}


def kind_of(text: str) -> str:
    """The kind of target that the text is for."""
    plain = repairs.code(text)
    if "amdgpu_kernel" in plain:
        return "hip"
    return "cuda" if re.search(r"ptx_kernel|!nvvm\.annotations", plain) else "cpu"


def kernels(text: str) -> list[str]:
    """The names of the GPU kernels; or, if there are none, of the public functions."""
    found = _headers(repairs.code(text))
    marked = [name for name, header in found.items() if "_kernel" in header[1]]
    return marked or [name for name in found if not re.search("internal|private", found[name][1])]


def parameters(text: str) -> dict[str, str]:
    """The list of each kernel's parameters, as it is written."""
    found = _headers(repairs.code(text))
    return {name: found[name][3] for name in kernels(text)}


def preloads(text: str) -> bool:
    """Whether some function asks for its arguments to be preloaded into registers."""
    return any("inreg" in header[3] for header in _headers(repairs.code(text)).values())


def declared_size(text: str, name: str) -> tuple[int, ...]:
    """The workgroup size that a kernel is written for, or nothing if it does not say.

    It is in the kernel's attributes, or else in the range that its thread ids are said to have.
    """
    text = repairs.code(text)
    attributes = header[4] if (header := _headers(text).get(name)) else ""
    for group in re.findall(r"#\d+", attributes):
        attributes += "".join(re.findall(rf"attributes {group} =.*", text))
    if found := re.search(r'"nvvm\.(?:max|req)ntid"="([\d,]+)"', attributes):
        return tuple(map(int, found[1].split(",")))
    if found := re.search(r'"amdgpu-flat-work-group-size"="(\d+),\1"', attributes):
        return (int(found[1]),)
    bounds = _thread_bounds(text) if len(kernels(text)) == 1 else {}
    return tuple(bounds.get(axis, 1) for axis in "xyz") if bounds else ()


def _thread_bounds(text: str) -> dict[str, int]:
    """The bound on the thread id along each axis, where it is below the hardware's own."""
    pattern = (
        r"range\(i32 0, (\d+)\) i32 @llvm\.(?:nvvm\.read\.ptx\.sreg\.tid|amdgcn\.workitem\.id)"
    )
    found = re.findall(pattern + r"\.([xyz])", text)
    return {axis: int(n) for n, axis in found if int(n) < (64 if axis == "z" else 1024)}


def repair(unit: Unit, text: str | None = None) -> list[str]:
    """Say what is done to the IR before it is compiled."""
    text, done = repairs.repair(unit.text if text is None else text, unit.target)
    return done + (repairs.spell_atomics(text)[1] if unit.target.kind == "cuda" else [])


def _parameter(kind: str) -> tuple[int, str]:
    """The bytes and the `Parameter.kind` of an LLVM type."""
    if kind.startswith("ptr"):
        return 8, "pointer"
    if kind in spelling.FLOATS or re.fullmatch(r"i\d+", kind):
        return spelling.size_of(kind), "float" if kind in spelling.FLOATS else "integer"
    return 0, kind


def _signature(unit: Unit, module: llvm.ModuleRef) -> list[str]:
    """The types of the kernel's parameters, once they are found to match the sweep's."""
    defined = {f.name: f for f in module.functions if not f.is_declaration}
    if unit.name not in defined:
        raise CompileError(f"no kernel is called {unit.name}; there are: {', '.join(defined)}")
    types = [str(argument.type) for argument in defined[unit.name].arguments]
    unit.check_signature([_parameter(kind) for kind in types])
    return types


def _fitted(unit: Unit, text: str) -> str:
    """The kernel's header, with the launch's bounds and the choice of preloading."""
    if not (header := _headers(text).get(unit.name)):
        return text
    taken, rest, threads = header[3], header[4], math.prod(unit.size)
    if unit.target.kind == "hip" and PRELOAD in unit.config:
        taken = re.sub(r" inreg\b", "", taken)
        if unit.config[PRELOAD]:
            taken = re.sub(r" (?=%\S+\s*(?:,|$))", " inreg ", taken)
    if unit.recipe.workgroup_size:
        if len(kernels(text)) == 1:
            for axis, bound in _thread_bounds(repairs.code(text)).items():
                if (n := unit.size["xyz".index(axis)]) > bound:
                    raise CompileError(f"{unit.name} allows {bound} threads along {axis}, not {n}")
        if not re.search('ntid[xyz]?"|flat-work-group-size', text):
            bound_by = {"cuda": '"nvvm.maxntid"="', "hip": '"amdgpu-flat-work-group-size"="1,'}
            start = re.match(r"\s*(?:(?:local_)?unnamed_addr)?\s*(?:addrspace\(\d+\))?", rest)
            at = start.end() if start else 0
            rest = f'{rest[:at]} {bound_by[unit.target.kind]}{threads}" {rest[at:]}'
    return f"{text[: header.start(3)]}{taken}){rest}{text[header.end(4) :]}"


def _caller(name: str, result: str, types: list[str]) -> str:
    """A function that calls a CPU kernel many times. A volatile pointer keeps the calls apart."""
    loads, arguments = spelling.from_words("%words", types)
    return f"""
define void @{ENTRY}(ptr %words, i64 %calls) {{
start:
  %slot = alloca ptr
  store volatile ptr @"{name}", ptr %slot
  {loads} br label %again
again:
  %done = phi i64 [0, %start], [%next, %again]
  %kernel = load volatile ptr, ptr %slot
  call {result} %kernel({arguments})
  %next = add i64 %done, 1
  %more = icmp slt i64 %next, %calls
  br i1 %more, label %again, label %end
end:
  ret void
}}"""


def _level(unit: Unit) -> int:
    """The level of optimisation that the sweep's options ask for."""
    if odd := [option for option in unit.options if not re.fullmatch("-O[0-3]", option)]:
        raise CompileError(f"the options for LLVM IR are -O0 to -O3, not {odd[0]}")
    level = int(unit.options[-1][2]) if unit.options else 2
    # Unoptimised, an AMD kernel keeps every hidden argument, and may abort the back end.
    return max(level, 1) if unit.target.kind == "hip" else level


def build(unit: Unit, text: str | None = None) -> Kernel:
    """Repair and compile the unit's IR, or `text` in its place."""
    target, machine = unit.target, backend.machine_for(unit.target)
    text = repairs.repair(unit.text if text is None else text, target)[0]
    try:
        parsed = backend.parse(text, machine)
    except CompileError as error:
        raise CompileError(str(error).replace("<string>", unit.path)) from None
    types, level = _signature(unit, parsed), _level(unit)
    if not target.is_gpu:
        result = str(parsed.get_function(unit.name).global_value_type).rpartition(" (")[0]
        code = backend.emit(text + _caller(unit.name, result, types), machine, level)
        return Kernel("source", ENTRY, unit.geometry, *code)
    text = _fitted(unit, text)
    if target.kind == "cuda":
        module = backend.optimise(text, machine, level)
        spelt = backend.parse(repairs.spell_atomics(str(module))[0], machine)
        return ptx.kernel(unit, machine.emit_assembly(spelt), str(module))
    binary, optimised, asm = amdgpu.assemble(text, target, level)
    resources = amdgpu.resources_of(binary, unit.name)
    resources["scalar_registers"] = amdgpu.metadata(binary, unit.name)[".sgpr_count"]
    descriptor = asm.partition(f".amdhsa_kernel {unit.name}\n")[2]
    if preloaded := re.search(r"kernarg_preload_length (\d+)", descriptor):
        resources["preload_length"] = int(preloaded[1])
    return unit.gpu_kernel(unit.name, resources, binary, optimised, asm)
