"""Fake CUDA and HIP drivers. They find a binary's LLVM IR by its hash, and run it in the emulator.

Times are scripted.
FAKE_GPU_FAULTS maps, in JSON, a workgroup size to `fault`, `hang` or `refuse`.
"""

import ctypes
import hashlib
import json
import mmap
import os
import struct
import time
import traceback

import fake_library
import numpy as np

from tilefarm.codegen.native import instruments
from tilefarm.workers import gpu
from tilefarm.workers.emulator.machine import Emulator, Fault, Span

OK, INVALID_VALUE, NO_CONTEXT, INVALID_IMAGE, NOT_FOUND = 0, 1, 201, 200, 500
ILLEGAL_ADDRESS, OUT_OF_RESOURCES, UNKNOWN = 700, 701, 999
BASELINE_US, LAUNCH_COST_US, COLD_FACTOR = 100, 5000, 2
ARCH_NAME_OFFSET = 1160  # in hipDeviceProp_tR0600

API = [  # method, argument types, CUDA name, HIP name
    ("nothing", "i", "cuInit", "hipInit"),
    ("count", "p", "cuDeviceGetCount", "hipGetDeviceCount"),
    ("version", "p", "cuDriverGetVersion", "hipDriverGetVersion"),
    ("device", "pi", "cuDeviceGet", None),
    ("name", "pii", "cuDeviceGetName", None),
    ("uuid", "pi", "cuDeviceGetUuid", None),
    ("attribute", "pii", "cuDeviceGetAttribute", None),
    ("properties", "pi", None, "hipGetDevicePropertiesR0600"),
    ("bus", "pii", None, "hipDeviceGetPCIBusId"),
    ("handle", "pi", "cuDevicePrimaryCtxRetain", None),
    ("enter", "p", "cuCtxSetCurrent", "hipSetDevice"),
    ("handle", "pi", "cuStreamCreate", "hipStreamCreate"),
    ("handle", "pi", "cuEventCreate", "hipEventCreateWithFlags"),
    ("allocate", "pn", "cuMemAlloc", "hipMalloc"),
    ("allocate", "pn", "cuMemHostAlloc", "hipHostMalloc"),
    ("mapped", "pp", "cuMemHostGetDevicePointer", "hipHostGetDevicePointer"),
    ("free", "p", "cuMemFree", "hipFree"),
    ("upload", "ppn", "cuMemcpyHtoD", "hipMemcpyHtoD"),
    ("download", "ppn", "cuMemcpyDtoH", "hipMemcpyDtoH"),
    ("clear", "pinp", "cuMemsetD8Async", "hipMemsetD8Async"),
    ("load", "pp", "cuModuleLoadData", "hipModuleLoadData"),
    ("function", "pps", "cuModuleGetFunction", "hipModuleGetFunction"),
    ("nothing", "p", "cuModuleUnload", "hipModuleUnload"),
    ("nothing", "p", "cuFuncSetAttribute", None),
    ("launch", "piiiiiiippp", "cuLaunchKernel", "hipModuleLaunchKernel"),
    ("record", "pp", "cuEventRecord", "hipEventRecord"),
    ("hold", "ppi", "cuStreamWaitValue32", "hipStreamWaitValue32"),
    ("synchronize", "p", "cuStreamSynchronize", "hipStreamSynchronize"),
    ("elapsed", "ppp", "cuEventElapsedTime", "hipEventElapsedTime"),
]
NEED_A_CONTEXT = {"allocate", "upload", "download", "load", "launch", "record", "synchronize"}
KNOWN = {}  # by the hash of a binary: its kernel, and the case that it was last loaded for


def scripted_us(kernel):
    return BASELINE_US if kernel.generator == "iree" else 20 + int(kernel.digest[:4], 16) % 60


class Status(Exception):
    """Ends a driver call with an error code."""


def require(condition, code):
    if not condition:
        raise Status(code)


def put(address, value, kind=ctypes.c_void_p):
    kind.from_address(address).value = value


def put_text(address, text):
    ctypes.memmove(address, text + b"\0", len(text) + 1)


