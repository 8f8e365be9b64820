"""Host memory with the alignment that a device's allocator gives."""

import numpy as np

ALIGNMENT = 256


def aligned(size: int) -> np.ndarray:
    """`size` zero bytes."""
    block = np.zeros(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]
