"""Stands between IREE's runtime and a GPU's driver.

IREE opens only `libcuda.so` and `libamdhip64.so`, which containers and ROCm's wheels lack. Here it
gets the library that the bindings use. It cannot profile on either driver, so its launches can also
be diverted, to be timed.
"""

import contextlib
import ctypes
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from tilefarm.codegen.llvm import backend
from tilefarm.workers.devices.base import DeviceError
from tilefarm.workers.iree import forwarding

# Both drivers take a function, a grid, a size, shared bytes, a stream, and two forms of arguments.
_LAUNCH = CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
_GET_FUNCTION = CFUNCTYPE(c_int, POINTER(c_void_p), c_void_p, c_char_p)
_GET_ADDRESS = CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), c_int, c_uint64)
_PARAMETERS = ", ".join(f"{t} %{i}" for i, t in enumerate(["ptr", *["i32"] * 7, *["ptr"] * 3]))
# A launch that is not diverted must stay out of Python: that would add to a program's time, and
# IREE holds Python's lock while another thread launches a program's initializers.
_SWITCH = f"""
@target = global ptr null
define i32 @launch({_PARAMETERS}) {{
  %to = load ptr, ptr @target
  %status = tail call i32 %to({_PARAMETERS})
  ret i32 %status
}}"""


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


@dataclass(frozen=True)
class Diverted:
    """One of IREE's launches. All that precedes it on its stream has ended."""

    symbol: str
    function: int
    shape: Sequence[int]  # the grid, then the workgroup's size
    shared_bytes: int
    arguments: int  # the address of their pointers


class Interposer(ABC):
    """Passes IREE's calls on to a driver, and can divert its launches.

    There is one for each driver, and it lives as long as the process.
    """

    def __init__(self, library: str, launch: str, get_function: str, synchronize: str) -> None:
        """`library` is the driver's name or path, and the rest are the names of its calls."""
        self._real = real = ctypes.CDLL(library)
        self._launch, self._synchronize = _address(real[launch]), real[synchronize]
        self._get_function = _GET_FUNCTION(_address(real[get_function]))
        self._symbols: dict[int, str] = {}  # by the handle of a function
        self._switch = backend.jit(_SWITCH)
        self._target = c_void_p.from_address(self._switch.get_global_value_address("target"))
        self._target.value = self._launch
        self._noting = _GET_FUNCTION(self._note)
        self.replacements = {
            launch: self._switch.get_function_address("launch"),
            get_function: _address(self._noting),
        }

    def _note(self, function: Any, module: int, symbol: bytes) -> int:
        """Look a function up for IREE, and remember its name."""
        status = int(self._get_function(function, module, symbol))
        if not status:
            self._symbols[function[0]] = symbol.decode()
        return status

    @abstractmethod
    def _name_of(self, status: int) -> str: ...

    def fault(self, stream: int | None = None) -> str:
        """Wait for a stream, and name the error that the driver is left with, if there is one."""
        status = self._synchronize(c_void_p(stream))
        return self._name_of(status) if status else ""

    @contextlib.contextmanager
    def diverting(self, take: Callable[[Diverted], None]) -> Iterator[None]:
        """Within this, `take` runs each launch to its end, on IREE's thread."""
        errors: list[Exception] = []

        def divert(function: int, *rest: int) -> int:
            *shape, shared_bytes, stream, arguments, _ = rest
            try:
                if fault := self.fault(stream):
                    raise DeviceError(f"IREE's stream failed: {fault}")
                take(Diverted(self._symbols[function], function, shape, shared_bytes, arguments))
            except Exception as error:  # It cannot pass through IREE, so it waits for the end.
                errors.append(error)
            return 0

        callback = _LAUNCH(divert)
        self._target.value = _address(callback)
        try:
            yield
        finally:
            self._target.value = self._launch
            if errors:
                raise errors[0]


class _Cuda(Interposer):
    """The interposer for NVIDIA's driver, all of whose calls IREE finds through one."""

    def __init__(self) -> None:
        library = "libcuda.so.1"
        super().__init__(library, "cuLaunchKernel", "cuModuleGetFunction", "cuStreamSynchronize")
        self._get_address = _GET_ADDRESS(_address(self._real.cuGetProcAddress))
        self._finding = _GET_ADDRESS(self._find)
        self.replacements["cuGetProcAddress"] = _address(self._finding)
        forwarding.load("libcuda.so", library, self.replacements)

    def _find(self, name: bytes, found: Any, version: int, flags: int) -> int:
        status = int(self._get_address(name, found, version, flags))
        if not status:
            found[0] = self.replacements.get(name.decode(), found[0])
        return status

    def _name_of(self, status: int) -> str:
        name = c_char_p()
        self._real.cuGetErrorName(status, ctypes.byref(name))
        return name.value.decode() if name.value else f"CUDA's error {status}"


class _Hip(Interposer):
    """The interposer for AMD's driver, which IREE is told of through its environment."""

    def __init__(self) -> None:
        from rocm.bindings.util.paths import get_library_path

        library, name = os.fsdecode(get_library_path("amdhip64")), "libtilefarm-hip.so"
        calls = ("hipModuleLaunchKernel", "hipModuleGetFunction", "hipStreamSynchronize")
        super().__init__(library, *calls)
        forwarding.load(name, library, self.replacements)
        # The bindings may hold the usual name already. The second path serves other processes.
        os.environ["IREE_HIP_DYLIB_PATH"] = f"file:{name};file:{library}"

    def _name_of(self, status: int) -> str:
        name = CFUNCTYPE(c_char_p, c_int)(_address(self._real.hipGetErrorName))(status)
        return str(name.decode())


@functools.cache
def of(kind: str) -> Interposer:
    """The interposer for `cuda` or `hip`. Call this before IREE first opens that driver."""
    try:
        return _Cuda() if kind == "cuda" else _Hip()
    except OSError as error:
        raise DeviceError(f"IREE's runtime cannot be given the {kind} driver: {error}") from None
