"""Reads a call of inline PTX, and turns it into a request that the scheduler serves."""

import re
from dataclasses import dataclass

import numpy as np

REQUEST_WORDS = 272  # as in runtime.ll
CALL = re.compile(r'asm (?:sideeffect )?"(.*?)", "(.*?)"')
_KINDS = {"b": "i1", "h": "i16", "r": "i32", "l": "i64", "f": "float"}
# The loop in which a thread waits for a phase of an `mbarrier` stands for one instruction.
_SPIN = re.compile(r"\{ \.reg \.pred (\w+); (\w+): (\S+) \1, ([^;]+); @!\1 bra \2; \}")
_STATEMENT = re.compile(r"(?:@\$(\d+) )?([\w.:]+) ?([^;]*);")


@dataclass(frozen=True)
class Instruction:
    """`operands` has `$N` for word N of a thread's request, and otherwise a literal."""

    opcode: str
    operands: tuple[str, ...]
    predicate: int | None

    def values(self, request: np.ndarray) -> list[int]:
        """The operands of one thread."""
        return [int(request[int(x[1:])]) if x[0] == "$" else int(x, 0) for x in self.operands]


def parse(text: str) -> Instruction | None:
    """None unless the text is one instruction."""
    if not (found := _STATEMENT.fullmatch(_SPIN.sub(r"\3 \4;", text))):
        return None
    operands = re.findall(r"\$\d+|-?\d\w*", found[3])
    return Instruction(found[2], tuple(operands), int(found[1]) if found[1] else None)


def stub(name: str, constraints: str) -> str:
    """A function that puts its arguments into the thread's request, waits, and takes the results."""
    letters = [each for each in constraints.split(",") if each and each[0] != "~"]
    results = [_KINDS[each[1]] for each in letters if each[0] == "="]
    inputs = [
        (int(each), results[int(each)]) if each.isdigit() else (word, _KINDS[each])
        for word, each in enumerate(letters)
        if each[0] != "="
    ]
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
