"""How well a kernel uses memory, from the addresses of its first subgroup. No data is needed.

A request is one load or store, as executed once by the lanes of a subgroup. Caches are left out.
"""

import mmap
from dataclasses import dataclass

import numpy as np

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.targets import Target
from tilefarm.workers.checking.case import regions
from tilefarm.workers.emulator.cluster import Span
from tilefarm.workers.emulator.machine import Emulator
from tilefarm.workers.emulator.tensor_core import chip_of

SECTOR_BYTES, BANKS, BANK_BYTES = 32, 32, 4
LOG_ROWS = 1 << 20
# AMD's caches fetch whole lines, which have 128 bytes on the other chips.
_LINE_BYTES = {"gfx908": 64, "gfx90a": 64}


@dataclass(frozen=True)
class Traffic:
    """What one subgroup's loads fetch and use, and how often its lanes meet in a bank."""

    fetched: dict[int, int]  # by binding: the bytes of the sectors or lines that loads touch
    used: dict[int, int]  # by binding: the bytes that loads ask for
    bank_conflicts: float | None  # extra passes over shared memory, per pass that is needed

    def columns(self) -> dict[str, float]:
        """The figures that a trial stores, as far as they are known."""
        found = {} if self.bank_conflicts is None else {"bank_conflicts": self.bank_conflicts}
        if used := sum(self.used.values()):
            found["fetched_per_byte"] = sum(self.fetched.values()) / used
        return found


def _distinct(*columns: np.ndarray) -> np.ndarray:
    """The distinct rows of some columns, as columns."""
    rows = np.stack(columns)[:, np.lexsort(columns[::-1])]
    return rows[:, np.concatenate([[True], (np.diff(rows) != 0).any(0)])[: rows.shape[1]]]


def _requests(line: np.ndarray, lane: np.ndarray) -> np.ndarray:
    """A number for each access, shared by the lanes' nth executions of one line."""
    key = line * 64 + lane
    order = np.argsort(key, kind="stable")
    nth = np.empty_like(order)
    nth[order] = np.arange(len(key)) - np.searchsorted(key[order], key[order])
    return line * LOG_ROWS + nth


def _blocks(
    group: np.ndarray, address: np.ndarray, size: np.ndarray, block: int
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct blocks of memory that each group of accesses touches."""
    first, counts = address // block, (address + size - 1) // block - address // block + 1
    access = np.repeat(np.arange(len(first)), counts)
    steps = np.arange(len(access)) - np.repeat(np.cumsum(counts) - counts, counts)
    groups, blocks = _distinct(group[access], first[access] + steps)
    return groups, blocks


def _conflicts(
    request: np.ndarray, lane: np.ndarray, address: np.ndarray, size: np.ndarray, banks: int
) -> float:
    """The extra passes over shared memory, for each that is needed.

    The lanes go in turns that fill the banks once. A turn takes as many passes as the most distinct
    words that it needs from one bank.
    """
    per_turn = np.maximum(1, banks * BANK_BYTES // np.maximum(size, BANK_BYTES))
    turn, word = _blocks(request * 64 + lane // per_turn, address, size, BANK_BYTES)
    turns, number = np.unique(turn, return_inverse=True)
    load = np.bincount(number * banks + word % banks, minlength=len(turns) * banks)
    return float(load.reshape(-1, banks).max(1).mean() - 1)


def measure(kernel: Kernel, dispatch: Dispatch, launch: Launch) -> Traffic:
    """Run the first workgroup on zeros, and count its traffic. Raises Fault."""
    parts, grid = regions(dispatch, launch), kernel.geometry.grid(launch)
    ends = [
        max([1, *(p.start + p.size for p in parts if p.binding == i)])
        for i in range(dispatch.bindings)
    ]
    memory = [np.frombuffer(mmap.mmap(-1, end, mmap.MAP_PRIVATE), np.uint8) for end in ends]
    bases = [block.ctypes.data for block in memory]
    spans = [Span(bases[part.binding] + part.start, part.size, part.written) for part in parts]
    emulator = Emulator.of(kernel)
    if emulator.translation.instructions:  # Its operands do not pass through its threads.
        return Traffic({}, {}, None)
    log, arguments = np.zeros((LOG_ROWS, 5), np.int64), [*bases, *kernel.words(launch)]
    size, first = kernel.geometry.workgroup_size, [0] if all(grid) else []
    emulator.launch(grid, size, arguments, spans, first, kernel.dynamic_shared_bytes, log)
    if log[-1, 0]:  # Lanes run one after another, so a full log holds only parts of requests.
        return Traffic({}, {}, None)

    line, lane, address, length, written = log[(log[:, 0] > 0) & (log[:, 3] > 0)].T
    binding = np.full(len(line), -1)
    for i, (base, end) in enumerate(zip(bases, ends, strict=True)):
        binding[(address >= base) & (address < base + end)] = i
    # An asynchronous copy is a load and a store on one line.
    request = _requests(line * 2 + written, lane)
    chip = chip_of(kernel.llvm)
    target = Target("hip" if chip.startswith("gfx") else "cuda", chip)
    sector = SECTOR_BYTES if target.kind == "cuda" else _LINE_BYTES.get(chip, 128)
    fetched, used = {}, {}
    for i in np.unique(binding[(binding >= 0) & (written == 0)]):
        loads = [column[(binding == i) & (written == 0)] for column in (request, address, length)]
        fetched[int(i)] = sector * len(_blocks(loads[0], loads[1], loads[2], sector)[0])
        used[int(i)] = int(_distinct(*loads)[2].sum())
    shared = [column[binding < 0] for column in (request, lane, address, length)]
    if not len(shared[0]):
        return Traffic(fetched, used, None)
    conflicts = _conflicts(
        shared[0], shared[1], shared[2], shared[3], target.banks_bytes // BANK_BYTES
    )
    return Traffic(fetched, used, conflicts)
