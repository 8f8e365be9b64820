"""Checking and timing on a GPU, over the few driver calls that CUDA and HIP have in common."""

import functools
import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.native import instruments
from tilefarm.codegen.targets import Target
from tilefarm.workers.case import Case
from tilefarm.workers.device import Bindings, Device, DeviceError, LaunchRefused, Loaded
from tilefarm.workers.events import EventTimer

Handle: TypeAlias = Any
T = TypeVar("T")

FLUSH_BYTES = 512 << 20  # twice the largest last-level cache, that of the MI300X
KEPT_MODULES = 64  # A driver compiles PTX as it loads it, so a kernel stays for its next size.
# CUDA and HIP share their codes.
OUT_OF_MEMORY = 2
REFUSALS = (1, OUT_OF_MEMORY, 9, 701)  # invalid value, invalid configuration, out of resources


class DriverError(DeviceError):
    """A driver's call returned an error."""

    code = 0


def unwrap(
    function: Callable[..., tuple[Any, ...]], *args: object, refusals: Sequence[int] = ()
) -> Any:
    """Call either binding, which returns a status and then any results.

    `refusals` are codes with which this call turns a kernel down, and does no harm. Those of
    `REFUSALS` always are, for a launch.
    """
    try:
        status, *results = function(*args)
    except RuntimeError as error:  # The driver's library is not there.
        raise DeviceError(str(error).splitlines()[0]) from None
    if int(status):
        message = f"{function.__name__}: {status.name}"
        if int(status) in refusals or (int(status) in REFUSALS and "LaunchKernel" in message):
            raise LaunchRefused(message)
        failure = DriverError(message)
        failure.code = int(status)
        raise failure
    return results[0] if results else None


class Driver(ABC):
    """One device and one stream. Device addresses are integers."""

    stream: Handle  # on which all work is queued
    # What the timer's own kernels are compiled for. Without it, the events' cost alone is
    # measured, and the caches are emptied by a fill.
    target: Target | None = None
    flush_bytes = FLUSH_BYTES  # enough to displace all that the caches hold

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

    def registers(self, function: Handle) -> int | None:
        """For each thread, if the driver compiled the function itself."""
        return None


class Memory(Bindings):
    def __init__(self, driver: Driver, case: Case) -> None:
        self.driver, self.case = driver, case
        self.blocks: list[int] = []
        for image in case.images:
            self.blocks.append(driver.allocate(len(image)))
            weakref.finalize(self, driver.free, self.blocks[-1]).atexit = False
        self.bases = [block + at for block, at in zip(self.blocks, case.origins, strict=True)]
        self.reset()

    def fill(self, binding: int) -> None:
        self.driver.upload(self.blocks[binding], self.case.images[binding])

    def read(self) -> list[np.ndarray]:
        copies = [np.empty_like(image) for image in self.case.images]
        for copy, block in zip(copies, self.blocks, strict=True):
            self.driver.download(copy, block)
        return copies


class Module:
    """A kernel's code, which stays on the device for as long as this object lives."""

    def __init__(self, driver: Driver, kernel: Kernel) -> None:
        module, self.function = driver.load(kernel)
        weakref.finalize(self, driver.unload, module).atexit = False


class Launcher:
    """A kernel with its grid and its arguments, each of which is given as the bits of a word."""

    def __init__(self, gpu: "Gpu", kernel: Kernel, launch: Launch, words: Sequence[int]) -> None:
        self.gpu, self.shared = gpu, kernel.dynamic_shared_bytes
        self.shape = (*kernel.geometry.grid(launch), *kernel.geometry.workgroup_size)
        # Both drivers read each argument through a pointer, by its own size, from the low end.
        self._values = np.array(words, np.uint64)
        self._pointers = self._values.ctypes.data + 8 * np.arange(len(self._values))
        self._arguments = self._pointers.ctypes.data
        self._module = gpu.module(kernel)
        self.function = self._module.function

    def launch(self) -> None:
        if all(self.shape):  # An empty tensor has no workgroups, which the drivers refuse.
            self.gpu.driver.launch(self.function, self.shape, self.shared, self._arguments)

    def warm_up(self) -> None:
        self.launch()
        self.gpu.driver.synchronize()


