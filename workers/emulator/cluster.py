"""The state of a cluster of workgroups whose warps wait for each other in more ways than one."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tilefarm.workers.emulator.errors import NotEmulated, Violation
from tilefarm.workers.emulator.ordering import (
    ASYNCHRONOUS,
    MOST_AGENTS,
    MOST_WARPS,
    ORDINARY,
    SharedMemory,
    new_clock,
)

LANES = 32
WINDOW_BYTES = 1 << 18  # The low bits of a 32-bit address are a byte of shared memory.


@dataclass(frozen=True)
class Span:
    """Host memory that stands for a buffer."""

    address: int
    size: int
    writable: bool


class Mbarrier:
    """A barrier in shared memory.

    A phase ends once its arrivals are in, and the bytes that they announced have come.
    """

    def __init__(self, agent: int, arrivals: int) -> None:
        self.agent, self.arrivals = agent, arrivals
        self.missing, self.bytes_due, self.phase = arrivals, 0, 0
        self._gathered, self.released = new_clock(), new_clock()

    def arrive(self, clock: np.ndarray, count: int, expected_bytes: int = 0) -> None:
        """Count arrivals, which may announce bytes. Their `clock` passes to those who wait."""
        if count > self.missing:
            raise Violation("more arrivals than the barrier's phase has room for")
        np.maximum(self._gathered, clock, out=self._gathered)
        self.missing -= count
        self.receive(-expected_bytes)

    def receive(self, size: int) -> None:
        """Count bytes that have landed, and end the phase if nothing else is due."""
        self.bytes_due -= size
        if self.missing == self.bytes_due == 0:
            self.missing, self.phase = self.arrivals, self.phase + 1
            self._gathered[:, self.agent] = self.phase
            self.released = self._gathered.copy()


@dataclass(eq=False)
class Workgroup:
    """One running workgroup: its shared memory, its warps, and the barriers that it has made."""

    number: int  # in the launch
    memory: SharedMemory
    warps: "list[Warp]" = field(default_factory=list)
    barriers: dict[int, Mbarrier] = field(default_factory=dict)
    tensor_maps: dict[int, np.ndarray] = field(default_factory=dict)  # acquired, by address
    spare_registers: int = 0  # that warps gave up, for one thread of each

    @property
    def ended(self) -> bool:
        return all(warp.ended for warp in self.warps)


class Warp:
    """One running warp, with the vector clock that says which accesses it is ordered after."""

    def __init__(self, agent: int, group: Workgroup, requests: np.ndarray, registers: int) -> None:
        """`requests` has a row of words for each lane."""
        self.agent, self.group, self.requests, self.registers = agent, group, requests, registers
        self.clock, self.ended = new_clock(), False
        self.clock[ORDINARY, agent] = 1
        self.cluster_arrivals = 0

    @property
    def now(self) -> int:
        return int(self.clock[ORDINARY, self.agent])

    def release(self) -> np.ndarray:
        """Its clock, for others to acquire. What it does from now on is later than that."""
        clock = self.clock.copy()
        self.clock[ORDINARY, self.agent] += 1
        return clock

    def acquire(self, clock: np.ndarray) -> None:
        """Order all that this warp does from now on after what `clock` has seen."""
        np.maximum(self.clock, clock, out=self.clock)

    def fence_proxy(self) -> None:
        """Order all that this warp has seen before later tensor copies and `wgmma`."""
        self.clock[ASYNCHRONOUS] = self.release()[ORDINARY]

    def read(self, cells: np.ndarray) -> None:
        """Record a read of shared memory. Raises Violation if it races with a write."""
        self.group.memory.check_read(cells, self.clock[ORDINARY])
        self.group.memory.note_read(cells, self.agent, self.now)

    def write(self, cells: np.ndarray) -> None:
        """Record a write to shared memory. Raises Violation if it races with any access."""
        self.group.memory.write(cells, self.clock[ORDINARY], self.agent, self.now)


class Cluster:
    """The workgroups that run together, and the global memory that they may reach."""

    def __init__(self, groups: Sequence[Workgroup], spans: Sequence[Span]) -> None:
        self.groups, self.spans = groups, spans
        self.warps = [warp for group in groups for warp in group.warps]
        self.gathered = new_clock()  # by the cluster's barrier
        self.accesses = 0  # made for the threads, in units of a thread's own
        self._agents = iter(range(MOST_WARPS, MOST_AGENTS))

    def new_barrier(self, arrivals: int) -> Mbarrier:
        if (agent := next(self._agents, None)) is None:
            raise NotEmulated("the kernel makes more barriers than the emulator can follow")
        return Mbarrier(agent, arrivals)

    def member(self, rank: int) -> Workgroup:
        """The workgroup with this rank. Raises Violation if there is none, or if it has ended."""
        if rank >= len(self.groups) or self.groups[rank].ended:
            raise Violation(f"the cluster has no running workgroup {rank}")
        return self.groups[rank]

    def barrier(self, warp: Warp, group: Workgroup, address: int) -> Mbarrier:
        """The barrier at this place in `group`, whose making the warp must know of."""
        start = address % WINDOW_BYTES
        if start not in group.barriers:
            raise Violation(f"no barrier was made at byte {start} of shared memory")
        group.memory.check_read(group.memory.span(start, 8), warp.clock[ORDINARY])
        return group.barriers[start]

    def global_bytes(self, address: int, size: int, writes: bool = False) -> np.ndarray:
        """A view of global memory. Raises Violation unless one buffer allows the access."""
        for span in self.spans:
            inside = span.address <= address and address + size <= span.address + span.size
            if inside and (span.writable or not writes):
                return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        raise Violation("an access outside its buffers, or a write to an input")
