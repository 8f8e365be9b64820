"""Checking and timing on a GPU, over the few driver calls that CUDA and HIP have in common."""

import ctypes
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilefarm.codegen.kernel import Kernel
from tilefarm.workers.case import Case
from tilefarm.workers.device import Bindings, Device, DeviceError, LaunchRefused, Loaded

Handle: TypeAlias = Any

FLUSH_BYTES = 512 << 20  # twice the largest last-level cache, that of the MI300X
# CUDA and HIP share these codes: invalid value, invalid configuration, out of resources.
_REFUSALS = (1, 9, 701)


def unwrap(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    """Call either binding, which returns a status and then any results."""
    try:
        status, *results = function(*args)
    except RuntimeError as error:  # The driver's library is not there.
        raise DeviceError(str(error).splitlines()[0]) from None
    if int(status):
        refused = int(status) in _REFUSALS and "LaunchKernel" in function.__name__
        raise (LaunchRefused if refused else DeviceError)(f"{function.__name__}: {status.name}")
    return results[0] if results else None


class Driver(ABC):
    """One device and one stream. Device addresses are integers."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, data: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, data: np.ndarray, address: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, size: int) -> None:
        """Queue a fill with zeros."""

    @abstractmethod
    def load(self, kernel: Kernel) -> tuple[Handle, Handle]:
        """The module and its function."""

    @abstractmethod
    def unload(self, module: Handle) -> None: ...

    @abstractmethod
    def launch(self, function: Handle, shape: Sequence[int], shared: int, arguments: int) -> None:
        """Queue a launch. `shape` is the grid, then the size. `arguments` points to pointers."""

    @abstractmethod
    def event(self) -> Handle: ...

    @abstractmethod
    def record(self, event: Handle) -> None: ...

    @abstractmethod
    def elapsed_ms(self, start: Handle, stop: Handle) -> float: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def mapped_word(self) -> tuple[int, int]:
        """Four bytes of host memory that the device can read: their host and device addresses."""

    @abstractmethod
    def wait_for(self, address: int, value: int) -> None:
        """Hold the stream until the word at `address` equals `value`."""


class Memory(Bindings):
    def __init__(self, driver: Driver, case: Case) -> None:
        self.driver, self.case = driver, case
        self.blocks = [driver.allocate(len(image)) for image in case.images]
        for block in self.blocks:
            weakref.finalize(self, driver.free, block).atexit = False
        self.bases = [block + at for block, at in zip(self.blocks, case.origins, strict=True)]
        self.reset()

    def fill(self, binding: int) -> None:
        self.driver.upload(self.blocks[binding], self.case.images[binding])

    def read(self) -> list[np.ndarray]:
        copies = [np.empty_like(image) for image in self.case.images]
        for copy, block in zip(copies, self.blocks, strict=True):
            self.driver.download(copy, block)
        return copies


class GpuKernel(Loaded):
    def __init__(self, gpu: "Gpu", kernel: Kernel, memory: Memory) -> None:
        self.gpu, self.memory, self.shared = gpu, memory, kernel.dynamic_shared_bytes
        self.shape = (*kernel.geometry.grid(memory.case.launch), *kernel.geometry.workgroup_size)
        # Both drivers read each argument through a pointer, by its own size, from the low end.
        self._values = np.array(memory.case.arguments(memory.bases, kernel), np.uint64)
        self._pointers = self._values.ctypes.data + 8 * np.arange(len(self._values))
        self._arguments = self._pointers.ctypes.data
        module, self.function = gpu.driver.load(kernel)
        weakref.finalize(self, gpu.driver.unload, module).atexit = False

    def launch(self) -> None:
        if all(self.shape):  # An empty tensor has no workgroups, which the drivers refuse.
            self.gpu.driver.launch(self.function, self.shape, self.shared, self._arguments)

    def warm_up(self) -> None:
        self.launch()
        self.gpu.driver.synchronize()

    def time(self, launches: int, cold: bool) -> float:
        self.memory.reset(self.memory.case.restored)
        return self.gpu.time(self.launch, launches, cold)


class Gpu(Device):
    most_launches = 16  # A held stream's queue is finite, and a full one would never drain.

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._memory = functools.lru_cache(maxsize=4)(functools.partial(Memory, driver))
        self._start, self._stop = driver.event(), driver.event()
        host, self._gate_address = driver.mapped_word()
        self._gate = ctypes.c_uint32.from_address(host)
        self._gate.value = 0

    @functools.cached_property
    def _flush(self) -> int:
        return self.driver.allocate(FLUSH_BYTES)

    def load(self, kernel: Kernel, case: Case) -> Loaded:
        return GpuKernel(self, kernel, self._memory(case))

    def check_health(self) -> None:
        sent, back = np.arange(4096, dtype=np.uint32), np.zeros(4096, np.uint32)
        block = self.driver.allocate(sent.nbytes)
        self.driver.upload(block, sent)
        self.driver.synchronize()
        self.driver.download(back, block)
        self.driver.free(block)
        if not np.array_equal(sent, back):
            raise DeviceError("its memory does not give back what was written")

    def time(self, launch: Callable[[], None], launches: int, cold: bool) -> float:
        """The stream is held while the host queues the work, so that no launch cost is timed.

        The kernel must have run before: a first launch loads code, which may wait for the stream.
        """
        driver, ticket = self.driver, self._gate.value + 1
        if cold:
            driver.clear(self._flush, FLUSH_BYTES)
        driver.wait_for(self._gate_address, ticket)
        try:
            driver.record(self._start)
            for _ in range(launches):
                launch()
            driver.record(self._stop)
        finally:
            self._gate.value = ticket
        driver.synchronize()
        return 1000 * driver.elapsed_ms(self._start, self._stop) / launches
