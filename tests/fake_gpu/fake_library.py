"""A shared library with no code, whose symbols are the addresses of Python callbacks."""

import ctypes
import struct
import sys
import tempfile
from pathlib import Path

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "n": ctypes.c_size_t, "s": ctypes.c_char_p}
_alive = []


def callback(function, types):
    _alive.append(ctypes.CFUNCTYPE(ctypes.c_int, *[_TYPES[t] for t in types])(function))
    return ctypes.cast(_alive[-1], ctypes.c_void_p).value


def load(soname, symbols):
    """A later dlopen of `soname` in this process gets this library."""
    strings, table, count = b"\0" + soname.encode() + b"\0", bytes(24), len(symbols) + 1
    for name, address in symbols.items():
        table += struct.pack("<IBBHQQ", len(strings), 0x12, 0, 0xFFF1, address, 0)  # absolute
        strings += name.encode() + b"\0"
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))  # one chain
    dynamic_at, dynamic_size = 64 + 3 * 56, 7 * 16
    table_at = dynamic_at + dynamic_size
    hashes_at = table_at + len(table)
    strings_at = hashes_at + len(hashes)
    tags = {4: hashes_at, 5: strings_at, 6: table_at, 10: len(strings), 11: 24, 14: 1, 0: 0}
    with Path(sys.executable).open("rb") as python:
        machine = struct.unpack("<18xH", python.read(20))[0]
    header = (b"\x7fELF\2\1\1", 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    image = struct.pack("<7s9xHHIQQQI6H", *header)
    segments = (1, 0, strings_at + len(strings)), (2, dynamic_at, dynamic_size), (0x6474E551, 0, 0)
    for kind, at, size in segments:  # load, dynamic, stack
        image += struct.pack("<II6Q", kind, 6, at, at, at, size, size, 1 << 16 if kind == 1 else 8)
    image += b"".join(struct.pack("<QQ", *tag) for tag in tags.items()) + table + hashes + strings
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, soname).write_bytes(image)
        ctypes.CDLL(str(Path(folder, soname)))
