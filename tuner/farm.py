"""Hands jobs to workers, from one thread.

A task is a generator. It yields a job, and is resumed with the job's result or its error.
"""

import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from tilefarm.codegen import targets
from tilefarm.errors import TilefarmError
from tilefarm.workers import jobs
from tilefarm.workers.child import JobFailed
from tilefarm.workers.device import KINDS, DeviceInfo
from tilefarm.workers.worker import Worker

T = TypeVar("T")

PROBE_SECONDS = 120
ATTEMPTS = 3  # A job whose worker is lost this often has failed.


@dataclass(frozen=True)
class Job:
    """With a `card`, `call` runs on a device of that card, and is given the device as `info`."""

    call: Callable[..., Any]
    seconds: float
    card: str | None = None


Task = Generator[Job, Any, T]


@dataclass(eq=False)
class Slot:
    """A worker, which has one job at a time."""

    device: DeviceInfo | None
    worker: Any = None
    node: str = ""

    def serves(self, job: Job) -> bool:
        return job.card == (self.device.card if self.device else None)


@dataclass
class _Waiting:
    task: Task[Any]
    job: Job
    losses: int = 0


class WorkerLost(Exception):
    """The worker itself went away, which says nothing about its job."""


Result = bytes | TilefarmError | WorkerLost


def single(job: Job) -> Task[Any]:
    return (yield job)


class Farm(ABC):
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.problems: list[str] = []  # why some devices cannot be used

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
    def _submit(self, slot: Slot, job: bytes, seconds: float) -> None: ...

    @abstractmethod
    def _next_result(self) -> tuple[Slot, Result]:
        """Wait until some submitted job ends."""

    def _usable(self, host: str, probed: Result) -> list[DeviceInfo]:
        """The devices in the result of a probe that kernels can be compiled for."""
        if not isinstance(probed, bytes):
            self.problems.append(f"{host}: cannot look for devices: {probed}")
            return []
        devices, reasons = pickle.loads(probed)
        self.problems += [f"{host}: no {kind} device: {why}" for kind, why in reasons.items()]
        unknown = [device for device in devices if device.target.name not in targets.NAMES]
        self.problems += [
            f"{d.name}: {d.card} is a {d.target.name}, not supported" for d in unknown
        ]
        return [device for device in devices if device not in unknown]

    def call(self, job: Job) -> Any:
        return self.run([single(job)])[0]

    def run(self, tasks: Iterable[Task[T]]) -> list[T]:
        """Run the tasks side by side, and return their results. An error in one ends them all."""
        results: dict[Task[T], Any] = dict.fromkeys(tasks)
        queue: deque[_Waiting] = deque()
        running: dict[Slot, _Waiting] = {}

        def advance(task: Task[T], step: Callable[[], Job]) -> None:
            try:
                queue.append(_Waiting(task, step()))
            except StopIteration as end:
                results[task] = end.value

        for task in list(results):
            advance(task, task.__next__)
        while queue or running:
            self._assign(queue, running)
            slot, result = self._next_result()
            waiting = running.pop(slot)
            task = waiting.task
            if isinstance(result, bytes):
                advance(task, partial(task.send, pickle.loads(result)))
            elif not isinstance(result, WorkerLost):
                advance(task, partial(task.throw, result))
            elif waiting.losses + 1 < ATTEMPTS:
                queue.appendleft(_Waiting(task, waiting.job, waiting.losses + 1))
            else:
                advance(task, partial(task.throw, JobFailed(f"{ATTEMPTS} workers died: {result}")))
        return list(results.values())

    def _assign(self, queue: deque[_Waiting], running: dict[Slot, _Waiting]) -> None:
        for waiting in list(queue):
            able = [slot for slot in self.slots if slot.serves(waiting.job)]
            if not able:
                raise TilefarmError(f"no worker is left for {waiting.job.card or 'compiling'}")
            if slot := next((slot for slot in able if slot not in running), None):
                queue.remove(waiting)
                running[slot], call = waiting, waiting.job.call
                call = partial(call, info=slot.device) if slot.device else call
                self._submit(slot, pickle.dumps(call), waiting.job.seconds)


def probe_job(kinds: Sequence[str]) -> bytes:
    return pickle.dumps(partial(jobs.probe, kinds))


class LocalFarm(Farm):
    """Workers on this machine, one job at a time, with no Ray. For work too short to start one."""

    def __init__(self) -> None:
        super().__init__()
        self.slots.append(Slot(None, Worker(None)))
        self._submitted: deque[tuple[Slot, bytes, float]] = deque()

    def discover(self, kinds: Sequence[str] = KINDS) -> list[DeviceInfo]:
        probed = self.slots[0].worker.run(probe_job(kinds), PROBE_SECONDS)
        devices = self._usable("this machine", probed)
        self.slots[1:] = [Slot(device, Worker(device.identity)) for device in devices]
        return devices

    def close(self) -> None:
        for slot in self.slots:
            slot.worker.close()

    def _submit(self, slot: Slot, job: bytes, seconds: float) -> None:
        self._submitted.append((slot, job, seconds))

    def _next_result(self) -> tuple[Slot, Result]:
        slot, job, seconds = self._submitted.popleft()
        return slot, slot.worker.run(job, seconds)
