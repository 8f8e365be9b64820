"""Triton's `wgmma`, respelt as our own template writes it, where the two differ."""

import re
from collections.abc import Sequence

from tilefarm.workers.emulator.triton.function import Function

_PROXY_FENCE = "fence.proxy.async.shared::cta;"
_INTRINSICS = {
    "nvvm.fence.proxy.async.shared_cta": [_PROXY_FENCE],
    # Triton 3.6 puts no proxy fence between `cp.async` and `wgmma`, whatever the config.
    "nvvm.wgmma.fence.sync.aligned": [_PROXY_FENCE, "wgmma.fence.sync.aligned;"],
    "nvvm.wgmma.commit_group.sync.aligned": ["wgmma.commit_group.sync.aligned;"],
}
_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned \d+;")
_MULTIPLY = re.compile(r"(wgmma\.mma_async\S+f16 \{[^}]*\}), \$(\d+), \$\d+, (\$?\d+), (.*)")


def _on_sums(
    f: Function, text: str, sums: Sequence[str], descriptors: Sequence[str] = ()
) -> list[str]:
    """An instruction that reads and writes `sums`."""
    count = len(sums)
    constraints = ",".join([*["=f"] * count, *["l"] * len(descriptors), *map(str, range(count))])
    arguments = ", ".join([*(f"i64 {x}" for x in descriptors), *(f"float {x}" for x in sums)])
    whole = f"{{{', '.join(['float'] * count)}}}"
    result = f.let(f'call {whole} asm sideeffect "{text}", "{constraints}"({arguments})')
    return [f.let(f"extractvalue {whole} {result}, {i}") for i in range(count)]


def _wait(f: Function, text: str) -> bool:
    """Triton also passes the operands' addresses through the wait, to keep them alive."""
    values = {i: f"%a{i}" for i in range(len(f.call.kinds))}
    sums = [i for i in values if f.call.kinds[i] == "float"]
    values |= zip(sums, _on_sums(f, text, [values[i] for i in sums]), strict=True)
    return f.give(f.packed(f.call.kinds, list(values.values())))


def _multiply(f: Function, head: str, left: str, adds: str, rest: str) -> bool:
    """`adds` is the flag or the operand that says whether the earlier sums count."""
    count = f.call.result.count("float")
    first, sums = int(left) - count, ["0.0"] * count
    if adds != "0":
        flag = f"%a{int(adds[1:]) - count}" if adds.startswith("$") else "true"
        sums = [f.let(f"select i1 {flag}, float %a{i}, float 0.0") for i in range(count)]
    text = f"{head}, ${count}, ${count + 1}, 1, {rest}"
    return f.give(
        f.packed(["float"] * count, _on_sums(f, text, sums, [f"%a{first}", f"%a{first + 1}"]))
    )


def define(f: Function) -> bool:
    """Write the function's body, or return False."""
    if texts := _INTRINSICS.get(f.call.name):
        f.lines += [f'call void asm sideeffect "{text}", ""()' for text in texts]
        return f.give()
    if wait := _WAIT.search(f.call.name):
        return _wait(f, wait[0])
    product = _MULTIPLY.fullmatch(f.call.name)
    return product is not None and _multiply(f, *product.groups())
