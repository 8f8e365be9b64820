"""Element types, under their MLIR names. MLIR's `index` is `i64` here."""

import ml_dtypes
import numpy as np

NUMPY: dict[str, np.dtype] = {
    "i1": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
}


def is_float(dtype: str) -> bool:
    return not dtype.startswith("i")


def size_of(dtype: str) -> int:
    """Bytes in memory. An i1 takes a whole byte."""
    return NUMPY[dtype].itemsize


def bits_of(dtype: str) -> int:
    return 1 if dtype == "i1" else 8 * size_of(dtype)


def wrap(value: int, dtype: str) -> int:
    """The signed integer that `value` becomes in `dtype`."""
    half = 1 << (bits_of(dtype) - 1)
    return (value + half) % (2 * half) - half
