"""Rewrites the LLVM IR of a Triton kernel in the intrinsics that our own kernels use.

Each call of inline PTX, or of an intrinsic that only Triton emits, becomes a call of a function
that is added to the module. A call with no such function stays, and the emulator then refuses it.
"""

import math
import re

import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.codegen.llvm.spelling import FLOATS
from tilefarm.workers.emulator.triton import amd, ptx
from tilefarm.workers.emulator.triton.function import Call, Function

_TYPE = r"\{[^}]*\}|<\d+ x \w+>|ptr(?: addrspace\(\d\))?|\w+"
_CALL = re.compile(
    rf"(.*\bcall (?:.*? )??({_TYPE}) )"
    r'(?:@llvm\.((?:nvvm|amdgcn)\.[\w.]+)|asm (?:sideeffect )?"(.*)", "(.*)")\((.*)\)( #\d+)?'
)
_FLOAT = re.compile(
    r"(?<![\w.%@\"])(f0x[0-9A-F]+|[+-](?:inf|qnan|s?nan\(\w+\))|-?\d+\.\d+(?:e[+-]\d+)?)(?=[,\s)>]|$)"
)


def _older_float(literal: re.Match[str]) -> str:
    """Respell a float literal.

    Triton's LLVM is newer than ours, which wants a float as the bits of an equal double.
    """
    text = literal[0]
    kinds = re.findall(rf"\b({'|'.join(FLOATS)})\b", literal.string[: literal.start()])
    if not kinds:
        return text
    kind = dtypes.ELEMENTS[FLOATS[kinds[-1]]]
    if text.startswith("f0x"):
        value = np.array(int(text[3:], 16), f"u{kind.itemsize}").view(kind)
    else:
        value = np.array(math.nan if "nan" in text else float(text), kind)
    return f"0x{int(value.astype(float).view(np.uint64)):016X}"


def _arguments(text: str) -> list[str]:
    """Split at the commas that are in no brackets."""
    found, depth = [""], 0
    for character in text:
        if character in "(<":
            depth += 1
        elif character in ")>":
            depth -= 1
        if character == "," and not depth:
            found.append("")
        else:
            found[-1] += character
    return [argument.strip() for argument in found if argument]


def _stand_in(line: str, subgroup_size: int) -> tuple[Function, str] | None:
    """The function that does what a line does, if there is one, and the line that calls it."""
    if not (found := _CALL.fullmatch(line)):
        return None
    head, result, intrinsic, assembly, constraints, listed, _ = found.groups()
    arguments = _arguments(listed)
    kinds = [re.findall(_TYPE, argument)[0] for argument in arguments]
    last_words = [argument.split()[-1] for argument in arguments]
    call = Call(intrinsic or assembly, constraints or "", result, kinds, last_words)
    function, vendor = Function(call, subgroup_size), amd if "amdgcn" in call.name else ptx
    return (function, f"{head}{Function.NAME}({listed})") if vendor.define(function) else None


def rewritten(llvm: str, subgroup_size: int) -> str:
    """A Triton kernel's IR, in a form that `translate` can read."""
    lines, names = [], dict[str, str]()
    # The back end would answer this question, whether to flush subnormals. Either answer is right.
    llvm = re.sub(r"declare (i32 @__nvvm_reflect\(ptr\)).*", r"define \1 { ret i32 0 }", llvm)
    # A buffer resource is held as its base address.
    for line in llvm.replace("addrspace(8)", "addrspace(1)").splitlines():
        line = _FLOAT.sub(_older_float, line)
        if found := _stand_in(line, subgroup_size):
            name = names.setdefault(str(found[0]), f"@triton.{len(names)}")
            line = found[1].replace(Function.NAME, name)
        lines.append(line)
    functions = (text.replace(Function.NAME, name) for text, name in names.items())
    # Triton lets all threads that hold a value write it to shared memory, which would count as a
    # race. The emulator does not watch a store with no address space.
    return re.sub(r"(store .*, ptr) addrspace\(3\)", r"\1", "\n".join([*lines, *functions]))
