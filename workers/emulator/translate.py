"""Rewrites a GPU kernel's LLVM IR for the host, with a check before each access to memory."""

import re
from dataclasses import dataclass, field

import numpy as np

from tilefarm.codegen.llvm.spelling import from_words, size_of
from tilefarm.workers.devices.base import aligned
from tilefarm.workers.emulator import hopper, inline_ptx, intrinsics, tensor_core
from tilefarm.workers.emulator.errors import NotEmulated
from tilefarm.workers.emulator.inline_ptx import Instruction

_TYPE = r"<\d+ x \w+>|\w+"
_ACCESS = re.compile(
    rf"\s*(?:%\S+ = )?(load|store) (?:atomic )?(?:volatile )?({_TYPE}).*?, "
    r"ptr addrspace\(([137])\) (.+?)(?: syncscope\S+)?(?: [a-z_]+)?, align (\d+)"
)
_UPDATE = re.compile(
    r"\s*%\S+ = (?:atomicrmw (?:volatile )?\w+|cmpxchg(?: weak)?(?: volatile)?) "
    rf"ptr addrspace\(([137])\) (.+?), ({_TYPE}) \S+(?:, \w+ \S+)? [^,]+, align (\d+)"
)
_SHARED = re.compile(r"(@\S+) = .*addrspace\(3\) global (\[.*\]|<.*>|\w+)")
_ZEROED = re.compile(r"(@\S+) = internal .*addrspace\(1\) global (\[.*\]) zeroinitializer")
_INTRINSIC = re.compile(r"@llvm\.((?:nvvm|amdgcn)\.[\w.]+)")
_DROPPED = re.compile(
    r"\s*(target |attributes |fence |source_filename)|declare .*@llvm\.(nvvm|amdgcn)\."
)
_FOREIGN = re.compile(
    r",? addrspace\(\d+\)| #\d+| (ptx|amdgpu)_kernel| inreg| protected| syncscope\S+"
)


@dataclass(frozen=True)
class Translation:
    """A GPU kernel as IR for the host, with what is needed to run it and to report faults."""

    text: str  # defines `emu.kernel`, which takes its arguments from `emu.args`
    lines: list[str]  # of the original, which faults refer to by position
    shared_bytes: int
    instructions: dict[int, Instruction] = field(default_factory=dict)  # inline PTX, by line
    module_memory: list[np.ndarray] = field(default_factory=list)  # its own global variables
    cluster: int = 1  # workgroups


def _touch(space: str, pointer: str, kind: str, align: str, writes: bool, line: int) -> str:
    """The call that checks an access, to stand just before it."""
    numbers = ", ".join(f"i64 {n}" for n in (size_of(kind), align, int(writes), line))
    return (
        f"call void @emu.touch_{'shared' if space == '3' else 'global'}(ptr {pointer}, {numbers})"
    )


def _entry(header: str) -> str:
    """The function `emu.kernel`, which calls the kernel with the arguments in `emu.args`."""
    name, parameters = re.findall(r"void (@\S+?)\((.*)\)", header)[0]
    kinds = re.findall(r"(?:^|, )(ptr|i\d+|half|bfloat|float|double)\b", parameters)
    loads, arguments = from_words("@emu.args", kinds)
    return f"define void @emu.kernel() {{\n{loads}call void {name}({arguments})\nret void\n}}"


def translate(text: str, shared_address: int, symbol: str = "") -> Translation:
    """Rewrite the kernel `symbol` for the host. Raises NotEmulated.

    Shared variables are laid out from `shared_address`, with the dynamic one last.
    """
    lines = ["", "", *text.splitlines()]  # The runtime gives the positions 0 and 1 other meanings.
    places, used = {}, 0
    variables = (found for line in lines if (found := _SHARED.match(line)))
    for variable in sorted(variables, key=lambda found: size_of(found[2]) == 0):
        start = -(-used // 16) * 16
        places[variable[1]] = f"inttoptr (i64 {shared_address + start} to ptr)"
        used = start + size_of(variable[2])

    module_memory = []
    for variable in filter(None, map(_ZEROED.match, lines)):
        module_memory.append(aligned(size_of(variable[2])))
        places[variable[1]] = f"inttoptr (i64 {module_memory[-1].ctypes.data} to ptr)"

    out = [intrinsics.DECLARATIONS, "declare ptr @emu.request()"]
    needed, instructions = dict[str, str](), dict[int, Instruction]()
    for number, line in enumerate(lines):
        if _DROPPED.match(line) or _SHARED.match(line) or _ZEROED.match(line):
            continue
        line = inline_ptx.spelt_out(line)
        if access := _ACCESS.match(line):
            action, kind, space, pointer, align = access.groups()
            out.append(_touch(space, pointer, kind, align, action == "store", number))
        elif update := _UPDATE.match(line):
            # Threads take turns on the host, so the update stays as it is. It cannot race.
            space, pointer, kind, align = update.groups()
            if space != "3":
                out.append(_touch(space, pointer, kind, align, True, number))
        elif intrinsic := _INTRINSIC.search(line):
            name = intrinsic[1]
            if not (definition := intrinsics.define(name)):
                raise NotEmulated(f"the emulator lacks llvm.{name}")
            needed[name] = definition
            out.append(f"call void @emu.at_line(i64 {number})")
            line = _INTRINSIC.sub(r"@emu.\1", line)
        elif assembly := inline_ptx.CALL.search(line):
            instruction = inline_ptx.parse(assembly[1])
            if not instruction or not hopper.handler_of(instruction.opcode):
                raise NotEmulated(f"the emulator cannot run: {line.strip()}")
            instructions[number], name = instruction, f'@"emu.ptx {assembly[2]}"'
            needed[name] = inline_ptx.stub(name, assembly[2])
            out.append(f"call void @emu.at_line(i64 {number})")
            if instruction.opcode.startswith("cp.async.mbarrier"):  # It arrives once they land.
                out += ["call void @emu.commit_copies()", "call void @emu.await_copies(i32 0)"]
            line = line.replace(assembly[0], name)
        out.append(line)
    out += needed.values()
    out += tensor_core.definitions(text, "\n".join(out))
    headers = [line for line in lines if re.match(r"define .*_kernel void", line)]
    out.append(_entry(max(headers, key=lambda line: f"@{symbol}(" in line)))
    # With one address space left, a cast between two is no cast at all.
    whole = _FOREIGN.sub("", "\n".join(out)).replace("addrspacecast", "bitcast")
    whole = re.sub(r"@[\w.$]+", lambda name: places.get(name[0], name[0]), whole)
    cluster = re.search(r'"nvvm.cluster_dim"="(\d+)', text)
    size = int(cluster[1]) if cluster else 1
    return Translation(whole, lines, used, instructions, module_memory, size)
