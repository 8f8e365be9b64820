"""gfx950's ways into and out of shared memory, as LLVM IR over the runtime's operations."""

# The hardware takes one address for the subgroup, and adds 16 bytes for each lane. Each load is a
# group of its own, since `s_waitcnt` counts loads. Shared memory lies within 4 GiB on the host.
_DIRECT_LOAD = """%address = ptrtoint ptr %to to i32
    %first = call i32 @emu.exchange(i32 %address, i32 0)
    %lane = call i32 @emu.lane()
    %along = mul i32 %lane, 16
    %base = sub i32 %first, %address
    %row = add i32 %base, %offset
    %moved = add i32 %row, %along
    %target = getelementptr i8, ptr %to, i32 %moved
    %source = getelementptr i8, ptr %from, i32 %offset
    call void @emu.start_copy(ptr %target, ptr %source, i32 %bytes)
    call void @emu.commit_copies()
    ret void"""

# Bits 0 to 3 and 14 to 15 count the loads that may stay under way. Loads into registers count too
# on a card, which only makes a direct load land sooner than it does here.
_WAIT = """%low = and i32 %counts, 15
    %shifted = lshr i32 %counts, 10
    %high = and i32 %shifted, 48
    %newest = or i32 %low, %high
    call void @emu.await_copies(i32 %newest)
    ret void"""

# Each lane reads four elements. Those of 16 lanes, in order, are four rows of 16, and each lane
# gets the column of its own number.
_TURNING_READ = """%lane = call i32 @emu.lane()
    %box = call ptr @emu.mailbox()
    %four = call i64 @emu.read_quad(ptr %from)
    %mine = getelementptr i64, ptr %box, i32 %lane
    store i64 %four, ptr %mine
    call void @emu.meet()
    %group = lshr i32 %lane, 4
    %column = and i32 %lane, 15
    %r0 = freeze <4 x i16> poison"""
_ROW = """%p{i} = getelementptr [4 x [16 x i16]], ptr %box, i32 %group, i32 {i}, i32 %column
    %e{i} = load i16, ptr %p{i}
    %r{j} = insertelement <4 x i16> %r{i}, i16 %e{i}, i32 {i}"""


def definitions() -> dict[str, tuple[str, str, list[str]]]:
    """Each intrinsic's result type, its parameters and the lines of its body, by its name."""
    load = "ptr %from, ptr %to, i32 %bytes, i32 %offset, i32 %policy"
    found = {
        "amdgcn.global.load.lds": ("void", load, [_DIRECT_LOAD]),
        "amdgcn.s.waitcnt": ("void", "i32 %counts", [_WAIT]),
    }
    turned = [_TURNING_READ, *(_ROW.format(i=i, j=i + 1) for i in range(4))]
    for name, element in (("i16", "i16"), ("f16", "half"), ("bf16", "bfloat")):
        kind = f"<4 x {element}>"
        result = [f"%r = bitcast <4 x i16> %r4 to {kind}", f"ret {kind} %r"]
        found[f"amdgcn.ds.read.tr16.b64.v4{name}"] = (kind, "ptr %from", [*turned, *result])
    return found
