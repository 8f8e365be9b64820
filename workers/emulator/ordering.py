"""Finds races on shared memory between warps that synchronise in pairs, by vector clocks.

An agent is a warp or an `mbarrier`. What a tensor copy writes belongs to the barrier that it
completes on, at the time of that phase's end.
"""

import numpy as np

from tilefarm.workers.emulator.errors import Violation

CELL_BYTES = 2
MOST_WARPS, MOST_AGENTS = 32, 160
# A clock has two rows of each agent's time: what is ordered before ordinary accesses, and what is
# also ordered before those of the asynchronous proxy, which are tensor copies and `wgmma`.
ORDINARY, ASYNCHRONOUS = 0, 1


def new_clock() -> np.ndarray:
    return np.zeros((2, MOST_AGENTS), np.int32)


class SharedMemory:
    """One workgroup's shared memory, with who last wrote and read each cell, and when."""

    def __init__(self, size: int) -> None:
        count = -(-size // CELL_BYTES)
        self.bytes = np.full(count * CELL_BYTES, 0xFF, np.uint8)  # reads as NaN
        self.being_read = np.zeros(count, np.int16)  # by products that nobody has waited for
        self._writer, self._written = np.zeros(count, np.int16), np.zeros(count, np.int32)
        self._read: dict[int, np.ndarray] = {}

    @property
    def cells(self) -> np.ndarray:
        return self.bytes.view(np.uint16)

    def move_to(self, memory: np.ndarray) -> np.ndarray:
        """Keep the contents in `memory` from now on. Returns the memory that they were in."""
        memory[:] = self.bytes
        before, self.bytes = self.bytes, memory
        return before

    def span(self, start: int, size: int) -> np.ndarray:
        """The cells that hold `size` bytes from `start`."""
        return np.arange(start // CELL_BYTES, -(-(start + size) // CELL_BYTES))

    def check_read(self, cells: np.ndarray, times: np.ndarray) -> None:
        """Raise Violation unless a reader who knows of `times` is after each cell's last write."""
        if cells.max() >= len(self.cells):
            raise Violation(f"an access outside shared memory, at byte {cells.max() * CELL_BYTES}")
        _refuse(cells, self._written[cells] > times[self._writer[cells]])

    def note_read(self, cells: np.ndarray, agent: int, time: int) -> None:
        if agent not in self._read:
            self._read[agent] = np.zeros(len(self.cells), np.int32)
        self._read[agent][cells] = time

    def write(self, cells: np.ndarray, times: np.ndarray, agent: int, time: int) -> None:
        """Check a write by one who knows of `times`, and record it as `agent`'s."""
        self.check_read(cells, times)
        _refuse(cells, self.being_read[cells] > 0)
        for reader, read in self._read.items():
            _refuse(cells, read[cells] > times[reader])
        self._writer[cells], self._written[cells] = agent, time


def _refuse(cells: np.ndarray, racing: np.ndarray) -> None:
    if racing.any():
        raise Violation(f"a race on byte {cells[racing].min() * CELL_BYTES} of shared memory")
