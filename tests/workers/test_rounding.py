"""How matrix instructions round, and that the tolerance allows for it."""

import ctypes
import math
from fractions import Fraction

import numpy as np
import programs
import pytest
import support
from test_checking import answered

from tilefarm.codegen import dtypes, native
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.llvm import backend
from tilefarm.workers.checking import case
from tilefarm.workers.checking.case import WrongResult
from tilefarm.workers.emulator import Emulation, Emulator, tensor_core

STEP = """
define void @step(ptr %xs, ptr %ys, ptr %sums, i64 %count, i64 %depth) {
entry:
  br label %next
next:
  %i = phi i64 [0, %entry], [%later, %next]
  %row = udiv i64 %i, %depth
  %px = getelementptr <16 x float>, ptr %xs, i64 %i
  %py = getelementptr <16 x float>, ptr %ys, i64 %i
  %ps = getelementptr float, ptr %sums, i64 %row
  %x = load <16 x float>, ptr %px, align 4
  %y = load <16 x float>, ptr %py, align 4
  %old = load float, ptr %ps
  %new = call float @emu.dot.DTYPE(<16 x float> %x, <16 x float> %y, float %old)
  store float %new, ptr %ps
  %later = add i64 %i, 1
  %more = icmp ult i64 %later, %count
  br i1 %more, label %next, label %done
done:
  ret void
}
"""


def dots(chip, dtype, x, y, start=0):
    """The dot product of each row of `x` with that of `y`, as the chip makes it."""
    x, y = (np.ascontiguousarray(each, np.float32) for each in np.broadcast_arrays(x, y))
    sums = np.full(x.shape[:-1], start, np.float32)
    text = tensor_core.define(chip, dtype) + STEP.replace("DTYPE", dtype)
    _engine, call = backend.procedure(text, "step", *[ctypes.c_int64] * 5)
    call(x.ctypes.data, y.ctypes.data, sums.ctypes.data, x.size // 16, x.shape[-1] // 16)
    return sums


def by_the_model(x, y, terms, bits, lowest):
    def exponent(value, least):
        return max(least, math.frexp(value)[1] - 1) if value else -400

    def cut(value, power):
        return math.trunc(Fraction(value) / Fraction(2) ** power) * Fraction(2) ** power

    total = Fraction(0)
    for pairs in np.stack([x, y], 1).astype(float).reshape(-1, terms, 2):
        exponents = [exponent(p, lowest) + exponent(q, lowest) for p, q in pairs]
        top = max(*exponents, exponent(total, -126))
        total = sum(cut(term, top - bits) for term in [total, *pairs.prod(1)])
        total = cut(total, exponent(total, -126) - 23)
    return total


@pytest.mark.parametrize(("dtype", "lowest"), [("f16", -14), ("bf16", -126)])
@pytest.mark.parametrize(("chip", "terms", "bits"), [("sm_80", 8, 24), ("sm_90a", 16, 25)])
def test_sums_are_cut_as_the_published_model_says(chip, terms, bits, dtype, lowest):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal((2, 30, 48)) * 2.0 ** rng.integers(-20, 4, (2, 30, 48))
    x, y = spread.astype(dtypes.NUMPY[dtype])
    wanted = [by_the_model(p, q, terms, bits, lowest) for p, q in zip(x, y, strict=True)]
    assert dots(chip, dtype, x, y).tolist() == wanted


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "gfx90a", "gfx942"])
def test_nan_and_infinity_pass_through(chip):
    x = np.zeros((3, 32))
    x[:, 3], x[:, 20] = [np.nan, np.inf, np.inf], [1, 1, -np.inf]
    np.testing.assert_equal(dots(chip, "f16", x, np.ones(32)), [np.nan, np.inf, np.nan])


def test_only_mi200_flushes_subnormals():
    x, y = np.full((1, 16), 2.0**-15), np.ones(16)
    assert [dots(chip, "f16", x, y)[0] for chip in ("gfx90a", "gfx942")] == [0, 2.0**-11]


def product(m, n, k, after=None):
    p = programs.Builder(m=m, n=n, k=k)
    sums = p.contract(p.arg("mk", "f16"), p.arg("nk", "f16"), p.empty("mn", "f32", "0.0"))
    result = p.generic([sums], p.empty("mn", "f32"), after) if after else sums
    return support.extract(p.text(result)).sites[-1].dispatch


def operands(example, k):
    x, w = (example.view(example.images, i).reshape(-1, k) for i in sorted(example.dispatch.read))
    return x[:, None], w[None]


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "gfx90a"])
def test_a_long_sum_passes_as_the_chip_rounds_it_and_fails_with_a_tile_dropped(chip):
    k = 28672
    example = case.cases(product(16, 16, k), Launch())[0]
    x, w = operands(example, k)
    example.check(answered(example, dots(chip, "f16", x, w).ravel()))
    with pytest.raises(WrongResult, match=r"^2\d\d of 256"):
        example.check(answered(example, dots(chip, "f16", x[..., 16:], w[..., 16:]).ravel()))


def test_a_long_sum_of_positive_terms_passes_but_not_on_a_cpu():
    k = 11008
    dispatch = product(16, 16, k, "%r = math.sqrt %a : f32")
    on_gpu, on_cpu = (case.cases(dispatch, Launch(), gpu)[0] for gpu in (True, False))
    roots = np.sqrt(dots("sm_80", "f16", *operands(on_gpu, k))).ravel()
    on_gpu.check(answered(on_gpu, roots))
    with pytest.raises(WrongResult):
        on_cpu.check(answered(on_cpu, roots))


def test_no_input_is_subnormal_but_a_factor_may_be():
    dispatch = product(16, 16, 256)
    assert all(
        np.abs(x).min() >= 2.0**-14 for x in operands(case.cases(dispatch, Launch())[0], 256)
    )
    example = case.Case(dispatch, Launch(), lambda buffer: np.array(2.0**-15 if buffer else 1))
    example.check(answered(example, 0))
    with pytest.raises(WrongResult):
        example.check(answered(example, -(2.0**-7)))


@pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
def test_an_emulated_kernel_rounds_as_its_chip(chip):
    dispatch, target = product(16, 16, 256), support.target(f"cuda:{chip}")
    config = {"template": "matrix", "workgroup_size": 32, "subgroups_n": 1, "block_k": 32}
    config |= {"register_m": 1, "register_n": 1, "vector_width": 8, "group_m": 1, "stages": 2}
    kernel = native.build(dispatch, target, config | {"shared_layout": "plain"})
    example = case.cases(dispatch, Launch())[0]
    emulation = Emulation(Emulator.of(kernel), kernel, example)
    emulation.run([0])
    got = example.view(emulation.memory, dispatch.stores[0].buffer)
    assert got.tolist() == dots(chip, "f16", *operands(example, 256)).ravel().tolist()
