"""Kernels that are wrong on purpose, each of which must be caught."""

import dataclasses
import re

import numpy as np
import programs
import pytest
import support

from tilefarm.codegen import expr, native
from tilefarm.codegen.dispatch import Store
from tilefarm.workers import emulator
from tilefarm.workers.checking import case
from tilefarm.workers.checking.case import Tolerance, WrongResult

BARRIER = re.compile(r".*call void @llvm\.(nvvm\.barrier|amdgcn\.s\.barrier).*\n")


def prepared(text, target, size=43, **overrides):
    site = support.extract(text).sites[-1]
    launch = support.launch_of(site, size, (size, 7, -9, 100))
    (config,) = support.configs(site.dispatch, target, launch, 1, **overrides)
    return site.dispatch, launch, config


def build(dispatch, target, config):
    return native.build(dispatch, support.target(target), config)


def with_last_extent(dispatch, extent):
    old = dispatch.loops[-1]
    new = {old: expr.loop(old.number, expr.const(extent))}
    stores = tuple(
        Store(s.buffer, expr.substitute(s.index, new), expr.substitute(s.value, new))
        for s in dispatch.stores
    )
    return dataclasses.replace(dispatch, loops=(*dispatch.loops[:-1], new[old]), stores=stores)


@pytest.mark.parametrize("target", support.GPU_TARGETS)
@pytest.mark.parametrize(
    "overrides",
    [
        {"template": ["staged"], "block_k": [16], "workgroup_size": [128]},
        {"template": ["reduce"], "reduction": ["shuffle"], "subgroups": [2]},
        {"template": ["reduce"], "reduction": ["serial"], "subgroups": [2]},
    ],
    ids=["staged", "shuffle", "serial"],
)
def test_any_removed_barrier_is_a_race(target, overrides):
    staged = overrides["template"] == ["staged"]
    text = programs.matmul(32, 64, 96) if staged else programs.softmax(8, 512)
    dispatch, launch, config = prepared(text, target, **overrides)
    kernel = build(dispatch, target, config)
    barriers = list(BARRIER.finditer(kernel.llvm))
    assert barriers
    for found in barriers:
        text = kernel.llvm[: found.start()] + kernel.llvm[found.end() :]
        with pytest.raises(WrongResult, match="race"):
            support.check(dataclasses.replace(kernel, llvm=text), dispatch, launch, target)


@pytest.mark.parametrize("target", support.TARGETS)
def test_an_overrun_is_caught(target):
    text = programs.elementwise([1001], "%r = arith.addf %a, %a : f32")
    dispatch, launch, config = prepared(text, target, vector_width=[1])
    kernel = build(with_last_extent(dispatch, 1002), target, config)
    with pytest.raises(WrongResult, match="outside its"):
        support.check(kernel, dispatch, launch, target)


@pytest.mark.parametrize("target", support.TARGETS)
def test_a_half_written_output_is_caught_after_a_right_kernel_ran(target):
    dispatch, launch, config = prepared(programs.matmul(32, 64, 48), target)
    support.check(build(dispatch, target, config), dispatch, launch, target)
    kernel = build(with_last_extent(dispatch, 32), target, config)
    with pytest.raises(WrongResult, match=r"1024 of 2048 .* never written"):
        support.check(kernel, dispatch, launch, target)


def test_a_sample_of_workgroups_also_shows_a_half_written_output():
    target, text = "cuda:sm_90", programs.elementwise([1 << 14], "%r = arith.addf %a, %a : f32")
    dispatch, launch, config = prepared(
        text, target, workgroup_size=[64], items=[1], vector_width=[1], max_workgroups=[0]
    )
    cases = case.cases(dispatch, launch)
    assert emulator.check(build(dispatch, target, config), cases, budget=1) == (4, 256)
    with pytest.raises(WrongResult, match="never written"):
        emulator.check(build(with_last_extent(dispatch, 1 << 13), target, config), cases, budget=1)


