"""Reads a call of inline PTX, and turns it into a request that the scheduler serves."""

import re
from dataclasses import dataclass

import numpy as np

from tilefarm.workers.emulator.errors import NotEmulated

REQUEST_WORDS = 272  # as in runtime.ll
CALL = re.compile(r'asm (?:sideeffect )?"(.*?)", "(.*?)"')
_KINDS = {"b": "i1", "h": "i16", "r": "i32", "l": "i64", "f": "float"}
# The loop in which a thread waits for a phase of an `mbarrier` stands for one instruction.
_SPIN = re.compile(r"\{ \.reg \.pred (\w+); (\w+): (\S+) \1, ([^;]+); @!\1 bra\S* \2; \}")
# Comments, offsets of zero, and a wait for bulk groups that follows another instruction.
_IDLE = re.compile(r"//.*?\\0A| \+ 0\b|(?<=;)(\\0[9A])*@\$\d+ cp\.async\.bulk\.\w+_group[^;]*;")
# The instructions for which LLVM has intrinsics too, with their constraints.
_INTRINSICS = {
    "wgmma.fence.sync.aligned": ("wgmma.fence.sync.aligned;", ""),
    "wgmma.commit_group.sync.aligned": ("wgmma.commit_group.sync.aligned;", ""),
    "fence.proxy.async.shared_cta": ("fence.proxy.async.shared::cta;", ""),
    "elect.sync": ("elect.sync $0|$1, $2;", "=r,=b,r"),
}
_STATEMENT = re.compile(r"(?:@\$(\d+) )?([\w.:]+) ?([^;]*);")


@dataclass(frozen=True)
class Instruction:
    """One instruction of inline PTX.

    `operands` has `$N` for word N of a thread's request, and otherwise a literal.
    """

    opcode: str
    operands: tuple[str, ...]
    predicate: int | None

    def values(self, request: np.ndarray, first: int = 0) -> list[int]:
        """The operands of one thread, from the one at `first` on."""
        return [
            int(request[int(x[1:])]) if x[0] == "$" else int(x, 0) for x in self.operands[first:]
        ]


def spelt_out(line: str) -> str:
    """The line of LLVM IR, with inline PTX in place of an intrinsic that the scheduler serves."""
    found = re.search(r"@llvm\.nvvm\.([\w.]+)", line)
    if not found or found[1] not in _INTRINSICS:
        return line
    return line.replace(found[0], 'asm sideeffect "{}", "{}"'.format(*_INTRINSICS[found[1]]))


def parse(text: str) -> Instruction | None:
    """Read inline PTX. The result is None unless the text is one instruction."""
    text = " ".join(re.sub(r"\\0[9A]", " ", _IDLE.sub("", text)).split())
    if not (found := _STATEMENT.fullmatch(_SPIN.sub(r"\3 \4;", text))):
        return None
    operands = re.findall(r"\$\d+|-?\d\w*", found[3])
    return Instruction(found[2], tuple(operands), int(found[1]) if found[1] else None)


def stub(name: str, constraints: str) -> str:
    """A function that puts its arguments into the thread's request, waits, and takes the results.

    A pointer is passed as the integer that its constraint asks for, which the host's calls allow.
    """
    letters = [each for each in constraints.split(",") if each and each[0] != "~"]
    results = [_KINDS[each[1]] for each in letters if each[0] == "="]
    inputs = [
        (int(each), results[int(each)]) if each.isdigit() else (word, _KINDS[each])
        for word, each in enumerate(letters)
        if each[0] != "="
    ]
    if max([len(results), *(word + 1 for word, _ in inputs)]) > REQUEST_WORDS:
        raise NotEmulated("inline PTX has more operands than the emulator can hold")
    lines = ["%request = call ptr @emu.request()"]
    for word, kind in inputs:
        lines += [f"%to{word} = getelementptr i64, ptr %request, i64 {word}"]
        lines += [f"store i64 0, ptr %to{word}", f"store {kind} %in{word}, ptr %to{word}"]
    lines.append("call void @emu.barrier()")
    whole, last = f"{{{', '.join(results)}}}", "poison"
    for word, kind in enumerate(results):
        lines += [f"%from{word} = getelementptr i64, ptr %request, i64 {word}"]
        lines += [f"%out{word} = load {kind}, ptr %from{word}"]
        lines += [f"%all{word} = insertvalue {whole} {last}, {kind} %out{word}, {word}"]
        last = f"%all{word}"
    if len(results) < 2:
        whole, last = (results[0], "%out0") if results else ("void", "")
    parameters = ", ".join(f"{kind} %in{word}" for word, kind in inputs)
    header = f"define internal {whole} {name}({parameters}) {{"
    return "\n".join([header, *lines, f"ret {whole} {last}", "}"])
