"""A job as it travels. Large data is left out and named by its hash, so that it is sent once."""

import functools
import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any

LARGE_BYTES = 1 << 20
KEPT = 16  # pieces of large data, by the sender and by each receiver

Large = dict[str, Callable[[], bytes]]  # by hash: a call that fetches the data
Parcel = tuple[bytes, Large]


class Packer:
    """Pickles jobs. Each piece of large data goes to `share` once, which says how to fetch it."""

    def __init__(self, share: Callable[[bytes], Callable[[], bytes]]) -> None:
        @functools.lru_cache(maxsize=KEPT)
        def shared(data: bytes) -> tuple[str, Callable[[], bytes]]:
            return hashlib.sha256(data).hexdigest(), share(data)

        self._shared = shared

    def pack(self, call: object) -> Parcel:
        stream = io.BytesIO()
        writer = _Pickler(stream)
        writer.shared, writer.large = self._shared, {}
        writer.dump(call)
        return stream.getvalue(), writer.large


class _Pickler(pickle.Pickler):
    """Writes a hash in place of each large `bytes`, and lists those in `large`."""

    shared: Callable[[bytes], tuple[str, Callable[[], bytes]]]
    large: Large

    def persistent_id(self, item: object) -> str | None:
        if type(item) is not bytes or len(item) < LARGE_BYTES:
            return None
        digest, self.large[digest] = self.shared(item)
        return digest


class _Unpickler(pickle.Unpickler):
    """Calls `fetch` for each hash that stands for large data."""

    fetch: Callable[[str], bytes]

    def persistent_load(self, digest: str) -> bytes:
        return self.fetch(digest)


def unpack(job: bytes, fetch: Callable[[str], bytes]) -> Any:
    """The job that `Packer.pack` pickled. `fetch` gives the data of each hash in it."""
    reader = _Unpickler(io.BytesIO(job))
    reader.fetch = fetch
    return reader.load()
