"""How coarse the float types are, and so how far two correct results may differ."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from tilefarm.codegen import dtypes

# With no reference: a share of an element's size plus the typical size of the elements.
ROUNDOFFS, LARGEST_SHARE = 4096, 0.05


def roundoff(dtype: str) -> float:
    """The largest relative error of rounding to a float type."""
    return float(ml_dtypes.finfo(dtypes.NUMPY[dtype]).eps) / 2


def coarsest(types: Iterable[str]) -> str:
    """The float type with the largest roundoff, or nothing if none is a float."""
    return max(filter(dtypes.is_float, types), key=roundoff, default="")


def disagreement(value: np.ndarray, narrowest: str) -> np.ndarray:
    """How far two correct programs may differ, if all that is known is their coarsest type."""
    return min(ROUNDOFFS * roundoff(narrowest or "f32"), LARGEST_SHARE) * magnitude(value)


def magnitude(value: np.ndarray) -> np.ndarray:
    """Each element's size, plus the root mean square of those that are finite."""
    finite = value[np.isfinite(value)]
    return finite_size(value) + (np.sqrt(np.mean(finite**2)) if finite.size else 0)


def finite_size(x: np.ndarray) -> np.ndarray:
    """Each element's absolute value, with 0 for NaN and the infinities."""
    size, finite = np.asarray(np.abs(x)), np.isfinite(x)
    return size if finite.all() else np.where(finite, size, 0)
