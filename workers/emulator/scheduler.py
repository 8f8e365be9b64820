"""Runs a cluster of workgroups warp by warp, for kernels with inline PTX.

The runtime's own loop takes a whole workgroup from barrier to barrier. Here each warp runs until
it must wait, and its lanes may wait in different places.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilefarm.workers.emulator import hopper
from tilefarm.workers.emulator.cluster import LANES, WINDOW_BYTES, Cluster, Span, Warp, Workgroup
from tilefarm.workers.emulator.errors import Violation
from tilefarm.workers.emulator.inline_ptx import REQUEST_WORDS, Instruction
from tilefarm.workers.emulator.ordering import CELL_BYTES, SharedMemory, new_clock
from tilefarm.workers.emulator.runtime import Runtime
from tilefarm.workers.emulator.wgmma import Products

ENDED = 1  # See `emu.state` in runtime.ll.
LOG_ROWS = 1 << 18
REGISTER_FILE = 65536


class Scheduler:
    """Runs one cluster to its end, and serves the instructions at which its warps wait.

    The runtime's settings must be those of the launch. `fail` takes a message, a line, a thread and
    a workgroup, and raises.
    """

    def __init__(
        self,
        runtime: Runtime,
        instructions: Mapping[int, Instruction],
        spans: Sequence[Span],
        numbers: Sequence[int],
        fail: Callable[[str, int, int, int], None],
    ) -> None:
        self.runtime, self.instructions, self.fail = runtime, instructions, fail
        self.threads, size = (runtime.words(name, 1)[0] for name in ("threads", "shared_bytes"))
        warps = self.threads // LANES
        self.states = runtime.array("state", len(numbers), warps, LANES)
        requests = runtime.array("requests", len(numbers), warps, LANES, REQUEST_WORDS)
        groups = [Workgroup(number, SharedMemory(size)) for number in numbers]
        registers = min(255, REGISTER_FILE // self.threads) // 8 * 8
        for rank, group in enumerate(groups):
            rows = enumerate(requests[rank].view(np.uint64), rank * warps)
            group.warps += (Warp(agent, group, each, registers) for agent, each in rows)
        self.cluster, self.states = Cluster(groups, spans), self.states.reshape(-1, LANES)
        self.products = [Products(warp) for warp in self.cluster.warps]
        self.ready = [(1 << LANES) - 1] * len(self.products)  # the lanes that may run
        window = runtime.array("shared", WINDOW_BYTES // 8).view(np.uint8)
        self.shared = window[: len(groups[0].memory.bytes)]
        self.stores = 0  # to global memory
        self.log = np.empty((LOG_ROWS, 5), np.int64)
        runtime.set("log", [self.log.ctypes.data])
        runtime.set("log_room", [LOG_ROWS])
        runtime.set("log_threads", [len(numbers) * self.threads])

    def run(self, budget: float) -> bool:
        """Run to the end, and return True. Or else return False between two tiles of persistent
        workgroups, once they have stored some output and their products cost more than `budget`."""
        self.runtime.reset_threads()
        while not all(group.ended for group in self.cluster.groups):
            stores, work = self.stores, self.cluster.accesses
            moved = [self._advance(group) for group in self.cluster.groups]
            if 0 < stores == self.stores and budget < work < self.cluster.accesses:
                return False
            if not any(moved):
                warp = next(warp for warp in self.cluster.warps if not warp.ended)
                line = next(state for state in self.states[warp.agent] if state != ENDED)
                self._stop("threads wait for something that never happens", warp, line)
        return True

    def _stop(self, message: str, warp: Warp, line: int) -> None:
        self.fail(message, int(line), warp.agent * LANES % self.threads, warp.group.number)

    def _advance(self, group: Workgroup) -> bool:
        """Run each of the workgroup's warps for as long as it can. False if none could."""
        self.runtime.place(group.number)
        kept = group.memory.move_to(self.shared)  # The threads know only this address.
        moved = False
        for warp in group.warps:
            while not warp.ended and (self.ready[warp.agent] or self._serve(warp)):
                self._run(warp)
                moved = True
            # All warps share one mailbox, so an exchange cannot be left half done.
            if (line := self.states[warp.agent].min()) < 0:
                self._stop("threads stop at different barriers or shuffles", warp, line)
        group.memory.move_to(kept)
        return moved

    def _run(self, warp: Warp) -> None:
        """Run the warp's ready lanes until each waits or ends, and check their accesses."""
        runtime, states = self.runtime, self.states[warp.agent]
        runtime.run_lanes(warp.agent * LANES, self.ready[warp.agent])
        self.ready[warp.agent] = 0
        if fault := runtime.fault():
            self.fail(fault[0], fault[1], fault[2] % self.threads, warp.group.number)
        if logged := runtime.logged[0]:
            runtime.logged[0] = 0
            self._order(warp, self.log[:logged])
        warp.ended = bool((states == ENDED).all())
        if warp.ended and self.products[warp.agent].under_way:
            self._stop("a warp ends while its products are under way", warp, ENDED)

    def _order(self, warp: Warp, log: np.ndarray) -> None:
        """Hold the warp's own accesses to shared memory against those of the others."""
        if len(log) == LOG_ROWS:
            self._stop("more accesses between two waits than the emulator can hold", warp, ENDED)
        start = log[:, 2] - self.shared.ctypes.data
        mine = (start >= 0) & (start < len(self.shared))
        self.stores += int(log[~mine, 4].sum())
        line, size, writes = (log[mine, column] for column in (0, 3, 4))
        # Lanes were held against each other as they ran, so only the kind of an access matters.
        for kind in np.unique(2 * size + writes).tolist():
            alike = 2 * size + writes == kind
            firsts = start[mine][alike] // CELL_BYTES
            cells = (firsts[:, None] + np.arange(-(-(kind // 2) // CELL_BYTES))).ravel()
            try:
                (warp.write if kind % 2 else warp.read)(cells)
            except Violation as violation:
                self._stop(str(violation), warp, line[alike][0])

    def _serve(self, warp: Warp) -> bool:
        """Do what the warp's lanes wait for, where that can be done. True if some may run on."""
        states = self.states[warp.agent]
        for line in set(states.tolist()) - {ENDED}:
            (lanes,) = np.nonzero(states == line)
            try:
                if not self._waits(warp, line, lanes):
                    self.ready[warp.agent] |= int((1 << lanes).sum())
            except Violation as violation:
                self._stop(str(violation), warp, line)
        return bool(self.ready[warp.agent])

    def _waits(self, warp: Warp, line: int, lanes: np.ndarray) -> bool:
        """Try the instruction at which these lanes stand. True if they must go on waiting."""
        if line < 0:  # an exchange
            return len(lanes) < LANES
        if line not in self.instructions:
            return self._waits_at_barrier(warp.group, line)
        instruction = self.instructions[line]
        if len(lanes) < LANES and hopper.COLLECTIVE.match(instruction.opcode):
            return True
        if instruction.predicate is not None:
            lanes = lanes[warp.requests[lanes, instruction.predicate] % 2 == 1]
        found, products = hopper.handler_of(instruction.opcode), self.products[warp.agent]
        assert found
        request = hopper.Request(self.cluster, warp, products, instruction, lanes, found[1])
        return bool(len(lanes) and found[0](request))

    def _waits_at_barrier(self, group: Workgroup, line: int) -> bool:
        """Release the whole workgroup if all of it is at this barrier. True if it is not yet."""
        agents = [warp.agent for warp in group.warps]
        if (self.states[agents] != line).any() or any(self.ready[agent] for agent in agents):
            return True
        gathered = new_clock()
        for warp in group.warps:
            np.maximum(gathered, warp.release(), out=gathered)
        for warp in group.warps:
            warp.acquire(gathered)
            self.ready[warp.agent] = (1 << LANES) - 1
        return False
