"""What each of Hopper's instructions does for the lanes of a warp that wait at it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from tilefarm.workers.emulator import tma
from tilefarm.workers.emulator.cluster import WINDOW_BYTES, Cluster, Warp
from tilefarm.workers.emulator.errors import NotEmulated, Violation
from tilefarm.workers.emulator.inline_ptx import Instruction
from tilefarm.workers.emulator.wgmma import Products


@dataclass
class Request:
    """Some lanes of a warp at one instruction. `groups` is what its pattern matched."""

    cluster: Cluster
    warp: Warp
    products: Products
    instruction: Instruction
    lanes: np.ndarray
    groups: tuple[str, ...]

    def of(self, lane: int) -> list[int]:
        """One lane's operands."""
        return self.instruction.values(self.warp.requests[lane])

    @cached_property
    def first(self) -> list[int]:
        """The operands of the first lane, for an instruction at which all lanes have the same."""
        return self.of(self.lanes[0])


# A handler returns True where the lanes must go on waiting.
Handler = Callable[[Request], bool | None]
_HANDLERS: dict[str, Handler] = {}
# The whole warp must come to these together.
COLLECTIVE = re.compile(r".*\.aligned\b|elect\.|bar\.warp")


def _serves(pattern: str) -> Callable[[Handler], Handler]:
    """Register a function as the handler of the opcodes that match `pattern`."""
    return lambda handler: _HANDLERS.setdefault(pattern, handler)


@cache
def handler_of(opcode: str) -> tuple[Handler, tuple[str, ...]] | None:
    """An opcode's handler and the groups that its pattern matched, or None if it has none."""
    matches = ((handler, re.fullmatch(pattern, opcode)) for pattern, handler in _HANDLERS.items())
    return next(((handler, found.groups()) for handler, found in matches if found), None)


@_serves(r"bar\.warp\.sync|cp\.async\.bulk\.(?:commit_group|wait_group\.read)")
def _meet(_: Request) -> None:
    """The lanes have met. No copy that the emulator has joins a bulk group."""


@_serves(r"elect\.sync")
def _elect(r: Request) -> None:
    *results, _ = r.instruction.operands
    r.warp.requests[:, : len(results)] = 0  # The first lane is chosen. The last result says so.
    r.warp.requests[0, len(results) - 1] = 1


@_serves(r"fence\.proxy\.async\.shared::cta")
def _fence_proxy(r: Request) -> None:
    r.warp.fence_proxy()


@_serves(r"barrier\.cluster\.arrive\.aligned")
def _arrive_at_cluster(r: Request) -> None:
    np.maximum(r.cluster.gathered, r.warp.release(), out=r.cluster.gathered)
    r.warp.cluster_arrivals += 1


@_serves(r"barrier\.cluster\.wait\.aligned")
def _await_cluster(r: Request) -> bool:
    if any(warp.cluster_arrivals < r.warp.cluster_arrivals for warp in r.cluster.warps):
        return True
    r.warp.acquire(r.cluster.gathered)
    return False


