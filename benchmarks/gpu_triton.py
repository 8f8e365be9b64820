"""Autotuned Triton kernels for gpu.py, with the signatures of `torch.nn.functional`."""

import torch
import triton
import triton.language as tl

_TILES = [
    (16, 32, 256, 2),
    (16, 64, 128, 4),
    (64, 128, 32, 4),
    (128, 128, 64, 4),
    (128, 256, 64, 8),
]


@triton.autotune(
    [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=warps, num_stages=stages)
        for m, n, k, warps in _TILES
        for stages in (3, 4)
    ],
    key=["rows", "k_stride"],
)
@triton.jit
def _linear(
    x, w, bias, y, rows, k_stride, n_stride,
    SIZE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, SIZE, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(x + m * SIZE + k[None, :], mask=m < rows, other=0.0)
        total = tl.dot(left, tl.load(w + k[:, None] * k_stride + n * n_stride), total)
    tl.store(y + m * SIZE + n, total.to(tl.float16) + tl.load(bias + n), mask=m < rows)


def linear(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """For square weights whose size is a multiple of 256."""
    y, (rows, size) = torch.empty_like(x), x.shape
    launch = _linear[lambda tile: (triton.cdiv(rows, tile["BM"]), size // tile["BN"])]
    launch(x, w, bias, y, rows, w.stride(1), w.stride(0), size)
    return y


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2, 4, 8)], key=[])
@triton.jit
def _softmax(x, y, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    row = tl.load(x + at)
    e = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, e / tl.sum(e, 0))


def softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Over rows whose length is a power of two."""
    y = torch.empty_like(x)
    _softmax[(x.shape[0],)](x, y, x.shape[dim])
    return y