class FakeGpu:
    def __init__(self, subgroup_size):
        self.subgroup_size, self.memory, self.handles = subgroup_size, {}, [None]
        self.entered, self.sticky, self.gate = False, OK, None
        self.clock_us, self.cold, self.fresh = 0.0, False, False
        self.faults = json.loads(os.environ.get("FAKE_GPU_FAULTS", "{}"))

    def call(self, method, *args):
        try:
            if method in NEED_A_CONTEXT:
                require(self.entered, NO_CONTEXT)
                require(not self.sticky, self.sticky)
            getattr(self, method)(*args)
        except Status as status:
            return status.args[0]
        except Exception:  # ctypes would swallow it.
            traceback.print_exc()
            return UNKNOWN
        return OK

    def nothing(self, _):
        pass

    def count(self, out):
        put(out, 1, ctypes.c_int)

    def version(self, out):
        put(out, 13000 if self.subgroup_size == 32 else 70151831, ctypes.c_int)

    def device(self, out, ordinal):
        put(out, ordinal, ctypes.c_int)

    def name(self, out, size, device):
        put_text(out, b"Fake NVIDIA")

    def uuid(self, out, device):
        ctypes.memmove(out, bytes(range(16)), 16)

    def attribute(self, out, which, device):
        put(out, {75: 9, 76: 0, 20: 0, 38: 50 << 20}[which], ctypes.c_int)  # compute capability 9.0

    def properties(self, out, device):
        put_text(out, b"Fake AMD")
        put_text(out + ARCH_NAME_OFFSET, b"gfx942:sramecc+:xnack-")

    def bus(self, out, size, device):
        put_text(out, b"0000:c1:00.0")

    def enter(self, context):
        self.entered = True

    def handle(self, out, thing):
        self.handles.append(thing)
        put(out, len(self.handles) - 1)

    def allocate(self, out, size):
        block = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self.memory[block.ctypes.data] = block
        put(out, block.ctypes.data)

    def mapped(self, out, host):
        put(out, host)

    def free(self, address):
        require(self.memory.pop(address, None) is not None, INVALID_VALUE)

    def block(self, address, size):
        require(len(self.memory.get(address, ())) >= size, INVALID_VALUE)
        return address

    def upload(self, target, source, size):
        ctypes.memmove(self.block(target, size), source, size)
        self.fresh = True

    def download(self, target, source, size):
        ctypes.memmove(target, self.block(source, size), size)

    def clear(self, address, value, size, stream):
        self.block(address, size)

    def load(self, out, image):
        size = -1
        if ctypes.string_at(image, 4) == b"\x7fELF":
            segments, sections, *sizes = struct.unpack("<32xQQ6x4H", ctypes.string_at(image, 62))
            size = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        digest = hashlib.sha256(ctypes.string_at(image, size)).hexdigest()
        require(digest in KNOWN, INVALID_IMAGE)
        self.handle(out, digest)

    def function(self, out, module, name):
        kernel, _ = KNOWN[self.handles[module]]
        require(name + b"\0" in kernel.image, NOT_FOUND)
        self.handle(out, self.handles[module])

    def launch(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        kernel, case = KNOWN[self.handles[function]]
        if case is None:  # one of the timer's own
            self.cold = kernel.symbol == instruments.FLUSH
            return
        require(gx * gy * gz > 0 and 0 < bx * by * bz <= 1024 and not extra, INVALID_VALUE)
        fault = self.faults.get(str(bx)) if kernel.generator != "iree" and case.expected else None
        require(fault != "refuse", OUT_OF_RESOURCES)
        if fault == "hang":
            time.sleep(3600)
        # On a stream that is not held, the device waits for the host.
        self.clock_us += 0 if self.gate else LAUNCH_COST_US
        self.clock_us += scripted_us(kernel) * (COLD_FACTOR if self.cold else 1)
        self.cold = False
        # Only the first launch on new inputs is ever looked at.
        if not self.fresh or not (case.expected or kernel.generator == "source"):
            return
        self.fresh = False
        kinds = [ctypes.c_uint64] * len(case.arguments([0] * case.dispatch.bindings, kernel))
        pointers = (ctypes.c_void_p * len(kinds)).from_address(parameters)
        arguments = [kind.from_address(p).value for kind, p in zip(kinds, pointers, strict=True)]
        try:
            if fault == "fault":
                raise Fault
            self.compute(kernel, case, (gx, gy, gz), (bx, by, bz), shared, arguments)
        except Fault:  # The launch succeeds, and every later call fails.
            self.sticky = ILLEGAL_ADDRESS

    def compute(self, kernel, case, grid, size, shared, arguments):
        if kernel.generator == "iree":  # Its IR is of a newer LLVM than the emulator's.
            images = [self.memory[a - at] for a, at in zip(arguments, case.origins, strict=False)]
            for part in case.expected:
                case.view(images, part.buffer)[part.index] = part.value
            return
        if not kernel.llvm:  # Nothing here can run PTX or a code object.
            return
        spans = [Span(address, len(block), True) for address, block in self.memory.items()]
        emulator = Emulator(kernel.llvm, self.subgroup_size, kernel.symbol)
        emulator.launch(grid, size, arguments, spans, None, shared)

    def record(self, event, stream):
        self.handles[event] = self.clock_us

    def hold(self, stream, address, value):
        self.gate = (address, value)

    def synchronize(self, stream):
        if self.gate:
            address, value = self.gate
            assert ctypes.c_uint32.from_address(address).value == value, "deadlock"
            self.gate = None

    def elapsed(self, out, start, stop):
        put(out, (self.handles[stop] - self.handles[start]) / 1000, ctypes.c_float)


def _exports(device, column):
    def bind(method):
        return lambda *args: device.call(method, *args)

    return {row[column]: fake_library.callback(bind(row[0]), row[1]) for row in API if row[column]}


def install():
    """Call it before the first driver call: the bindings look each symbol up once."""
    cuda = _exports(FakeGpu(32), 2)

    def find(name, out, version, flags, status):
        put(out, cuda.get(name.decode()))
        return OK

    fake_library.load("libcuda.so.1", {"cuGetProcAddress_v2": fake_library.callback(find, "spinp")})
    os.environ["ROCM_PATH"] = os.devnull  # Otherwise hip-python opens /opt/rocm/lib by its path.
    fake_library.load("libamdhip64.so", _exports(FakeGpu(64), 3))
    create = gpu.Launcher.__init__

    def noted(self, device, kernel, *rest):
        for image in (kernel.binary, kernel.image):
            case = self.memory.case if isinstance(self, gpu.GpuKernel) else None
            KNOWN[hashlib.sha256(image).hexdigest()] = (kernel, case)
        create(self, device, kernel, *rest)

    gpu.Launcher.__init__ = noted