def test_a_false_alignment_is_caught():
    dispatch, launch, config = prepared(programs.softmax(8, 33), "cuda:sm_90", vector_width=[1])
    kernel = build(dispatch, "cuda:sm_90", config)
    text = re.sub(r"(load float, ptr addrspace\(1\) .*align) \d+", r"\1 16", kernel.llvm)
    with pytest.raises(WrongResult, match="misaligned"):
        support.check(dataclasses.replace(kernel, llvm=text), dispatch, launch, "cuda:sm_90")


@pytest.mark.parametrize("name", ["mlp", "linear", "nonzero", "flat_index", "row_softmax"])
def test_a_kernel_that_writes_a_constant_is_rejected(name):
    for site in support.extract(support.example(name)).sites:
        launch = support.launch_of(site, 1 if name == "linear" else 500, (20, 7, -9, 100))
        (store,), example = site.dispatch.stores, case.cases(site.dispatch, launch)[0]
        for value in {0, 1, float(np.median(example.expected[0].value))}:
            stores = (Store(store.buffer, store.index, store.value.like(value)),)
            lazy = dataclasses.replace(site.dispatch, stores=stores)
            kernel = build(lazy, "cpu", support.configs(lazy, "cpu", launch, 1)[0])
            with pytest.raises(WrongResult, match="elements are wrong"):
                support.check_case(kernel, example, "cpu")


def test_inputs_fall_on_both_sides_of_a_comparison():
    dispatch, launch, _ = prepared(support.example("nonzero"), "cpu", 4000)
    example = case.cases(dispatch, launch)[0]
    x = example.view(example.images, dispatch.loads[0].number)
    assert 0.1 < example.expected[0].value.mean() < 0.9
    assert ((x != 0) & (x.astype(np.int32) == 0)).any()  # A test of the low half alone fails.


def test_a_maximum_that_drops_nan_is_caught():
    dispatch, launch, config = prepared(programs.reduction(9, 50, "maximumf", start="0.0"), "cpu")
    wrong = support.extract(programs.reduction(9, 50, "maxnumf", start="0.0")).sites[0].dispatch
    ordinary, special = case.cases(dispatch, launch)
    support.check_case(build(wrong, "cpu", config), ordinary, "cpu")
    with pytest.raises(WrongResult, match="should be nan"):
        support.check_case(build(wrong, "cpu", config), special, "cpu")


def answered(example, values):
    after = [image.copy() for image in example.images]
    example.view(after, example.dispatch.stores[0].buffer)[:] = values
    return after


@pytest.mark.parametrize("length", [256, 3584])
def test_a_reordered_f16_sum_passes_and_one_with_a_tile_dropped_fails(length):
    dispatch, launch, _ = prepared(programs.reduction(256, length, dtype="f16"), "cpu")
    example = case.cases(dispatch, launch)[0]
    x = example.view(example.images, dispatch.loads[0].number).reshape(256, length)

    def in_f16(terms):
        return np.cumsum(terms, 1, np.float16)[:, -1]

    tiles = x.reshape(256, -1, 32).sum(2, np.float16)
    for sums in (in_f16(x), in_f16(x[:, ::-1]), in_f16(tiles)):
        example.check(answered(example, sums))
    with pytest.raises(WrongResult):
        example.check(answered(example, x[:, 32:].sum(1, float)))


def test_a_stated_tolerance_is_used_as_it_is():
    dispatch, launch, _ = prepared(programs.matmul(8, 16, 32), "cpu")
    example = case.cases(dispatch, launch)[0]
    off = example.expected[0].value * 1.001
    example.check(answered(example, off), Tolerance(0.002, 0))
    for tolerance in (None, Tolerance(0.0005, 0)):
        with pytest.raises(WrongResult):
            example.check(answered(example, off), tolerance)


def test_a_changed_input_is_caught():
    dispatch, launch, _ = prepared(programs.matmul(8, 16, 32), "cpu")
    example = case.cases(dispatch, launch)[0]
    after = answered(example, example.expected[0].value)
    example.view(after, dispatch.loads[0].number)[3] += 1
    with pytest.raises(WrongResult, match="outside its output"):
        example.check(after)
