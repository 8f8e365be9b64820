"""The least time that a card's limits allow a study's dispatch."""

from collections.abc import Mapping

from tilefarm.results.store import Study


def floor_us(study: Study, limits: Mapping[str, float]) -> tuple[float, str]:
    """The time, and whether `memory` or `arithmetic` sets it."""
    memory, arithmetic = study.bytes / limits["copy"], study.flops / limits[study.unit]
    return max((1e6 * memory, "memory"), (1e6 * arithmetic, "arithmetic"))
