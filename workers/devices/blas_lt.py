"""cuBLASLt and hipBLASLt, through ctypes. They have one API, with different numbers in it."""

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from tilefarm.codegen.gemm import Gemm, Matrix

WORKSPACE_BYTES = 128 << 20
_TYPES = {"f32": 0, "f16": 2, "bf16": 14}  # cudaDataType and hipDataType
_EPILOGUE_BIAS, _MAX_WORKSPACE_BYTES = 4, 1
_REDUCTION_SCHEME_MASK, _REDUCE_IN_COMPUTE_TYPE, _MIN_ALIGNMENT_A = 3, 2, 5  # cuBLASLt's alone


class LibraryError(Exception):
    """The library is not there, or turned a call down."""


@dataclass(frozen=True)
class Vendor:
    """What differs between the two libraries: the numbers of `cublasLt.h` or `hipblaslt.h`."""

    name: str
    prefix: str
    compute: int  # COMPUTE_32F
    plain: int  # OP_N. OP_T follows it.
    transpose_a: int  # TRANSB follows it.
    epilogue: int  # BIAS_POINTER follows it.
    batch_count: int  # STRIDED_BATCH_OFFSET follows it.
    algorithm_words: int


CUBLAS = Vendor("cuBLASLt", "cublasLt", 68, 0, 3, 7, 5, 8)
HIPBLAS = Vendor("hipBLASLt", "hipblasLt", 2, 111, 0, 2, 0, 3)


class Library:
    """A vendor's library with its handle, on the current device."""

    def __init__(self, vendor: Vendor, path: str) -> None:
        self.vendor, self._functions = vendor, ctypes.CDLL(path)
        self.handle = c_void_p()
        self.call("Create", byref(self.handle))

    def call(self, name: str, *args: object) -> None:
        """Call a function by its name after the vendor's prefix. Raises LibraryError."""
        if status := self._function(name)(*args):
            raise LibraryError(f"{self.vendor.prefix}{name} returned status {status}")

    def _function(self, name: str) -> Any:
        return getattr(self._functions, self.vendor.prefix + name)

    @property
    def version(self) -> int:
        if self.vendor is CUBLAS:
            return int(self._function("GetVersion")())
        version = ctypes.c_int()
        self.call("GetVersion", self.handle, byref(version))
        return version.value

    def describe(self, owner: object, kind: str, *args: object, attributes: dict[int, Any]) -> Any:
        """A new descriptor, which lasts as long as `owner`."""
        descriptor = c_void_p()
        self.call(f"{kind}Create", byref(descriptor), *args)
        weakref.finalize(owner, self._function(f"{kind}Destroy"), descriptor).atexit = False
        for number, value in attributes.items():
            size = c_size_t(ctypes.sizeof(value))
            self.call(f"{kind}SetAttribute", descriptor, number, byref(value), size)
        return descriptor


@functools.cache
def library(kind: str) -> Library | None:
    """The library for `cuda` or for `hip`, or None if it is not installed."""
    if kind == "cuda":
        from cuda import pathfinder

        try:
            return Library(CUBLAS, pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
        except pathfinder.DynamicLibNotFoundError:  # It is only a yardstick, and is optional.
            return None
    from rocm.bindings.util.paths import get_library_path

    try:
        return Library(HIPBLAS, os.fsdecode(get_library_path("hipblaslt")))
    except OSError:  # It is only a yardstick, and is optional.
        return None


class Matmul:
    """One matmul on device memory.

    The libraries store by columns, and so see each row-major matrix transposed. They are asked for
    the transposed product, in which the two operands change places.
    """

    def __init__(self, library: Library, gemm: Gemm, address: Callable[[Matrix], int]) -> None:
        self._library, vendor = library, library.vendor
        self._alpha, self._beta = ctypes.c_float(1), ctypes.c_float(1 if gemm.c else 0)
        matrices = (gemm.b, gemm.a, gemm.c or gemm.d, gemm.d)
        self._addresses = [address(matrix) for matrix in matrices]
        self._layouts = [self._layout(matrix, gemm.batch) for matrix in matrices]
        attributes: dict[int, Any] = {
            vendor.transpose_a + i: c_int32(vendor.plain if matrix.row_major else vendor.plain + 1)
            for i, matrix in enumerate(matrices[:2])
        }
        if gemm.bias:
            attributes[vendor.epilogue] = c_uint32(_EPILOGUE_BIAS)
            attributes[vendor.epilogue + 1] = c_void_p(address(gemm.bias))
        types = (vendor.compute, _TYPES["f32"])
        self._operation = library.describe(self, "MatmulDesc", *types, attributes=attributes)

    def _layout(self, matrix: Matrix, batch: int) -> Any:
        sides = (matrix.columns, matrix.rows) if matrix.row_major else (matrix.rows, matrix.columns)
        shape = (_TYPES[matrix.dtype], *map(c_uint64, sides), c_int64(matrix.leading))
        first = self._library.vendor.batch_count
        batched = {first: c_int32(batch), first + 1: c_int64(matrix.batch_stride)}
        attributes = batched if batch > 1 else {}
        return self._library.describe(self, "MatrixLayout", *shape, attributes=attributes)

    def algorithms(self, most: int) -> list[Any]:
        """The algorithms that the library's heuristic expects to be fastest, the best first."""
        library, wishes = self._library, dict[int, Any]()
        wishes[_MAX_WORKSPACE_BYTES] = c_uint64(WORKSPACE_BYTES)
        if library.vendor is CUBLAS:
            # By default it may add up split sums in the result's type, which no kernel of ours may.
            wishes[_REDUCTION_SCHEME_MASK] = c_uint32(_REDUCE_IN_COMPUTE_TYPE)
            for i, address in enumerate(self._addresses):
                wishes[_MIN_ALIGNMENT_A + i] = c_uint32(math.gcd(address, 256))
        preference = library.describe(self, "MatmulPreference", attributes=wishes)

        class Result(ctypes.Structure):
            _fields_ = (
                ("algorithm", c_uint64 * library.vendor.algorithm_words),
                ("workspace_bytes", c_size_t),
                ("status", c_int32),
                ("waves", ctypes.c_float),
                ("reserved", c_int32 * 4),
            )

        results, count = (Result * most)(), ctypes.c_int()
        problem = (library.handle, self._operation, *self._layouts, preference)
        library.call("MatmulAlgoGetHeuristic", *problem, most, results, byref(count))
        return [result.algorithm for result in results[: count.value] if not result.status]

    def launch(self, algorithm: Any, workspace: int, stream: int) -> None:
        """Queue the matmul on a stream, with one of `algorithms`."""
        pairs = zip(map(c_void_p, self._addresses), self._layouts, strict=True)
        a, b, c, d = pairs
        operands = (byref(self._alpha), *a, *b, byref(self._beta), *c, *d)
        means = (algorithm, c_void_p(workspace), c_size_t(WORKSPACE_BYTES), c_void_p(stream))
        self._library.call("Matmul", self._library.handle, self._operation, *operands, *means)
