"""A farm whose workers are Ray actors, each pinned to its node."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from tilefarm.errors import TilefarmError
from tilefarm.tuner import cluster
from tilefarm.tuner.farm import PROBE_SECONDS, Farm, LocalFarm, Result, Slot, WorkerLost, probe_job
from tilefarm.workers.device import KINDS, DeviceInfo
from tilefarm.workers.worker import Worker

MOST_COMPILERS = 16  # on one node


class RayFarm(Farm):
    """With no address, Ray starts inside this process once there is a job for it."""

    def __init__(self, address: str | None = None) -> None:
        super().__init__()
        self._address, self._ray = address, None
        self._stack = contextlib.ExitStack()
        self._pending: dict[Any, Slot] = {}

    def _connected(self) -> Any:
        if self._ray is None:
            self._stack.enter_context(cluster.connection(self._address, len(self.slots)))
            import ray

            self._ray = ray
        return self._ray

    def discover(self, kinds: Sequence[str] = KINDS) -> list[DeviceInfo]:
        if self._address is None:
            with LocalFarm() as local:
                self._add("", len(os.sched_getaffinity(0)), local.discover(kinds))
                self.problems += local.problems
        else:
            self._probe_nodes(kinds)
        return [slot.device for slot in self.slots if slot.device]

    def _probe_nodes(self, kinds: Sequence[str]) -> None:
        nodes = {node["NodeID"]: node for node in self._connected().nodes() if node["Alive"]}
        for node_id in nodes:
            self._submit(Slot(None, node=node_id), probe_job(kinds), PROBE_SECONDS)
        while self._pending:
            slot, result = self._next_result()
            self._dismiss(slot)
            node = nodes[slot.node]
            devices = self._usable(node["NodeManagerHostname"], result)
            if isinstance(result, bytes):
                self._add(slot.node, int(node["Resources"].get("CPU", 0)), devices)
        if not self.slots:
            raise TilefarmError("\n".join(["no node of the cluster can work:", *self.problems]))

    def _add(self, node: str, cores: int, devices: list[DeviceInfo]) -> None:
        taken = {slot.device.name for slot in self.slots if slot.device}  # Nodes may share a host.
        self.slots += [Slot(None, node=node) for _ in range(min(max(cores, 1), MOST_COMPILERS))]
        self.slots += [Slot(device, node=node) for device in devices if device.name not in taken]

    def _submit(self, slot: Slot, job: bytes, seconds: float) -> None:
        ray = self._connected()
        if slot.worker is None:
            # The machine's locks share out its devices and cores, so the actor claims none.
            node = slot.node or ray.get_runtime_context().get_node_id()
            pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
            actor = ray.remote(num_cpus=0, scheduling_strategy=pinned)(Worker)
            slot.worker = actor.remote(slot.device and slot.device.identity)
        self._pending[slot.worker.run.remote(job, seconds)] = slot

    def _next_result(self) -> tuple[Slot, Result]:
        ray = self._connected()
        (done,), _ = ray.wait(list(self._pending))
        slot = self._pending.pop(done)
        try:
            return slot, ray.get(done)
        except ray.exceptions.RayError as error:
            self._dismiss(slot)
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} | {""}
            if slot.node not in alive and slot in self.slots:
                self.slots.remove(slot)
            return slot, WorkerLost(str(error).strip().splitlines()[-1])

    def _dismiss(self, slot: Slot) -> None:
        if slot.worker is not None:
            self._connected().kill(slot.worker)
            slot.worker = None

    def close(self) -> None:
        with self._stack:
            for slot in self.slots:
                self._dismiss(slot)


def farm_for_short_work(address: str | None) -> Farm:
    return RayFarm(address) if address else LocalFarm()
