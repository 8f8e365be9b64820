"""LLVM IR as text: the types of kernels' parameters, and a call that takes them from memory."""

import math
import re
from collections.abc import Sequence

FLOATS = {"half": "float16", "bfloat": "bfloat16", "float": "float32", "double": "float64"}
_SIZES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}


def size_of(kind: str) -> int:
    """The bytes of a scalar, or of a vector or an array of scalars."""
    element = re.findall(r"\w+", kind)[-1]
    counts = map(int, re.findall(r"(\d+) x ", kind))
    return math.prod(counts) * (_SIZES.get(element) or -(-int(element[1:]) // 8))


def from_words(words: str, kinds: Sequence[str]) -> tuple[str, str]:
    """Lines that load a value of each type from an array of 64-bit words, and a list of them."""
    loads = "".join(
        f"%p{i} = getelementptr i64, ptr {words}, i64 {i}\n%a{i} = load {kind}, ptr %p{i}\n"
        for i, kind in enumerate(kinds)
    )
    return loads, ", ".join(f"{kind} %a{i}" for i, kind in enumerate(kinds))
