"""C and C++ for the CPU, through the system's compiler, as a shared library."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import llvmlite.binding as llvm

from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.codegen.source.recipe import ENTRY, Parameter, Recipe, Unit
from tilefarm.errors import TilefarmError

DEFAULT_OPTIONS = ("-O3", "-march=native")  # The user's come later, and so override them.
_SCALARS = {"float32": "float", "float64": "double", "float16": "_Float16", "bfloat16": "__bf16"}
_SCALARS |= {"bool": "unsigned char"}
_SCALARS |= {
    f"{sign}int{bits}": f"__{sign.upper()}INT{bits}_TYPE__"
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
# The volatile pointer keeps the compiler from merging calls, or fitting the kernel to them.
_CALLER = """#include <{source}>
#ifdef __cplusplus
struct tilefarm_pointer {{ void *p; template <class T> operator T *() const {{ return (T *)p; }} }};
#define TILEFARM_POINTER(word) tilefarm_pointer{{word}}
#define TILEFARM_AUTO auto
extern "C"
#else
#define TILEFARM_AUTO __auto_type
#define TILEFARM_POINTER(word) word
#endif
__attribute__((visibility("default"))) void {entry}(void **tilefarm_words, long tilefarm_calls) {{
  volatile TILEFARM_AUTO tilefarm_kernel = &{name};
#line 1 "the call of {name} with the sweep's arguments"
  while (tilefarm_calls--) {call};
}}
"""


def _command(recipe: Recipe) -> list[str]:
    """The compiler to run: the sweep's, or that of $CC or $CXX, or else the system's."""
    variable, usual = ("CXX", "c++") if recipe.language == "c++" else ("CC", "cc")
    command = shlex.split(recipe.compiler or os.environ.get(variable, "")) or [usual]
    if not shutil.which(command[0]):
        raise TilefarmError(
            f"there is no compiler `{command[0]}`: install gcc or clang (on Debian, "
            f"build-essential), or name one in `kernel.compiler` or in ${variable}"
        )
    return command


def _run(command: list[str], folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileError(done.stderr or f"{command[0]} ended with status {done.returncode}")
    return done.stdout


def version(recipe: Recipe) -> str:
    return _run([*_command(recipe), "--version"]).partition("\n")[0]


def _argument(position: int, parameter: Parameter) -> str:
    """The C expression that takes one of the kernel's arguments from the array of words."""
    if parameter.pointer:
        return f"TILEFARM_POINTER(tilefarm_words[{position}])"
    return f"*({_SCALARS[parameter.dtype]} *)&tilefarm_words[{position}]"


def build(unit: Unit) -> Kernel:
    """Compile the kernel, with a caller that repeats it, into a shared library."""
    recipe, options = unit.recipe, [*DEFAULT_OPTIONS, *unit.options]
    if llvm.get_host_cpu_name() != unit.target.chip:  # This node only compiles for that CPU.
        flag = "-mcpu" if unit.target.triple.startswith("aarch64") else "-march"
        options = [f"{flag}={unit.target.chip}" if o == "-march=native" else o for o in options]
    arguments = ", ".join(_argument(*pair) for pair in enumerate(recipe.parameters or ()))
    call = "{}" if recipe.parameters is None else f"tilefarm_kernel({arguments})"
    with unit.unpacked() as (root, includes):
        caller = root.with_name("kernel.cpp" if recipe.language == "c++" else "kernel.c")
        text = _CALLER.format(source=root / unit.path, entry=ENTRY, name=unit.name, call=call)
        caller.write_text(text)
        command = [*_command(recipe), "-shared", "-fPIC", "-save-temps", "-Wl,-z,defs,-Bsymbolic"]
        command += ["-Werror=int-conversion"] if recipe.language == "c" else []
        command += [caller.name, "-o", "kernel.so", *includes, *unit.macros, *options, "-lm"]
        _run(command, root.parent)
        binary = root.with_name("kernel.so").read_bytes()
        asm = "".join(path.read_text(errors="replace") for path in root.parent.glob("*.s"))
    return Kernel("source", ENTRY, unit.geometry, binary, "", asm)
