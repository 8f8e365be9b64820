"""benchmarks/loops.py reads real machine code rightly."""

import dataclasses
import re

import by_hand
import loops
import pytest
from small_triton import built, needs_triton

from tilefarm.codegen.llvm import nvptx

pytestmark = needs_triton
MATMUL = by_hand.matmul("?", 128, 4096, b="znk")
TILE = {"warps": 4, "block_m": 64, "block_n": 64, "block_k": 64}


@pytest.mark.parametrize(
    ("target", "matrix"), [("cuda:sm_80", "128 `HMMA"), ("hip:gfx942", "64 `v_mfma")]
)
def test_the_main_loop_has_one_blocks_products(target, matrix):
    """A warp has a quarter of 128x128x64: 128 products of 16x8x16, or 64 of 16x16x16."""
    found = loops.counts(built(MATMUL, target, **TILE | {"block_m": 128, "block_n": 128}))
    assert found["matrix"].startswith(matrix) and found["serialised"] == ""
    assert found["shared reads"] in ("16", "32") and re.fullmatch(
        r"\d+ of (8|16) B", found["stores"]
    )


def test_a_sum_that_is_used_too_early_serialises_wgmma():
    kernel = built(MATMUL, "cuda:sm_90", **TILE, stages=3)
    found = loops.counts(kernel)
    assert (found["shared reads"], found["serialised"]) == ("0", "no")
    first = r"wgmma\.mma_async\S+ \{(%\w+)[^;]*;"
    ptx = re.sub(first, r"\g<0> add.f32 \1, \1, \1;", kernel.asm, count=1)
    touched = dataclasses.replace(kernel, cubin=nvptx.assemble(ptx.encode(), "sm_90a")[0])
    assert loops.counts(touched)["serialised"] == "yes"
