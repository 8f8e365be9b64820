"""Gathers a source file and the local headers that it reaches, for nodes share no file system."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tilefarm.codegen.source.recipe import File
from tilefarm.errors import InputError, unreadable

MAX_BYTES = 16 << 20
MAX_FILES = 2000
_INCLUDE = re.compile(rb'^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*include[ \t]*(["<])([^">\n\0]+)', re.M)


def read(path: Path, room: int = MAX_BYTES) -> bytes:
    """A file's bytes. Raises InputError if it cannot be read, or has more than `room` of them."""
    try:
        with path.open("rb") as file:
            data = file.read(room + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if len(data) > room:
        raise InputError(f"{path}: a kernel's files may have at most {MAX_BYTES >> 20} MiB in all")
    return data


def gather(source: Path, folders: Sequence[Path]) -> tuple[tuple[File, ...], tuple[str, ...]]:
    """The files, the source first, and `folders`, both relative to a folder above them all."""
    source, *folders = (Path(os.path.normpath(path.absolute())) for path in (source, *folders))
    found, waiting, room = dict[Path, bytes](), [source], MAX_BYTES
    while waiting:
        if (path := waiting.pop()) in found:
            continue
        if len(found) == MAX_FILES:
            raise InputError(f"{source} includes more than {MAX_FILES} files")
        found[path] = read(path, room)
        room -= len(found[path])
        for quote, name in dict.fromkeys(_INCLUDE.findall(found[path])):
            places = [path.parent, *folders] if quote == b'"' else folders
            headers = (Path(os.path.normpath(place / os.fsdecode(name))) for place in places)
            waiting += [header for header in headers if os.access(header, os.R_OK)][:1]
    root = os.path.commonpath([*folders, *(path.parent for path in found)])
    files = tuple(File(str(path.relative_to(root)), data) for path, data in found.items())
    return files, tuple(str(folder.relative_to(root)) for folder in folders)
