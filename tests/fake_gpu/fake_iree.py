"""Rewrites the LLVM IR of IREE's own kernels in terms of what the emulator has.

IREE uses instructions that none of tilefarm's templates do. They follow AMD's ISA guides here.
"""

import re

import ml_dtypes
import numpy as np

from tilefarm.codegen.llvm.spelling import FLOATS, size_of
from tilefarm.workers.devices.base import aligned
from tilefarm.workers.emulator.cluster import Span

_nowhere = aligned(512)
NOWHERE = Span(_nowhere.ctypes.data, len(_nowhere), True)  # takes accesses beyond a descriptor

_HINTS = re.compile(
    r"(?m)^.*call void @llvm\.amdgcn\.(sched\.|s\.barrier\.signal|s\.setprio|s\.waitcnt).*"
)
_FLOAT = re.compile(r"(?<= )(f0x[0-9A-F]+|[-+](inf|qnan)|-?\d+\.\d+(e[-+]\d+)?)(?![\w.])")
_BUFFER_ACCESS = re.compile(
    r"(?m)^(\s*(?:%\S+ = )?(load|store) (<\d+ x \w+>|\w+).*?, )ptr addrspace\(7\) (%[\w.]+)"
)
# A pointer into a buffer descriptor has the descriptor's number above a 32-bit offset and its sign.
_BUFFERS = f"""
@fake.buffers = internal global [256 x [2 x i64]] zeroinitializer
@fake.made = internal global i64 0
define internal ptr @fake.descriptor(ptr %base, i64 %bytes) {{
start:
  %address = ptrtoint ptr %base to i64
  br label %search
search:
  %i = phi i64 [0, %start], [%next, %other]
  %row = getelementptr [2 x i64], ptr @fake.buffers, i64 %i
  %known = load i64, ptr %row
  %row1 = getelementptr i64, ptr %row, i64 1
  %length = load i64, ptr %row1
  %here = icmp eq i64 %known, %address
  %long = icmp eq i64 %length, %bytes
  %same = and i1 %here, %long
  br i1 %same, label %found, label %other
other:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, 256
  br i1 %more, label %search, label %new
new:
  %made = load i64, ptr @fake.made
  %later = add i64 %made, 1
  store i64 %later, ptr @fake.made
  %slot = and i64 %made, 255
  %to = getelementptr [2 x i64], ptr @fake.buffers, i64 %slot
  %to1 = getelementptr i64, ptr %to, i64 1
  store i64 %address, ptr %to
  store i64 %bytes, ptr %to1
  br label %found
found:
  %number = phi i64 [%i, %search], [%slot, %new]
  %high = shl i64 %number, 48
  %word = or i64 %high, {1 << 47}
  %pointer = inttoptr i64 %word to ptr
  ret ptr %pointer
}}
define internal ptr @fake.resolve(ptr %pointer, i64 %bytes) {{
start:
  %word = ptrtoint ptr %pointer to i64
  %number = lshr i64 %word, 48
  %offset = and i64 %word, {2**32 - 1}
  %row = getelementptr [2 x i64], ptr @fake.buffers, i64 %number
  %base = load ptr, ptr %row
  %row1 = getelementptr i64, ptr %row, i64 1
  %length = load i64, ptr %row1
  %real = getelementptr i8, ptr %base, i64 %offset
  %left = call i64 @llvm.usub.sat.i64(i64 %length, i64 %offset)
  %inside = icmp uge i64 %left, %bytes
  br i1 %inside, label %within, label %beyond
within:
  ret ptr %real
beyond:
  %nowhere = inttoptr i64 {NOWHERE.address} to ptr
  call void @llvm.memset.p0.i64(ptr %nowhere, i8 0, i64 %bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %nowhere, ptr %real, i64 %left, i1 false)
  ret ptr %nowhere
}}
"""


def _table(values):
    return f"<{len(values)} x i32> <{', '.join(f'i32 {int(value)}' for value in values)}>"