class GpuKernel(Launcher, Loaded):
    def __init__(self, gpu: "Gpu", kernel: Kernel, memory: Memory) -> None:
        case, self.memory = memory.case, memory
        super().__init__(gpu, kernel, case.launch, case.arguments(memory.bases, kernel))

    def time(self, launches: int, cold: bool) -> float:
        restore = functools.partial(self.memory.reset, self.memory.case.restored)
        return self.gpu.time(self.launch, launches, cold, restore)


class Gpu(Device):
    most_launches = 16  # A held stream's queue is finite, and a full one would never drain.

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._memory = functools.lru_cache(maxsize=4)(functools.partial(Memory, driver))
        self._modules: dict[tuple[bytes, str, int], Module] = {}  # the last used, last

    def module(self, kernel: Kernel) -> Module:
        key = (kernel.loadable, kernel.symbol, kernel.dynamic_shared_bytes)
        kept = key in self._modules
        self._modules[key] = self._modules.pop(key) if kept else Module(self.driver, kernel)
        if len(self._modules) > KEPT_MODULES:
            del self._modules[next(iter(self._modules))]
        return self._modules[key]

    def _with_room(self, allocate: Callable[[], T], size: int) -> T:
        """Where the device is full, the memory of earlier cases makes way."""
        for _ in range(2):
            try:
                return allocate()
            except DriverError as error:
                if error.code != OUT_OF_MEMORY:
                    raise
            self._memory.cache_clear()
            gc.collect()
        raise LaunchRefused(
            f"the device has no room for {size / 2**20:,.0f} MiB more: "
            "use a smaller size, or end the other programs that hold its memory"
        )

    def _instrument(self, kernel: Kernel, address: int) -> Callable[[], None]:
        launcher = Launcher(self, kernel, Launch(), [address])
        launcher.warm_up()
        return launcher.launch

    @functools.cached_property
    def _empty(self) -> Callable[[], None]:
        target = self.driver.target
        return self._instrument(instruments.empty(target), 0) if target else lambda: None

    @functools.cached_property
    def _flush(self) -> Callable[[], None]:
        driver, size = self.driver, self.driver.flush_bytes
        block = self._with_room(functools.partial(driver.allocate, size), size)
        driver.clear(block, size)
        if driver.target is None:
            return functools.partial(driver.clear, block, size)
        return self._instrument(instruments.flush(driver.target, size), block)

    @functools.cached_property
    def timer(self) -> EventTimer:
        return EventTimer(self.driver, self._empty)

    @property
    def caveat(self) -> str:
        unheld = self.timer.unheld
        return unheld and f"timed with the host's cost, for the stream cannot be held: {unheld}"

    def memory(self, case: Case) -> Memory:
        return self._with_room(functools.partial(self._memory, case), sum(map(len, case.images)))

    def load(self, kernel: Kernel, case: Case) -> Loaded:
        return GpuKernel(self, kernel, self.memory(case))

    def check_health(self) -> None:
        sent, back = np.arange(4096, dtype=np.uint32), np.zeros(4096, np.uint32)
        block = self.driver.allocate(sent.nbytes)
        self.driver.upload(block, sent)
        self.driver.synchronize()
        self.driver.download(back, block)
        self.driver.free(block)
        if not np.array_equal(sent, back):
            raise DeviceError("its memory does not give back what was written")
        try:
            self.time(self._empty, 1, cold=False)
        except LaunchRefused as error:
            raise DeviceError(f"it refuses an empty kernel: {error}") from None

    def time(
        self,
        launch: Callable[[], None],
        launches: int,
        cold: bool,
        restore: Callable[[], None] = lambda: None,
    ) -> float:
        """The microseconds that each launch adds to a busy stream. `restore` precedes each batch.

        The kernel must have run before: a first launch loads code, which may wait for the stream.
        """

        def before() -> None:
            restore()
            if cold:
                self._flush()

        return self.timer.sample(launch, launches, before)
