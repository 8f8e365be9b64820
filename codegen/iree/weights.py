"""Finds the weights that a CPU reads from memory on every launch, since no cache holds them all."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from tilefarm.codegen import dtypes
from tilefarm.codegen.program import Site

CACHE_BYTES = 16 << 20  # A program with more weights than this has lost each before its next use.
# A smaller buffer arrives in no time. A larger one does not stay cached even when launched alone.
SMALLEST, LARGEST = 64 << 10, 64 << 20


def _sizes(site: Site, bindings: Set[int]) -> dict[int, int]:
    """The bytes of each buffer of weights, apart from tables, of which little is read."""
    if site.dispatch is None:
        return {}
    tables = {load.number for load in site.dispatch.loads if load.args[0].reads}
    return {
        position: (buffer.length.static or 0) * dtypes.size_of(buffer.dtype)
        for position, buffer in enumerate(site.dispatch.buffers)
        if buffer.binding in bindings and position not in tables
    }


def marked(sites: Sequence[Site], bindings: Mapping[str, Set[int]]) -> list[Site]:
    """The sites, with `Dispatch.streamed` set. `bindings` says which of each are constants."""
    pairs = [(site, _sizes(site, bindings[site.name])) for site in sites]
    if sum(len(site.calls) * sum(sizes.values()) for site, sizes in pairs) <= CACHE_BYTES:
        return list(sites)
    found = []
    for site, sizes in pairs:
        streamed = tuple(buffer for buffer, size in sizes.items() if SMALLEST <= size <= LARGEST)
        dispatch = replace(site.dispatch, streamed=streamed) if site.dispatch else None
        found.append(replace(site, dispatch=dispatch))
    return found
