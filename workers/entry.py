"""Loads a user's CPU kernel, which is a shared library or an object file, into this process."""

import _ctypes
import ctypes
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.llvm import backend
from tilefarm.workers.device import LaunchRefused

SHARED_LIBRARY = 3  # in an ELF header's `e_type`
_LIBM = ctypes.CDLL("libm.so.6")
_TAKES = (ctypes.c_void_p, ctypes.c_int64)


class Entry:
    """Called with a number, it calls the kernel that many times, with no Python in between."""

    def __init__(self, kernel: Kernel, arguments: Sequence[int]) -> None:
        self._words = np.array([*arguments, 0], np.uint64)
        self._address = self._words.ctypes.data
        if kernel.binary[16] != SHARED_LIBRARY:
            self._engine, self._call = backend.procedure(
                "", kernel.symbol, *_TAKES, objects=(kernel.binary,)
            )
            return
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(kernel.binary)
            file.flush()
            # Loading code built with -ffast-math would flush denormals for every later kernel.
            _LIBM.fegetenv(environment := ctypes.create_string_buffer(256))
            try:
                library = ctypes.CDLL(file.name)
            except OSError as error:
                raise LaunchRefused(str(error)) from None
        _LIBM.fesetenv(environment)
        self._call = ctypes.CFUNCTYPE(None, *_TAKES)((kernel.symbol, library))
        if b"omp.so" not in kernel.binary:  # OpenMP's threads outlive a call, and need their code.
            weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False

    def __call__(self, calls: int) -> None:
        self._call(self._address, calls)