def _mfma_f32():
    """16x16x4: lane 16k + i has A[i][k] and B[k][i]. Lane 16r + j has C[4r to 4r + 3][j]."""
    lines = [
        "%lane = call i32 @emu.lane()",
        "%box = call ptr @emu.mailbox()",
        "%outer = and i32 %lane, 15",
        "%k = lshr i32 %lane, 4",
        "%k4 = shl i32 %k, 2",
        "%boxb = getelementptr float, ptr %box, i32 64",
        "%toa = getelementptr [4 x float], ptr %box, i32 %outer, i32 %k",
        "%tob = getelementptr [4 x float], ptr %boxb, i32 %outer, i32 %k",
        "store float %a, ptr %toa",
        "store float %b, ptr %tob",
        "call void @emu.at_line(i64 2)",
        "call void @emu.meet()",
        "%fromb = getelementptr [4 x float], ptr %boxb, i32 %outer",
        "%column = load <4 x float>, ptr %fromb, align 4",
        "%rows = getelementptr [4 x float], ptr %box, i32 %k4",
    ]
    for i in range(4):
        lines += [
            f"%from{i} = getelementptr [4 x float], ptr %rows, i32 {i}",
            f"%row{i} = load <4 x float>, ptr %from{i}, align 4",
            f"%p{i} = fmul <4 x float> %row{i}, %column",
            f"%old{i} = extractelement <4 x float> %c0, i32 {i}",
            f"%new{i} = call float @llvm.vector.reduce.fadd(float %old{i}, <4 x float> %p{i})",
            f"%c{i + 1} = insertelement <4 x float> %c{i}, float %new{i}, i32 {i}",
        ]
    parameters = "float %a, float %b, <4 x float> %c0, i32 %cbsz, i32 %abid, i32 %blgp"
    return "<4 x float>", parameters, [*lines, "ret <4 x float> %c4"]


def _moved(kind, sources, kept):
    """Each lane gets `%value` from its source, 0 if that is negative, or `%old` if it is `kept`."""
    return [
        "%lane = call i32 @emu.lane()",
        f"%source = extractelement {_table(sources)}, i32 %lane",
        f"%keep = extractelement {_table(kept)}, i32 %lane",
        f"%word = bitcast {kind} %value to i32",
        "call void @emu.at_line(i64 2)",
        "%got = call i32 @emu.exchange(i32 %word, i32 %source)",
        "%missing = icmp slt i32 %source, 0",
        "%bits = select i1 %missing, i32 0, i32 %got",
        f"%new = bitcast i32 %bits to {kind}",
        "%keeps = trunc i32 %keep to i1",
        f"%r = select i1 %keeps, {kind} %old, {kind} %new",
        f"ret {kind} %r",
    ]


