"""NVIDIA devices, through cuda-python's driver API."""

import functools
import socket
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tilefarm.codegen import targets
from tilefarm.codegen.kernel import Kernel
from tilefarm.workers.device import Device, DeviceInfo
from tilefarm.workers.gpu import Driver, Gpu, Handle, unwrap

# The bits of NVML's reasons for lowering the clocks.
_THROTTLES = {
    4: "power cap",
    8: "hardware slowdown",
    32: "heat",
    64: "overheating",
    128: "power brake",
}


def _chip(device: Handle) -> str:
    """The newest chip that we compile for whose cubins run on this one."""
    major, minor = (
        unwrap(cu.cuDeviceGetAttribute, attribute, device)
        for attribute in (
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    older = (f"sm_{major}{n}" for n in range(minor, -1, -1))
    return next((chip for chip in older if chip in targets.CUDA_CHIPS), f"sm_{major}{minor}")


def probe() -> list[DeviceInfo]:
    unwrap(cu.cuInit, 0)
    found, version = [], unwrap(cu.cuDriverGetVersion)
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
    for ordinal in range(unwrap(cu.cuDeviceGetCount)):
        device = unwrap(cu.cuDeviceGet, ordinal)
        card = unwrap(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        identity = f"GPU-{uuid.UUID(bytes=bytes(unwrap(cu.cuDeviceGetUuid, device).bytes))}"
        target = targets.Target("cuda", _chip(device))
        found.append(DeviceInfo(target, card, socket.gethostname(), ordinal, identity, driver))
    return found


@functools.cache
def _monitor(identity: str) -> tuple[Any, int] | None:
    """NVML and its handle of the device. Containers often have the driver without it."""
    try:
        from cuda.bindings import nvml

        nvml.init_v2()
        return nvml, nvml.device_get_handle_by_uuid(identity)
    except Exception:  # A missing module, library or function each raises its own kind.
        return None


def conditions(info: DeviceInfo) -> dict[str, float | str]:
    if not (found := _monitor(info.identity)):
        return {}
    nvml, handle = found
    try:
        reasons = nvml.device_get_current_clocks_event_reasons(handle)
        return {
            "clock_mhz": nvml.device_get_clock_info(handle, nvml.ClockType.SM),
            "memory_mhz": nvml.device_get_clock_info(handle, nvml.ClockType.MEM),
            "throttled": ", ".join(name for bit, name in _THROTTLES.items() if reasons & bit),
        }
    except nvml.NvmlError:  # Not every card, or slice of one, tells.
        return {}


class Cuda(Driver):
    def __init__(self, ordinal: int) -> None:
        context = unwrap(cu.cuDevicePrimaryCtxRetain, unwrap(cu.cuDeviceGet, ordinal))
        unwrap(cu.cuCtxSetCurrent, context)
        self.stream = unwrap(cu.cuStreamCreate, 0)  # Ordered with the copies on the null stream.

    def allocate(self, size: int) -> int:
        return int(unwrap(cu.cuMemAlloc, size))

    def free(self, address: int) -> None:
        cu.cuMemFree(address)

    def upload(self, address: int, data: np.ndarray) -> None:
        unwrap(cu.cuMemcpyHtoD, address, data.ctypes.data, data.nbytes)

    def download(self, data: np.ndarray, address: int) -> None:
        unwrap(cu.cuMemcpyDtoH, data.ctypes.data, address, data.nbytes)

    def clear(self, address: int, size: int) -> None:
        unwrap(cu.cuMemsetD8Async, address, 0, size, self.stream)

    def load(self, kernel: Kernel) -> tuple[Handle, Handle]:
        module = unwrap(cu.cuModuleLoadData, kernel.image)
        function = unwrap(cu.cuModuleGetFunction, module, kernel.symbol.encode())
        if kernel.dynamic_shared_bytes > targets.STATIC_SHARED_BYTES:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            unwrap(cu.cuFuncSetAttribute, function, limit, kernel.dynamic_shared_bytes)
        return module, function

    def unload(self, module: Handle) -> None:
        cu.cuModuleUnload(module)

    def launch(self, function: Handle, shape: Sequence[int], shared: int, arguments: int) -> None:
        unwrap(cu.cuLaunchKernel, function, *shape, shared, self.stream, arguments, 0)

    def event(self) -> Handle:
        return unwrap(cu.cuEventCreate, 0)

    def record(self, event: Handle) -> None:
        unwrap(cu.cuEventRecord, event, self.stream)

    def elapsed_ms(self, start: Handle, stop: Handle) -> float:
        return float(unwrap(cu.cuEventElapsedTime, start, stop))

    def synchronize(self) -> None:
        unwrap(cu.cuStreamSynchronize, self.stream)

    def mapped_word(self) -> tuple[int, int]:
        host = int(unwrap(cu.cuMemHostAlloc, 4, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        return host, int(unwrap(cu.cuMemHostGetDevicePointer, host, 0))

    def wait_for(self, address: int, value: int) -> None:
        equal = cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        unwrap(cu.cuStreamWaitValue32, self.stream, address, value, int(equal))


def connect(info: DeviceInfo) -> Device:
    return Gpu(Cuda(info.ordinal_among(probe())))
