"""The AMD intrinsics that Triton uses and our templates do not, as AMD's ISA guides give them."""

import re
from collections.abc import Callable

from tilefarm.codegen.llvm.spelling import size_of
from tilefarm.workers.emulator.triton.function import Function

RESOURCE_BYTES = 2**31 - 2  # Triton gives each buffer this size, and masks by a larger offset.
_HINTS = ("sched.", "iglp.", "s.setprio", "s.barrier.signal")


def _access(f: Function, stores: bool) -> bool:
    """A buffer load or store. Beyond its resource, a store is dropped and a load gives zero."""
    first, kind = (1, f.call.kinds[0]) if stores else (0, f.call.result)
    offset, alignment = f"%a{first + 1}", min(4, size_of(kind))
    value = f.variable(kind, "zeroinitializer")
    with f.when(f.let(f"icmp ult i32 {offset}, {RESOURCE_BYTES}")):
        total = f.let(f"add i32 {offset}, %a{first + 2}")
        address = f.let(f"getelementptr i8, ptr addrspace(1) %a{first}, i32 {total}")
        place = f"ptr addrspace(1) {address}, align {alignment}"
        if stores:
            f.lines.append(f"store {kind} %a0, {place}")
        else:
            f.lines.append(f"store {kind} {f.let(f'load {kind}, {place}')}, ptr {value}")
    return f.give("" if stores else f.let(f"load {kind}, ptr {value}"))


def _dpp_source(control: int) -> Callable[[int], int | None] | None:
    """The lane that each lane reads under a DPP control, or None if that is outside its row."""
    mode, n = control & ~15, control & 15
    if control < 0x100:
        return lambda lane: lane & ~3 | control >> 2 * (lane & 3) & 3
    by_mode: dict[int, Callable[[int], int | None]] = {
        0x100: lambda lane: lane + n if lane % 16 + n < 16 else None,
        0x110: lambda lane: lane - n if lane % 16 >= n else None,
        0x120: lambda lane: lane & ~15 | (lane - n) & 15,
        0x150: lambda lane: lane & ~15 | n,
        0x160: lambda lane: lane ^ n,
    }
    others: dict[int, Callable[[int], int | None]] = {
        0x140: lambda lane: lane ^ 15,
        0x141: lambda lane: lane ^ 7,
        0x142: lambda lane: (lane & ~15) - 1 if lane >= 16 else None,
        0x143: lambda lane: 31 if lane >= 32 else None,
    }
    return by_mode.get(mode) or others.get(control)


def _dpp(f: Function) -> bool:
    """`update.dpp`: each lane reads the lane that the control names.

    A lane that the masks leave out keeps the old value. So does one with no source, unless the last
    argument gives it zero.
    """
    (control, rows, banks), kind = map(int, f.call.values[2:5]), f.call.result
    if not (source := _dpp_source(control)):
        return False
    lanes, zeroes = range(f.subgroup_size), f.call.values[5] == "true"
    enabled = [rows >> (lane // 16) & banks >> (lane // 4 % 4) & 1 for lane in lanes]
    moved = f.from_lane(kind, "%a1", f.by_lane([source(lane) or 0 for lane in lanes]))
    missing = f.let(f"trunc i32 {f.by_lane([int(source(n) is None) for n in lanes])} to i1")
    instead = "zeroinitializer" if zeroes else "%a0"
    moved = f.let(f"select i1 {missing}, {kind} {instead}, {kind} {moved}")
    writes = f.let(f"trunc i32 {f.by_lane(enabled)} to i1")
    return f.give(f.let(f"select i1 {writes}, {kind} {moved}, {kind} %a0"))


def _across_rows(f: Function) -> bool:
    """`permlanex16` reads the other row of 16 lanes, at the places in two words of nibbles."""
    low, high = (int(word) % 2**32 for word in f.call.values[2:4])
    places = high << 32 | low
    sources = [(n ^ 16) & ~15 | places >> 4 * (n % 16) & 15 for n in range(f.subgroup_size)]
    return f.give(f.from_lane(f.call.result, "%a1", f.by_lane(sources)))


def _swizzle(f: Function) -> bool:
    """`ds_swizzle`, in its mode of bit masks.

    In each 32 lanes, the source is the lane's number under an and, an or and an exclusive or.
    """
    if (pattern := int(f.call.values[1])) >> 15:
        return False
    keep, raised, flipped = (pattern >> shift & 31 for shift in (0, 5, 10))
    sources = [n & ~31 | (n & keep | raised) ^ flipped for n in range(f.subgroup_size)]
    return f.give(f.from_lane("i32", "%a0", f.by_lane(sources)))


def _bytes(f: Function) -> bool:
    """`perm` picks each byte of its result from the eight of its operands, the second's first."""
    high, low = (f.let(f"bitcast i32 %a{i} to <4 x i8>") for i in (0, 1))
    order = ", ".join(f"i32 {i}" for i in range(8))
    both = f.let(f"shufflevector <4 x i8> {low}, <4 x i8> {high}, <8 x i32> <{order}>")
    selectors, result = f.let("bitcast i32 %a2 to <4 x i8>"), "poison"
    for i in range(4):
        selector = f.let(f"extractelement <4 x i8> {selectors}, i32 {i}")
        byte = f.let(f"extractelement <8 x i8> {both}, i8 {selector}")
        result = f.let(f"insertelement <4 x i8> {result}, i8 {byte}, i32 {i}")
    return f.give(f.let(f"bitcast <4 x i8> {result} to i32"))


def define(f: Function) -> bool:
    """Write the function's body, or return False."""
    name, values = f.call.name.removeprefix("amdgcn."), f.call.values
    if name.startswith(_HINTS):
        return f.give()
    if name == "s.barrier.wait":
        f.lines.append("call void @llvm.amdgcn.s.barrier()")
        return f.give()
    if name == "wave.barrier":
        return f.meet()
    if name == "wave.id":
        thread = f.let("call i32 @llvm.amdgcn.workitem.id.x()")
        return f.give(f.let(f"udiv i32 {thread}, {f.subgroup_size}"))
    if name.startswith("make.buffer.rsrc") and values[1:3] == ["0", str(RESOURCE_BYTES)]:
        return f.give("%a0")
    if access := re.match(r"raw\.ptr\.buffer\.(load|store)\.v?\d*[ifb]", name):
        return _access(f, access[1] == "store")
    if read := re.fullmatch(r"read(first)?lane\.[if]32", name):
        return f.give(f.from_lane(f.call.result, "%a0", "0" if read[1] else "%a1"))
    if name == "exp2.f32":
        return f.give(f.let("call float @llvm.exp2.f32(float %a0)"))
    writers = {"ds.swizzle": _swizzle, "perm": _bytes}
    for kind in ("i32", "f32"):
        writers |= {f"update.dpp.{kind}": _dpp, f"permlanex16.{kind}": _across_rows}
    return name in writers and writers[name](f)
