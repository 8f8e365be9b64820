"""Work for a farm. A task is a generator: it yields a job, and is resumed with the job's result or
its error. One thread runs all tasks, so they need no locks."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tilefarm.errors import TilefarmError

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """A call for a worker to run, within `seconds`.

    With a `card`, `call` runs on a device of that card, and is given the device as `info`.
    """

    call: Callable[..., Any]
    seconds: float
    card: str | None = None
    device: str | None = None  # the name of one that is wanted, for as long as it is there


class NoDevice(TilefarmError):
    """Nothing is left that could run the job. That says nothing about the job."""


class Future(Generic[T]):
    """What one task is working out, for others to wait on."""

    def __init__(self) -> None:
        self.waiters: list[Callable[[], None]] = []
        self._kept: list[T] = []

    def keep(self, value: T) -> None:
        """Set the value, and wake the tasks that wait for it."""
        self._kept.append(value)
        for wake in self.waiters:
            wake()

    def wait(self) -> "Task[T]":
        """The value, once there is one. Use it with `yield from`."""
        if not self._kept:
            yield self
        return self._kept[0]


Task = Generator[Job | Future[Any], Any, T]


def single(job: Job) -> Task[Any]:
    """The task that runs one job, and returns its result."""
    return (yield job)
