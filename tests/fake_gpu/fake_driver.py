"""Builds and loads the fake libcuda and libamdhip64, and answers their calls. See README.md.

Every Python process imports this as it starts, so slow imports wait for a first call.
"""

import ctypes
import functools
import importlib
import importlib.machinery
import os
import sys
import zlib
from pathlib import Path

HERE = Path(__file__).parent
# As in a container or in ROCm's wheels, there is no library of the bare name that IREE opens.
SONAMES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}
MOST_ARGUMENTS, UNKNOWN = 128, 999
COLD_FACTOR = 2  # as in card.c


def _fields(names, length=0):
    return [(name, ctypes.c_int64 * length if length else ctypes.c_int64) for name in names.split()]


class Facts(ctypes.Structure):
    """What the driver knows of a kernel, as in card.h."""

    _fields_ = (
        *_fields("number registers static_shared local_bytes most_threads refused_threads"),
        *_fields("required cluster", 3),
        *_fields("arguments"),
        *_fields("widths", MOST_ARGUMENTS),
    )


class Launch(ctypes.Structure):
    """A launch as it reaches the card, as in card.h."""

    _fields_ = (
        *_fields("kernel"),
        *_fields("grid size", 3),
        *_fields("shared arguments"),
        *_fields("words", MOST_ARGUMENTS),
        ("blocks", ctypes.c_int64 * 3 * MOST_ARGUMENTS),
        *_fields("flushes"),
        ("time_us", ctypes.c_double),
    )


class Status(Exception):
    """Ends a driver call with an error code and a reason."""


def library(kind):
    """The path of a fake driver, which is compiled whenever its source has changed."""
    sources = [HERE / "card.c", HERE / f"{kind}.c"]
    stamp = zlib.crc32(b"".join(path.read_bytes() for path in [HERE / "card.h", *sources]))
    path = HERE / "__pycache__" / f"{stamp:08x}" / SONAMES[kind]
    if not path.exists():
        import subprocess

        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{kind}.{os.getpid()}")
        options = ["-shared", "-fPIC", "-O1", "-fvisibility=hidden", f"-Wl,-soname,{path.name}"]
        libraries = ["-Wl,-Bsymbolic", "-lm", "-ldl", "-lpthread"]
        subprocess.run(["cc", *options, *sources, "-o", draft, *libraries], check=True)
        draft.replace(path)
    return path


def _callback(module, name, *types):
    def call(*args):
        try:
            getattr(importlib.import_module(module), name)(*args)
        except Status as status:
            code, reason = status.args
            print(f"fake GPU: {reason}", file=sys.stderr)
            return code
        except Exception:  # ctypes would take it for a success.
            sys.excepthook(*sys.exc_info())
            return UNKNOWN
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)


_pointer, _text, _number = ctypes.POINTER, ctypes.c_char_p, ctypes.c_int64
_CALLBACKS = (
    _callback("fake_images", "load", ctypes.c_void_p, _text, _number, _pointer(_number)),
    _callback("fake_images", "describe", _number, _text, _pointer(Facts)),
    _callback("fake_launches", "execute", _pointer(Launch)),
)


_shelf = functools.partial(importlib.import_module, "fake_shelf")


class _Watcher:
    """Lets `fake_shelf` patch each module that makes images, when that module is imported."""

    @staticmethod
    def find_spec(name, path, target=None):
        if not name.startswith("tilefarm.") or name not in _shelf().WATCHED:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_patch(module):
            run(module)
            _shelf().watch(module, setattr)

        spec.loader.exec_module = run_and_patch
        return spec


@functools.cache
def install():
    """Call it before tilefarm is imported."""
    for kind in SONAMES:
        ctypes.CDLL(str(library(kind))).fake_connect(*_CALLBACKS)
    sys.meta_path.insert(0, _Watcher)
