"""Triton's inline PTX, and the NVIDIA intrinsics that it uses and our templates do not."""

import re

from tilefarm.workers.emulator.triton.function import Function

_SPACES = {"global": "ptr addrspace(1)", "shared": "ptr addrspace(3)"}
_ADDRESS = r"\[ ?\$(\d+)(?: \+ (-?\d+))? ?\]"
_MOVE = re.compile(r"mov\.[ub]\d+ \$(\d+), (\S+)")
_ACCESS = re.compile(r"(?:@\$(\d+) )?(ld|st)\.(global|shared)[\w:.]*\.b(\d+) (.*)")
_COPY = re.compile(rf"cp\.async\.c[ag]\.shared\.global\S* {_ADDRESS}, {_ADDRESS}, (0x\w+), \$(\d+)")
_MMA = re.compile(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32 (.*)")
_ROWS = re.compile(r"nvvm\.(ld|st)matrix\.sync\.aligned\.m8n8\.x(\d)(\.trans)?\.b16\.p3")
_EXP2 = ("ex2.approx.f32", "ex2.approx.ftz.f32", "ex2.approx.f", "ex2.approx.ftz.f")
_ARITHMETIC = {
    **dict.fromkeys(["div.full", "div.rn.f"], "fdiv float %a0, %a1"),
    **dict.fromkeys(_EXP2, "call float @llvm.exp2.f32(float %a0)"),
    "sqrt.rn.f": "call float @llvm.sqrt.f32(float %a0)",
}


class _Assembly:
    """Inline PTX. Its operands are numbered: first the outputs, then the arguments."""

    def __init__(self, f: Function) -> None:
        self.f, constraints = f, f.call.constraints.split(",")
        self.outputs = sum(each.startswith("=") for each in constraints)
        self.kinds = [*f.call.result.strip("{ }").split(", ")[: self.outputs], *f.call.kinds]
        # An argument whose constraint is a number gives that output its first value.
        tied = {int(c): f"%a{i}" for i, c in enumerate(constraints[self.outputs :]) if c.isdigit()}
        self.places = [
            f.variable(self.kinds[i], tied.get(i, "poison")) for i in range(self.outputs)
        ]

    def read(self, operand: int | str, kind: str = "") -> str:
        """The value of an operand, or its bits as another type of the same size."""
        number = int(operand)
        own, value = self.kinds[number], f"%a{number - self.outputs}"
        if number < self.outputs:
            value = self.f.let(f"load {own}, ptr {self.places[number]}")
        return self.f.let(f"bitcast {own} {value} to {kind}") if kind else value

    def write(self, operand: int | str, kind: str, value: str) -> None:
        self.f.lines.append(f"store {kind} {value}, ptr {self.places[int(operand)]}")

    def address(self, space: str, operand: str, offset: int) -> str:
        return self.f.let(f"getelementptr i8, {_SPACES[space]} {self.read(operand)}, i32 {offset}")

    def access(self, predicate: str | None, action: str, space: str, bits: str, rest: str) -> None:
        """An `ld` or an `st` of one register or several, under a predicate if there is one."""
        f, word, size = self.f, f"i{bits}", int(bits) // 8
        ((pointer, offset),) = re.findall(_ADDRESS, rest)
        registers = re.findall(r"\$(\d+)", re.sub(_ADDRESS, "", rest))
        with f.when(self.read(predicate) if predicate else "true"):
            for i, register in enumerate(registers):
                address = self.address(space, pointer, int(offset or 0) + i * size)
                alignment = size if i else size * len(registers)
                place = f"{_SPACES[space]} {address}, align {alignment}"
                if action == "ld":
                    self.write(register, word, f.let(f"load {word}, {place}"))
                else:
                    f.lines.append(f"store {word} {self.read(register, word)}, {place}")

    def copy(self, target: str, source: str, size: int, wanted: str) -> None:
        """A `cp.async`.

        Triton copies all `size` bytes, or else reads nothing and writes zeros. Only a whole copy of
        16 bytes is under way until it is waited for. Any other ends at once, as it may.
        """
        f, word, reads = self.f, f"i{8 * size}", self.f.let(f"icmp ne i32 {wanted}, 0")
        place = f"ptr addrspace(3) {target}, align {size}"
        with f.when(f.let(f"xor i1 {reads}, true")):
            f.lines.append(f"store {word} 0, {place}")
        with f.when(reads):
            if size == 16:
                operands = f"ptr addrspace(3) {target}, ptr addrspace(1) {source}, i32 {wanted}"
                f.lines.append(f"call void @llvm.nvvm.cp.async.cg.shared.global.16.s({operands})")
            else:
                value = f.let(f"load {word}, ptr addrspace(1) {source}, align {size}")
                f.lines.append(f"store {word} {value}, {place}")

    def multiply(self, dtype: str, rest: str) -> None:
        """An `mma.sync`, as a call of the intrinsic that our own kernels use."""
        f, operands = self.f, re.findall(r"\$(\d+)", rest)
        word, name = ("<2 x half>", "f32.f32") if dtype == "f16" else ("i32", "bf16")
        arguments = [f"{word} {self.read(each, word)}" for each in operands[4:10]]
        arguments += [f"float {self.read(each)}" for each in operands[10:]]
        sums = "{float, float, float, float}"
        result = f.let(
            f"call {sums} @llvm.nvvm.mma.m16n8k16.row.col.{name}({', '.join(arguments)})"
        )
        for i, operand in enumerate(operands[:4]):
            self.write(operand, "float", f.let(f"extractvalue {sums} {result}, {i}"))

    def statement(self, text: str) -> bool:
        """Write one instruction, or return False."""
        if found := _MOVE.fullmatch(text):
            source = found[2]
            value = self.read(source[1:]) if source.startswith("$") else str(int(source, 0))
            self.write(found[1], self.kinds[int(found[1])], value)
        elif found := _ACCESS.fullmatch(text):
            self.access(*found.groups())
        elif found := _COPY.fullmatch(text):
            target = self.address("shared", found[1], int(found[2] or 0))
            source = self.address("global", found[3], int(found[4] or 0))
            self.copy(target, source, int(found[5], 0), self.read(found[6]))
        elif found := _MMA.fullmatch(text):
            self.multiply(*found.groups())
        return bool(found)


def _matrix_rows(f: Function, action: str, count: int, turned: bool) -> bool:
    """`ldmatrix` or `stmatrix`, of `count` matrices.

    Lane 8j + r has the address of row r of matrix j. Each lane holds two elements of each.
    """
    base = "ptrtoint (ptr addrspace(3) @global_smem to i64)"
    whole = f.let(f"sub i64 {f.let('ptrtoint ptr addrspace(3) %a0 to i64')}, {base}")
    mine, words = f.let(f"trunc i64 {whole} to i32"), []
    for j in range(count):
        pair = f.let(f"bitcast i32 %a{j + 1} to <2 x i16>") if action == "st" else "poison"
        for half in (0, 1):
            cells = [(n // 4, n % 4 * 2 + half)[:: -1 if turned else 1] for n in range(32)]
            row = f.from_lane("i32", mine, f.by_lane([8 * j + row for row, _ in cells]))
            offset = f.let(f"add i32 {row}, {f.by_lane([2 * column for _, column in cells])}")
            address = f.let(f"getelementptr i8, ptr addrspace(3) @global_smem, i32 {offset}")
            if action == "st":
                element = f.let(f"extractelement <2 x i16> {pair}, i32 {half}")
                f.lines.append(f"store i16 {element}, ptr addrspace(3) {address}, align 2")
            else:
                element = f.let(f"load i16, ptr addrspace(3) {address}, align 2")
                pair = f.let(f"insertelement <2 x i16> {pair}, i16 {element}, i32 {half}")
        if action == "ld":
            words.append(f.let(f"bitcast <2 x i16> {pair} to i32"))
    return f.give(f.packed(["i32"] * len(words), words))


def define(f: Function) -> bool:
    """Write the function's body, or return False."""
    name = f.call.name
    if (rows := _ROWS.fullmatch(name)) and rows.group(1, 2) != ("ld", "4"):
        return _matrix_rows(f, rows[1], int(rows[2]), bool(rows[3]))
    if name == "nvvm.bar.warp.sync":
        return f.meet()
    if name == "nvvm.wgmma.fence.sync.aligned":
        # Triton 3.6 puts no proxy fence between `cp.async` and `wgmma`, whatever the config.
        for fence in ("nvvm.fence.proxy.async.shared_cta", name):
            f.lines.append(f"call void @llvm.{fence}()")
        return f.give()
    if name.startswith("nvvm."):
        instruction = _ARITHMETIC.get(name.removeprefix("nvvm."))
        return instruction is not None and f.give(f.let(instruction))
    assembly = _Assembly(f)
    statements = (each.strip() for each in re.sub(r"\\0[9A]", " ", name).split(";"))
    if not all(assembly.statement(each) for each in statements if each):
        return False
    outputs = range(assembly.outputs)
    return f.give(f.packed(assembly.kinds[: len(outputs)], [assembly.read(i) for i in outputs]))