def _dpp(kind, control, rows, banks, zero_if_missing):
    lane = np.arange(64)
    place, row, by = lane % 16, lane // 16, control % 16
    sources = {
        0x100: np.where(place + by < 16, lane + by, -1),
        0x110: np.where(place >= by, lane - by, -1),
        0x120: 16 * row + (place - by) % 16,
        0x140: [lane ^ 15, lane ^ 7, 16 * row - 1, np.where(row > 1, 31, -1)][by % 4],
    }
    quads = lane & ~3 | (control >> 2 * (lane % 4)) & 3
    source = quads if control < 0x100 else sources[control - by]
    disabled = (rows >> row) & (banks >> place // 4) & 1 == 0
    kept = disabled if zero_if_missing else disabled | (source < 0)
    parameters = f"{kind} %old, {kind} %value, i32 %control, i32 %rows, i32 %banks, i1 %bound"
    return kind, parameters, _moved(kind, source, kept)


def _hidden_arguments():
    """Those of code object version 5 begin with the grid, in i32, and the size, in i16."""
    lines = []
    for axis in range(3):
        lines += [
            f"%count{axis} = call i32 @emu.read(ptr @emu.grid, i64 {axis})",
            f"store i32 %count{axis}, ptr getelementptr (i32, ptr @fake.hidden, i64 {axis})",
            f"%size{axis} = call i32 @emu.read(ptr @emu.size, i64 {axis})",
            f"%short{axis} = trunc i32 %size{axis} to i16",
            f"store i16 %short{axis}, ptr getelementptr (i16, ptr @fake.hidden, i64 {6 + axis})",
        ]
    return "ptr", "", [*lines, "ret ptr @fake.hidden"]


def _definition(name, arguments):
    """A function that does what this call of an intrinsic does, if the emulator lacks one."""
    numbers = [int(n) for n in re.findall(r"i32 (-?\d+)(?:,|$)", arguments)]
    kind, none = "float" if name.endswith(".f32") else "i32", [False] * 64
    if name == "mfma.f32.16x16x4f32":
        return _mfma_f32()
    if name == "rsqrt.approx.f":
        lines = ["%root = call float @llvm.sqrt.f32(float %x)", "%r = fdiv float 1.0, %root"]
        return "float", "float %x", [*lines, "ret float %r"]
    if name == "implicitarg.ptr":
        return _hidden_arguments()
    if name in ("update.dpp.f32", "update.dpp.i32"):
        return _dpp(kind, *numbers[-3:], arguments.endswith("true"))
    if name in ("readlane.f32", "readlane.i32") and numbers:
        lines = [f"%old = freeze {kind} %value", *_moved(kind, numbers[-1:] * 64, none)]
        return kind, f"{kind} %value, i32 %from", lines
    if name == "readfirstlane.i32":  # IREE uses it on values that all lanes have.
        return "i32", "i32 %value", ["ret i32 %value"]
    if name in ("permlanex16.f32", "permlanex16.i32"):
        chosen = numbers[-2] % 2**32 | numbers[-1] % 2**32 << 32
        sources = [(lane & 48 ^ 16) + (chosen >> lane % 16 * 4 & 15) for lane in range(64)]
        parameters = f"{kind} %old, {kind} %value, i32 %low, i32 %high, i1 %fetch, i1 %bound"
        return kind, parameters, _moved(kind, sources, none)
    if name in ("mbcnt.lo", "mbcnt.hi") and numbers[:1] == [-1]:
        count = "umin" if name == "mbcnt.lo" else "usub.sat"
        lines = ["%lane = call i32 @emu.lane()", f"%n = call i32 @llvm.{count}(i32 %lane, i32 32)"]
        return "i32", "i32 %mask, i32 %base", [*lines, "%r = add i32 %n, %base", "ret i32 %r"]
    return None


def _older_floats(line):
    """IREE's LLVM is newer than the emulator's, and spells floating-point constants in new ways."""

    def spelt(found):
        if not (types := re.findall(r"\b(?:half|bfloat|float|double)\b", line[: found.start()])):
            return found[0]
        kind = np.dtype({**FLOATS, "bfloat": ml_dtypes.bfloat16}[types[-1]])
        if found[0].startswith("f0x"):
            value = np.array(int(found[0][3:], 16), f"u{kind.itemsize}").view(kind)
        else:
            value = np.array(float(found[0].replace("qnan", "nan"))).astype(kind)
        if kind.itemsize == 2:
            return f"0x{'H' if types[-1] == 'half' else 'R'}{int(value.view('u2')):04X}"
        return f"0x{int(value.astype('f8').view('u8')):016X}"

    return _FLOAT.sub(spelt, line)


def _alone(text, name):
    """The module without its other kernels, and without the shared memory that only they use."""
    text = re.sub(rf'(?ms)^define [^@\n]*_kernel void @(?!"?{re.escape(name)}"?\().*?^}}', "", text)
    for variable in re.findall(r"(?m)^(@\S+) = .*addrspace\(3\)", text):
        if len(re.findall(rf"{re.escape(variable)}(?![\w.])", text)) == 1:
            text = re.sub(rf"(?m)^{re.escape(variable)} = .*", "", text)
    return text


def _masked(name, action, vector, space):
    """A masked access as one plain access for each element, which the emulator then checks."""
    count, element = re.findall(r"\w+", vector)[::2]
    pointer, mask = f"ptr addrspace({space})", f"<{count} x i8>"
    scattered, loads = action in ("gather", "scatter"), action in ("gather", "load")
    places = f"<{count} x {pointer}>" if scattered else pointer
    taken = [f"{places} %places", f"{mask} %mask"]
    taken.insert(2 if loads else 0, f"{vector} %values")
    place = "extractelement" if scattered else f"getelementptr {element},"
    access = f"store {element} %old, {pointer} %place, align 1\n%new = freeze {element} %old"
    return f"""
define internal {vector if loads else "void"} {name}({", ".join(taken)}) {{
start:
  br label %each
each:
  %i = phi i32 [0, %start], [%next, %done]
  %so.far = phi {vector} [%values, %start], [%result, %done]
  %old = extractelement {vector} %so.far, i32 %i
  %byte = extractelement {mask} %mask, i32 %i
  %wanted = trunc i8 %byte to i1
  br i1 %wanted, label %access, label %done
access:
  %place = {place} {places} %places, i32 %i
  {f"%new = load {element}, {pointer} %place, align 1" if loads else access}
  br label %done
done:
  %value = phi {element} [%old, %each], [%new, %access]
  %result = insertelement {vector} %so.far, {element} %value, i32 %i
  %next = add i32 %i, 1
  %more = icmp ult i32 %next, {count}
  br i1 %more, label %each, label %end
end:
  ret {f"{vector} %result" if loads else "void"}
}}"""


def _without_masks(text):
    declared = r"(?m)^declare (?:void )?[^<\n]*(<\d+ x \w+>).*"

    def defined(line):
        found = re.search(r"@llvm\.masked\.(load|store|gather|scatter)\.[\w.]+p(\d)", line[0])
        return _masked(found[0], found[1], line[1], found[2]) if found else line[0]

    def widened(call):
        """LLVM aborts where AVX-512 code passes a mask of one bit to a function."""
        before, count, mask, name = *call.groups(), f"%fake.mask{call.start()}"
        return (
            f"{name} = zext <{count} x i1> {mask} to <{count} x i8>\n{before}<{count} x i8> {name}"
        )

    masked = r"(?m)^(.*\bcall .*@llvm\.masked\..*)<(\d+) x i1> (<[^>]*>|splat \(.*?\)|[^,)]+)"
    text = re.sub(masked, widened, text)
    return re.sub(declared, defined, text).replace("@llvm.masked.", "@fake.masked.")


def _without_descriptors(text):
    """Beyond the end of a buffer descriptor, a load gives zeros and a store is dropped."""

    def described(call):
        base, bits, size = call.groups()
        wide = f"zext i32 {size} to i64" if bits == "32" else f"bitcast i64 {size} to i64"
        name = f"%fake.size{call.start()}"
        result = call[0].partition("=")[0]
        return f"  {name} = {wide}\n{result}= call ptr @fake.descriptor(ptr {base}, i64 {name})"

    def resolved(access):
        start, _, kind, pointer = access.groups()
        name = f"%fake.at{access.start()}"
        found = f"{name} = call ptr @fake.resolve(ptr {pointer}, i64 {size_of(kind)})"
        return f"  {found}\n{start}ptr addrspace(1) {name}"

    making = (
        r"(?m)^.*call .*@llvm\.amdgcn\.make\.buffer\.rsrc[^%]*(%[\w.]+), i16 \S+, i(\d+) (\S+), .*"
    )
    return _BUFFER_ACCESS.sub(resolved, re.sub(making, described, text)) + _BUFFERS


def adapted(text, name):
    """A module that holds the kernel `name`, and that the emulator can translate."""
    text, defined = _HINTS.sub("", _alone(text, name)), {}
    text = re.sub(r"(call void @llvm\.amdgcn\.s\.barrier)\.wait\(.*?\)", r"\1()", text)
    text = _without_masks("\n".join(map(_older_floats, text.splitlines())))
    if "addrspace(7)" in text:
        text = _without_descriptors(text)

    def replaced(call):
        if not (found := _definition(call[2], call[3])):
            return call[0]
        result, parameters, lines = found
        body = "\n".join([f"({parameters}) {{", *lines, "}"])
        function = defined.setdefault((result, body), f"@fake.{len(defined)}")
        return f"{call[1]}{function}({call[3]})"

    text = re.sub(r"(\bcall [^@\n]*)@llvm\.(?:amdgcn|nvvm)\.([\w.]+)\((.*)\)", replaced, text)
    functions = (f"define internal {kind} {each}{body}" for (kind, body), each in defined.items())
    return "\n".join(
        [text, *functions, "@fake.hidden = internal global [64 x i32] zeroinitializer"]
    )