@_serves(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _resize_registers(r: Request) -> bool:
    more, group = r.first[0] - r.warp.registers, r.warp.group
    wrong_way = more < 0 if r.groups[0] == "inc" else more > 0
    if wrong_way:
        raise Violation(f"setmaxnreg goes the wrong way from {r.warp.registers} registers")
    if more > group.spare_registers:
        return True
    group.spare_registers, r.warp.registers = group.spare_registers - more, r.first[0]
    return False


@_serves(r"mbarrier\.init\.shared::cta\.b64")
def _init_barrier(r: Request) -> None:
    group, start = r.warp.group, r.first[0] % WINDOW_BYTES
    if start % 8:
        raise Violation("a misaligned access")
    r.warp.write(group.memory.span(start, 8))
    group.barriers[start] = r.cluster.new_barrier(r.first[1])


@_serves(r"mbarrier\.inval\.shared::cta\.b64")
def _end_barrier(r: Request) -> None:
    r.cluster.barrier(r.warp, r.warp.group, r.first[0])
    del r.warp.group.barriers[r.first[0] % WINDOW_BYTES]


@_serves(r"mapa\.shared::cluster\.u32")
def _map_to_rank(r: Request) -> None:
    """The result has the rank above the bits of the byte."""
    requests = r.warp.requests
    requests[r.lanes, 0] = requests[r.lanes, 1] % WINDOW_BYTES + requests[r.lanes, 2] * WINDOW_BYTES


@_serves(r"mbarrier\.arrive(?:\.expect_tx)?\.shared::(cta|cluster)\.b64")
@_serves(r"cp\.async\.mbarrier\.arrive\.noinc\.shared::(cta)\.b64")
def _arrive(r: Request) -> None:
    clock = r.warp.release()
    for address, *expected_bytes in map(r.of, r.lanes):
        remote = r.groups[0] == "cluster"
        group = r.cluster.member(address // WINDOW_BYTES) if remote else r.warp.group
        r.cluster.barrier(r.warp, group, address).arrive(clock, 1, *expected_bytes)


@_serves(r"mbarrier\.try_wait\.parity\.shared::cta\.b64")
def _await_phase(r: Request) -> bool:
    barrier = r.cluster.barrier(r.warp, r.warp.group, r.first[0])
    if barrier.phase % 2 == r.first[1]:
        return True
    r.warp.acquire(barrier.released)
    return False


@_serves(r"atom\.relaxed\.gpu\.global\.exch\.b32")
def _exchange(r: Request) -> None:
    for lane in r.lanes:
        _, address, value = r.of(lane)
        word = r.cluster.global_bytes(address, 4, writes=True).view(np.uint32)
        r.warp.requests[lane, 0], word[0] = word[0], value


@_serves(r"st\.relaxed\.gpu\.global\.b32")
def _store(r: Request) -> None:
    for address, value in map(r.of, r.lanes):
        r.cluster.global_bytes(address, 4, writes=True).view(np.uint32)[0] = value


@_serves(r"tensormap\.replace\.tile\.(\w+)\.shared::cta\.b1024\.b\d\d")
def _replace(r: Request) -> None:
    tma.replace(r.warp, r.groups[0], *r.first)


@_serves(r"tensormap\.cp_fenceproxy\.global\.shared::cta\.tensormap::generic\.release\.gpu\S+")
def _publish(r: Request) -> None:
    tma.publish(r.cluster, r.warp, r.first[0], r.first[1])


@_serves(r"fence\.proxy\.tensormap::generic\.acquire\.gpu")
def _acquire_map(r: Request) -> None:
    tma.acquire(r.cluster, r.warp, r.first[0])


@_serves(r"cp\.async\.bulk\.tensor\.(\d)d\.shared::(?:cta|cluster)\.global\.mbarrier::\S+")
def _copy_tensor(r: Request) -> None:
    rank, own = int(r.groups[0]), 1 << r.cluster.groups.index(r.warp.group)
    for target, place, *rest in map(r.of, r.lanes):
        barrier, mask = [*rest[rank:], own][:2]
        tma.copy(r.cluster, r.warp, target, place, rest[:rank], barrier, mask)


@_serves(r"wgmma\.fence\.sync\.aligned")
def _fence_products(r: Request) -> None:
    r.products.fenced = True


@_serves(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(f16|bf16)\.\2")
def _multiply(r: Request) -> None:
    columns = int(r.groups[0])
    names = r.instruction.operands[columns // 2 :]
    operands = r.instruction.values(r.warp.requests[0], columns // 2)
    if len(operands) == 7:
        left, right, adds, *signs, turn_left, turn_right = operands
        rows = r.products.rows_in_shared_memory(left, turn_left)
    else:
        right, adds, *signs, turn_right = operands[4:]
        rows = r.products.rows_in_registers([int(name[1:]) for name in names[:4]])
    if signs != [1, 1]:
        raise NotEmulated("the emulator has no wgmma that negates an operand")
    r.products.start(r.groups[1], rows, r.products.operand(right, 0, columns, turn_right), adds)
    r.cluster.accesses += 8 * columns


@_serves(r"wgmma\.commit_group\.sync\.aligned")
def _commit_products(r: Request) -> None:
    r.products.commit()


@_serves(r"wgmma\.wait_group\.sync\.aligned")
def _await_products(r: Request) -> None:
    r.products.wait(r.first[-1])
