"""Holds the emulator's `wgmma`, TMA and `mbarrier` to another compiler's use of them."""

import by_hand
import numpy as np
import pytest
import support
from small_triton import built

from tilefarm.workers import emulator
from tilefarm.workers.devices.base import aligned
from tilefarm.workers.emulator.cluster import Span
from tilefarm.workers.emulator.machine import Emulator

triton = pytest.importorskip("triton", reason="needs tilefarm[triton]")
tl = triton.language

# Between them they have both orientations of each operand, each swizzle, and rows in registers.
GENERATED = {
    "rows": (by_hand.matmul("?", 80, 144), {"block_n": 128, "block_k": 64}),
    "turned": (by_hand.matmul(80, 48, 80, "bf16", "zkm", "znk"), {"block_k": 32}),
    "narrow": (by_hand.matmul("?", 48, 48), {"block_n": 16, "block_k": 16}),
    "attention": (by_hand.attention("?", 128, 64), {"block_n": 64}),
}


@pytest.mark.parametrize("name", GENERATED)
def test_tritons_wgmma_is_right_in_the_emulator(name):
    dispatch, changes = GENERATED[name]
    kernel = built(dispatch, "cuda:sm_90", warps=4, block_m=64, stages=3, **changes)
    assert "wgmma.mma_async" in kernel.llvm
    support.check(kernel, dispatch, by_hand.launch(75), "cuda:sm_90")


@triton.jit
def by_descriptors(x, w, y, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WIDE: tl.constexpr):
    left = tl.make_tensor_descriptor(x, [M, K], [K, 1], [64, WIDE])
    right = tl.make_tensor_descriptor(w, [K, N], [N, 1], [WIDE, 2 * WIDE])
    total = tl.zeros((64, 2 * WIDE), tl.float32)
    for k in range(0, K, WIDE):
        total = tl.dot(left.load([0, k]), right.load([k, 0]), total)
    m, n = tl.arange(0, 64)[:, None], tl.arange(0, 2 * WIDE)[None, :]
    tl.store(y + m * N + n, total, (m < M) & (n < N))


@pytest.mark.parametrize("wide", [16, 64])
def test_tritons_tensor_copies_are_right_in_the_emulator(wide, monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    sizes = {"M": 50, "N": 2 * wide - 8, "K": 4 * wide + 8, "WIDE": wide}
    signature = {"x": "*fp16", "w": "*fp16", "y": "*fp32"} | dict.fromkeys(sizes, "constexpr")
    hints = {(i,): [["tt.divisibility", 16]] for i in range(3)}
    compiled = triton.compile(
        triton.compiler.ASTSource(by_descriptors, signature, sizes, hints),
        triton.backends.compiler.GPUTarget("cuda", 90, 32),
        {"num_warps": 4, "num_stages": 3, "ptx_version": 87},
    )
    assert "cp.async.bulk.tensor" in compiled.asm["llir"]
    m, n, k, _ = sizes.values()
    x, w = (aligned(2 * a * b).view(np.float16).reshape(a, b) for a, b in ((m, k), (k, n)))
    for operand in (x, w):
        operand[:] = np.random.default_rng(len(operand)).integers(-4, 5, operand.shape)
    y, scratch = aligned(4 * m * n).view(np.float32).reshape(m, n), aligned(1024)
    spans = [Span(each.ctypes.data, each.nbytes, True) for each in (x, w, y, scratch)]
    machine = Emulator(emulator.triton.rewritten(compiled.asm["llir"], 32), 32)
    words = [*(span.address for span in spans), 0]
    machine.launch((1, 1, 1), (128, 1, 1), words, spans, None, compiled.metadata.shared)
    assert np.array_equal(y, x.astype(float) @ w.astype(float))
