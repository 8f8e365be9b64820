"""A pool of workers: one for each device, and some that compile."""

import pickle
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from tilefarm.codegen import targets
from tilefarm.errors import TilefarmError
from tilefarm.tuner.schedule import Schedule
from tilefarm.tuner.tasks import Job, Task, single
from tilefarm.workers import jobs, parcels, vitals
from tilefarm.workers.child import WorkerLost
from tilefarm.workers.device import KINDS, DeviceInfo
from tilefarm.workers.worker import Worker

T = TypeVar("T")

PROBE_SECONDS = 120

Result = bytes | TilefarmError | WorkerLost


@dataclass(eq=False)
class Slot:
    """A worker, which has one job at a time."""

    device: DeviceInfo | None
    worker: Any = None
    node: str = ""
    ready: bool = False  # It has passed a health check, and nothing has gone wrong since.
    usable: bool = True  # False from a failed health check until it passes one.
    benched_at: float = 0.0
    lost_checks: int = 0

    def __post_init__(self) -> None:
        self.card = self.device.card if self.device else None
        self.name = self.device.name if self.device else "a compiler"

    def serves(self, job: Job) -> bool:
        return job.card == self.card


class Farm(ABC):
    probe: Callable[..., Any] = staticmethod(jobs.probe)
    examine: Callable[..., Any] = staticmethod(vitals.examine)
    check_seconds = 60.0  # for a health check
    recheck_seconds = 30.0  # between those of a device that has left the pool

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.problems: list[str] = []  # why some devices cannot be used
        self.refused: list[str] = []  # those of them that leave out a whole node, or a plug-in
        self.patience = 0.0  # seconds for which jobs wait when their card has no device
        # Told of each change: what changed, the kind of `store.Event`, and a message.
        self.report: Callable[[str, str, str], None] = lambda *_: None
        self._packer = parcels.Packer(self._share)
        self._schedule = Schedule(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def discover(self, kinds: Sequence[str] = KINDS) -> list[DeviceInfo]:
        """Find the devices of these kinds, and make a slot of each."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def submit(self, slot: Slot, call: Callable[[], Any], seconds: float) -> None: ...

    @abstractmethod
    def results(self, seconds: float) -> list[tuple[Slot, Result]]:
        """Of the submitted jobs that have ended. If none has, wait about this long for one."""

    def expect(self, devices: Sequence[DeviceInfo]) -> None:  # noqa: B027
        """Where devices can come back, `discover` will list these cards even if they are away."""

    def _share(self, data: bytes) -> Callable[[], bytes]:
        """A call that gives a worker the data."""
        return partial(bytes, data)

    @property
    def devices(self) -> list[DeviceInfo]:
        return [slot.device for slot in self.slots if slot.device]

    def capacity(self, card: str | None) -> int:
        """How many usable devices a card has. None counts the compilers."""
        return sum(slot.usable for slot in self.slots if slot.card == card)

    def _usable(self, host: str, probed: Any) -> list[DeviceInfo]:
        """The devices in the result of a probe that kernels can be compiled for."""
        devices, reasons = probed
        for backend, why in reasons.items():
            self.problems.append(f"{host}: no {backend} device: {why}")
            if backend not in KINDS:
                self.refused.append(self.problems[-1])
        unknown = [device for device in devices if device.target.name not in targets.NAMES]
        self.problems += [
            f"{d.name}: {d.card} is a {d.target.name}, not supported" for d in unknown
        ]
        return [device for device in devices if device not in unknown]

    def call(self, job: Job) -> Any:
        return self.run([single(job)])[0]

    def run(
        self, tasks: Iterable[Task[T]], more: Callable[[], Task[None] | None] = lambda: None
    ) -> list[T]:
        """Run the tasks side by side, and return their results. An error in one ends them all.

        `more` is asked for a further task whenever all of them wait, and when none is left.
        """
        return self._schedule.run(tasks, more)


def probe_job(kinds: Sequence[str]) -> bytes:
    """What a `Worker` runs to find its machine's devices."""
    return pickle.dumps(partial(jobs.probe, kinds))


class LocalFarm(Farm):
    """Workers on this machine, one job at a time, with no Ray. For work too short to start one."""

    def __init__(self) -> None:
        super().__init__()
        self.slots.append(Slot(None, Worker(None), ready=True))
        self._submitted: deque[tuple[Slot, parcels.Parcel, float]] = deque()

    def discover(self, kinds: Sequence[str] = KINDS) -> list[DeviceInfo]:
        try:
            probed = self.call(Job(partial(self.probe, kinds), PROBE_SECONDS))
        except TilefarmError as error:
            self.problems.append(f"this machine: cannot look for devices: {error}")
            return []
        known = self.devices
        devices = self._usable("this machine", probed)
        self.slots += [Slot(each, Worker(each.identity)) for each in devices if each not in known]
        return devices

    def close(self) -> None:
        for slot in self.slots:
            slot.worker.close()

    def submit(self, slot: Slot, call: Callable[[], Any], seconds: float) -> None:
        self._submitted.append((slot, self._packer.pack(call), seconds))

    def results(self, seconds: float) -> list[tuple[Slot, Result]]:
        if not self._submitted:
            time.sleep(seconds)
            return []
        slot, (job, large), allowed = self._submitted.popleft()
        return [(slot, slot.worker.run(job, allowed, large))]
