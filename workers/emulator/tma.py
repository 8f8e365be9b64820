"""Tensor maps and tensor copies, as the PTX manual describes them."""

import numpy as np

from tilefarm.workers.emulator.cluster import WINDOW_BYTES, Cluster, Warp
from tilefarm.workers.emulator.errors import Violation
from tilefarm.workers.emulator.ordering import CELL_BYTES, ORDINARY

MAP_BYTES = 128
# The hardware's layout of a map is not published, and no instruction depends on it.
_MAP = np.dtype(
    [
        ("global_address", "u8"),
        ("global_stride", "u8", 4),
        *((name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")),
        *((name, "u4") for name in ("rank", "elemtype", "swizzle_mode")),
    ]
)
_SIXTEEN_BITS = (1, 6, 10)  # the element types u16, f16 and bf16


def swizzled(addresses: np.ndarray, line_bytes: int) -> np.ndarray:
    """A swizzle permutes chunks of 16 bytes by the bits of the address above the seventh."""
    return addresses ^ (addresses >> 7) % (line_bytes // 16) << 4


def _draft(warp: Warp, address: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells and the bytes of a tensor map that is being written in shared memory."""
    memory, start = warp.group.memory, address % WINDOW_BYTES
    if start % MAP_BYTES:
        raise Violation("a misaligned access")
    return memory.span(start, MAP_BYTES), memory.bytes[start : start + MAP_BYTES]


def replace(warp: Warp, field: str, address: int, *values: int) -> None:
    """`tensormap.replace`: set one field of a draft. An axis may come before the value."""
    cells, data = _draft(warp, address)
    warp.write(cells)
    data[: _MAP.itemsize].view(_MAP)[field][(0, *values[:-1])] = values[-1]


def publish(cluster: Cluster, warp: Warp, place: int, address: int) -> None:
    """`tensormap.cp_fenceproxy`: copy a draft from shared memory to `place` in global memory."""
    cells, data = _draft(warp, address)
    warp.read(cells)
    cluster.global_bytes(place, MAP_BYTES, writes=True)[:] = data


def acquire(cluster: Cluster, warp: Warp, place: int) -> None:
    """The fence after which a workgroup's copies see the tensor map as it is now."""
    warp.group.tensor_maps[place] = cluster.global_bytes(place, _MAP.itemsize).view(_MAP).copy()


def _box(cluster: Cluster, tensor: np.void, at: list[int]) -> np.ndarray:
    """The elements of the box at `at`, with zeros for those outside the tensor."""
    rank, address = len(at), int(tensor["global_address"])
    strides, box = [CELL_BYTES, *map(int, tensor["global_stride"])][:rank], tensor["box_dim"][:rank]
    valid = (
        tensor["rank"] == rank - 1
        and tensor["elemtype"] in _SIXTEEN_BITS
        and all(each % 16 == 0 for each in (address, *strides[1:], at[0] * CELL_BYTES))
        and all(1 <= each <= 256 for each in box)
        and all(tensor["element_stride"][:rank] == 1)
        and all(tensor["global_dim"][:rank] > 0)
        and box[0] * CELL_BYTES == 16 << tensor["swizzle_mode"]
    )
    if not valid:
        raise Violation("a tensor map that the copy cannot use")
    sides = zip(at, box, tensor["global_dim"], strict=False)
    counts = [max(0, min(int(size), int(extent) - first)) for first, size, extent in sides]
    found = np.zeros(box[::-1], np.uint16)
    if all(counts):
        start = address + sum(first * stride for first, stride in zip(at, strides, strict=True))
        size = sum((count - 1) * stride for count, stride in zip(counts, strides, strict=True))
        data = cluster.global_bytes(start, size + CELL_BYTES)
        inside = np.ndarray(counts[::-1], np.uint16, data, strides=strides[::-1])
        found[tuple(map(slice, counts[::-1]))] = inside
    return found


def copy(
    cluster: Cluster, warp: Warp, target: int, place: int, at: list[int], barrier: int, mask: int
) -> None:
    """Copy a box to each workgroup in `mask`. It may be read once the barrier's phase has ended."""
    if place not in warp.group.tensor_maps:
        raise Violation("a tensor map is used without the fence that acquires it")
    if target % 128:
        raise Violation("a misaligned access")
    box = _box(cluster, warp.group.tensor_maps[place][0], at)
    addresses = target % WINDOW_BYTES + CELL_BYTES * np.arange(box.size)
    cells = swizzled(addresses, box.shape[-1] * CELL_BYTES) // CELL_BYTES
    for group in (cluster.member(rank) for rank in range(16) if mask >> rank & 1):
        full = cluster.barrier(warp, group, barrier)
        group.memory.write(cells, warp.clock[ORDINARY], full.agent, full.phase + 1)
        group.memory.cells[cells] = box.ravel()
        full.receive(box.nbytes)
