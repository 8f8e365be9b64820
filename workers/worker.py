"""One place in the farm: a device, or a core that compiles. On a cluster it is a Ray actor."""

from tilefarm.errors import TilefarmError
from tilefarm.workers import locks, payloads
from tilefarm.workers.child import Child, WorkerLost


class Worker:
    """Runs jobs in a child process, each under the machine's lock on its device or its cores."""

    def __init__(self, device: str | None) -> None:
        """`device` is the identity of the device that this worker times on, if any."""
        self._device, self._child = device, Child()

    def run(
        self, job: bytes, seconds: float, large: payloads.Large | None = None
    ) -> bytes | TilefarmError | WorkerLost:
        """Run a job, and return its pickled result or its error.

        The time spent waiting for the lock does not count toward `seconds`.
        """
        with locks.hold(self._device or "cpu", exclusive=self._device is not None):
            try:
                return self._child.run(job, seconds, large)
            except (TilefarmError, WorkerLost) as error:
                return error

    def ping(self) -> None:
        """Answers even while a job runs, unless this process or its node is frozen."""

    def close(self) -> None:
        self._child.close()
