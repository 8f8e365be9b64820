"""A shared library with no code: it gives a few symbols, and leaves the rest to another library."""

import ctypes
import struct
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 1, 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _ABSOLUTE, _READ_WRITE = 0x12, 0xFFF1, 6
_HEADER_BYTES, _SEGMENT_BYTES, _SYMBOL_BYTES, _TAG_BYTES = 64, 56, 24, 16


def _image(soname: str, behind: str, symbols: Mapping[str, int]) -> bytes:
    """A 64-bit ELF file. Each symbol is an address in this process."""
    strings, table, count = b"\0", bytes(_SYMBOL_BYTES), len(symbols) + 1
    tags = {}
    for tag, name in ((_SONAME, soname), (_NEEDED, behind)):
        tags[tag] = len(strings)
        strings += name.encode(errors="surrogateescape") + b"\0"
    for name, address in symbols.items():
        table += struct.pack("<IBBHQQ", len(strings), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        strings += name.encode() + b"\0"
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))  # one chain
    tags_at, tags_size = _HEADER_BYTES + 3 * _SEGMENT_BYTES, 8 * _TAG_BYTES
    tags[_SYMBOLS] = tags_at + tags_size
    tags[_HASH] = tags[_SYMBOLS] + len(table)
    tags[_STRINGS] = tags[_HASH] + len(hashes)
    tags |= {_STRINGS_SIZE: len(strings), _SYMBOL_SIZE: _SYMBOL_BYTES, 0: 0}
    with Path(sys.executable).open("rb") as python:
        (machine,) = struct.unpack("<18xH", python.read(20))
    header = (3, machine, 1, 0, _HEADER_BYTES, 0, 0, _HEADER_BYTES, _SEGMENT_BYTES, 3, 0, 0, 0)
    image = struct.pack("<7s9xHHIQQQI6H", b"\x7fELF\2\1\1", *header)
    for kind, at, size, alignment in (
        (_LOAD, 0, tags[_STRINGS] + len(strings), 1 << 16),
        (_DYNAMIC, tags_at, tags_size, 8),
        (_STACK, 0, 0, 8),
    ):
        image += struct.pack("<II6Q", kind, _READ_WRITE, at, at, at, size, size, alignment)
    listed = b"".join(struct.pack("<QQ", *tag) for tag in tags.items())
    return image + listed + table + hashes + strings


def load(soname: str, behind: str, symbols: Mapping[str, int]) -> None:
    """Make this process find `symbols` under `soname`, and all others in the library `behind`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, soname).write_bytes(_image(soname, behind, symbols))
        ctypes.CDLL(str(Path(folder, soname)))
