"""The least time that a card's limits allow a study's dispatch."""

from collections.abc import Mapping

from tilefarm.results.rows import Study

CACHED_BYTES = 8 << 20  # With a warm cache, a dispatch this small need not touch main memory.


def floor_us(study: Study, limits: Mapping[str, float]) -> tuple[float, str]:
    """The roofline's least time for a launch, and whether `memory` or `arithmetic` sets it."""
    stream = "cached" if study.cache == "warm" and study.bytes <= CACHED_BYTES else "copy"
    memory, arithmetic = study.bytes / limits[stream], study.flops / limits[study.unit]
    return max((1e6 * memory, "memory"), (1e6 * arithmetic, "arithmetic"))
