"""Has SentryWard, a static checker of PTX, look for races and deadlocks in one launch.

It has no semantics for `wgmma` or for tensor maps that a kernel builds. `with_stand_ins` puts
accesses that it knows in their places, and leaves every barrier, wait and arrival as it is.
"""

import json
import re

import sentryward

GROUPS = 3  # of products, that the stand-in can have under way
READ_BYTES = 2048  # from the start of each operand: 16 for each thread of a warpgroup


def verdict(folder, ptx, kernel, dispatch, launch):
    """`race_free`, `potential_race`, `not_wellsynced`, or why there is no answer."""
    shape = {
        "grid_dim": kernel.geometry.grid(launch),
        "block_dim": kernel.geometry.workgroup_size,
        "dynamic_shared_bytes": kernel.dynamic_shared_bytes,
    }
    if cluster := re.search(r"\.reqnctapercluster (\d+)", ptx):
        shape["cluster_dim"] = [int(cluster[1]), 1, 1]
    described = {
        "schema": "spverify.kernel-input/v1",
        "launch": shape,
        "declarations": [
            {"parameter": i, "type": "pointer", "space": "global", "object": f"binding{i}"}
            for i in range(dispatch.bindings)
        ],
        "arguments": [
            {"parameter": dispatch.bindings + i, "type": "u32", "value": word}
            for i, word in enumerate(launch.constants)
        ],
    }
    (folder / "kernel.ptx").write_text(ptx)
    (folder / "launch.json").write_text(json.dumps(described))
    return sentryward.verify(folder / "kernel.ptx", input=folder / "launch.json")["result"]


def _read(address):
    """A load, unless the address is -1."""
    load = f"setp.ne.u32 some, {address}, -1; @some ld.shared.b32 word, [{address}];"
    return f"{{ .reg .pred some; .reg .b32 word; {load} }}"


def _products(ptx):
    """A product reads its operands when it starts, and again in the wait that covers it.

    `at_a0` is where the open group reads its left operand, `at_a1` the last committed, and so on.
    """

    def start(found):
        return "".join(
            f"cvt.u32.u64 at_{x}0, {descriptor}; and.b32 at_{x}0, at_{x}0, 0x3FC0;"
            f"mad.lo.u32 at_{x}0, at_{x}0, 16, own; {_read(f'at_{x}0')}"
            for x, descriptor in zip("ab", found.groups(), strict=True)
        )

    def wait(found):
        over = [f"at_{x}{age}" for x in "ab" for age in range(int(found[1]) + 1, GROUPS + 1)]
        # The instruction is `.sync.aligned`, so the warp leaves it together.
        return "".join(f"{_read(at)} mov.b32 {at}, -1;" for at in over) + "bar.warp.sync -1;"

    older = (f"mov.b32 at_{x}{n}, at_{x}{n - 1};" for x in "ab" for n in range(GROUPS, 0, -1))
    ptx = re.sub(r"wgmma\.fence[^;]*;", "", ptx)
    ptx = re.sub(r"wgmma\.mma_async\S+ \{[^}]*\}, (\S+), (\S+), 1[^;]*;", start, ptx)
    ptx = re.sub(r"wgmma\.commit_group[^;]*;", "".join(older), ptx)
    return re.sub(r"wgmma\.wait_group\S+\s+(\d);", wait, ptx)


def _tensor_copies(ptx, box_bytes):
    """Each becomes a bulk copy of as many bytes, and a multicast one for each of two workgroups."""

    def copy(found):
        name, target, barrier = f"cp.async.bulk{found[1]}", found[3], found[4]
        if not found[2]:
            return f"{name} [{target}], [anywhere], {box_bytes}, [{barrier}];"
        return "".join(
            f"{{ .reg .b32 to, bar; mapa.shared::cluster.u32 to, {target}, {rank};"
            f"mapa.shared::cluster.u32 bar, {barrier}, {rank};"
            f"{name} [to], [anywhere], {box_bytes // 2}, [bar]; }}"
            for rank in (0, 1)
        )

    ptx = re.sub(r"(@%\w+ )?(tensormap\.|fence\.proxy\.tensormap|st\.relaxed)[^;]*;", "", ptx)
    ptx = re.sub(r"atom\.relaxed\S+ (\S+),[^;]*;", r"mov.b32 \1, 0;", ptx)  # A lease is granted.
    operands = r"\[(\S+)\], \[[^\]]*\], \[(\S+)\][^;]*;"
    return re.sub(rf"cp\.async\.bulk\.tensor\.\dd(\S+?)(\.multicast\S+)? {operands}", copy, ptx)


def with_stand_ins(ptx, block_bytes):
    """A `wgmma` kernel whose blocks of both operands have this size, and come by one copy each."""
    assert block_bytes >= READ_BYTES
    names = [f"at_{x}{age}" for x in "ab" for age in range(GROUPS + 1)]
    start = "".join(f".reg .b32 {name}; mov.b32 {name}, -1;" for name in names)
    start += ".reg .b32 own; mov.u32 own, %tid.x; and.b32 own, own, 127; shl.b32 own, own, 4;"
    first_binding = re.findall(r"\w+_param_0", ptx)[0]
    start += f".reg .b64 anywhere; ld.param.b64 anywhere, [{first_binding}];\n"
    ptx = _tensor_copies(_products(ptx), block_bytes)
    ptx = re.sub(r"(?<=[ \[])shared(?=[;+\]])", "0", ptx)  # Descriptors need a known address.
    return re.sub(r"^(?=\s*(ld\.param|mov\.))", start, ptx, count=1, flags=re.M)
