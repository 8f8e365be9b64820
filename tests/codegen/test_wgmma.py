"""The `wgmma` template, in the emulator and on a real Hopper card. Nothing here needs IREE.

WGMMA_CONFIGS=50 tries that many of each form in the emulator, which takes some minutes.
"""

import dataclasses
import os
import random
import re

import by_hand
import pytest
import support
from device_bench import Bench

from tilefarm.codegen import expr, indexing, native
from tilefarm.workers import emulator, jobs
from tilefarm.workers.checking import case
from tilefarm.workers.checking.case import WrongResult

TARGET = support.target("cuda:sm_90")
CONFIGS = int(os.environ.get("WGMMA_CONFIGS", "1"))


def in_f32(m, n, k):
    w = by_hand.Writer(m=m, n=n, k=k)
    left, right = (expr.cast("extf", w.load(dims, "f16"), "f32") for dims in ("mk", "kn"))
    total = expr.Expr("reduce", "f32", [w.loops["k"], left * right], "addf")
    return w.dispatch("matmul", "mn", total + w.load("mn", "f32"))


def convolution(channels, filters, size, stride, weights):
    """Of channels-last images, by a window of 3 by 3 whose loops are one, as on import."""
    out = (size - 3) // stride + 1
    w = by_hand.Writer(b="?", y=out, x=out, f=filters, k=9 * channels, h=size, w=size, c=channels)
    sizes = [expr.const(n) for n in (3, 3, channels)]
    down, across, channel = indexing.unflatten(w.loops["k"], sizes)
    moves = {"h": w.loops["y"] * stride + down, "w": w.loops["x"] * stride + across, "c": channel}
    image = expr.substitute(w.load("bhwc", "f16"), {w.loops[x]: at for x, at in moves.items()})
    image = expr.Expr("load", "f16", [indexing.simplify(image.args[0])], image.attr)
    left, right = (expr.cast("extf", x, "f32") for x in (image, w.load(weights, "f16")))
    return w.dispatch(
        "conv", "byxf", expr.Expr("reduce", "f32", [w.loops["k"], left * right], "addf")
    )


# Each dispatch, and its dynamic size.
RAGGED = [
    (by_hand.matmul("?", 136, 200, b="kn", batch=1), 141),
    (by_hand.matmul("?", 43, 136, "bf16", b="znk"), 67),
    (by_hand.matmul(72, 88, "?", a="zkm", b="kn"), 147),
    (by_hand.matmul(136, "?", 72, "bf16", a="zkm", b="nk", batch=1), 99),
    (in_f32("?", 264, 72), 70),
]
IMAGES = [(convolution(24, 40, 9, 1, "kf"), 3), (convolution(8, 24, 11, 2, "fk"), 5)]
FORMS = {
    "convolution": {},
    "async": {"copy": ["async"], "workgroups": [0]},
    "tma": {"copy": ["tma"], "roles": ["uniform"], "multicast": ["none"]},
    "producer": {"roles": ["cooperative"], "multicast": ["none"]},
    "pingpong": {"roles": ["pingpong"], "workgroups": [2, 4]},
    "multicast": {"multicast": ["left", "right"]},
    "persistent": {"workgroups": [1, 2, 3], "roles": ["uniform", "cooperative"]},
}


def drawn(form, number):
    """A random config that fits, whether or not it suits so small a dispatch."""
    rng = random.Random(f"{form} {number}")
    dispatch, size = rng.choice(IMAGES if form == "convolution" else RAGGED)
    launch = by_hand.launch(size)
    space = native.space(dispatch, TARGET, launch, {"template": ["wgmma"], **FORMS[form]})
    while (config := space.assemble(lambda name: rng.choice(space.values()[name]))) not in space:
        pass
    return native.build(dispatch, TARGET, config), jobs.Problem(dispatch, launch)


@pytest.mark.parametrize("number", range(CONFIGS))
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_right_on_ragged_shapes(form, number):
    kernel, problem = drawn(form, number)
    support.check(kernel, problem.dispatch, problem.launch, TARGET.name)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_right_on_the_card(form, request):
    bench = Bench("cuda")
    request.addfinalizer(bench.child.close)
    if bench.info is None or bench.info.target != TARGET:
        pytest.skip("no Hopper card")
    for number in range(8):
        outcome = bench.measure(*drawn(form, number))
        assert outcome.status == "ok", (number, outcome.message)


SMALL = {"template": "wgmma", "workgroup_size": 256, "roles": "cooperative", "copy": "tma"}
SMALL |= {"register_m": 1, "block_n": 32, "block_k": 32, "stages": 2, "swizzle": 64}
SMALL |= {"multicast": "none", "workgroups": 2, "group_m": 1}
PROTOCOLS = {
    "cluster": {"multicast": "right"},
    "pingpong": {"roles": "pingpong", "workgroup_size": 384, "workgroups": 1},
    "async": {"roles": "uniform", "copy": "async"},
}
STEPS = r"try_wait|mbarrier\.arrive|wgmma\.(wait|fence|commit)|bar\.warp|barrier\.c|fence\.proxy"


def without(line):
    """The line of LLVM IR without its instruction. Registers pass through it as they are."""
    if " call void " in line:
        return ""
    return re.sub(r'(?<=sideeffect ").*?(?=")', "cp.async.bulk.commit_group;", line, count=1)


@pytest.fixture(scope="module")
def small_case():
    dispatch = by_hand.matmul("?", 32, 104, b="kn", batch=1)
    return dispatch, case.cases(dispatch, by_hand.launch(264))[:1]


def caught(kernel, llvm, cases):
    try:
        emulator.check(dataclasses.replace(kernel, llvm=llvm), cases, budget=float("inf"))
    except WrongResult as error:
        return str(error)
    return None


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_missing_wait_arrival_fence_and_barrier_is_caught(protocol, small_case):
    dispatch, cases = small_case
    kernel = native.build(dispatch, TARGET, SMALL | PROTOCOLS[protocol])
    assert not caught(kernel, kernel.llvm, cases)
    lines = kernel.llvm.splitlines()
    steps = [i for i, line in enumerate(lines) if " call " in line and re.search(STEPS, line)]
    drafted = next((i for i, line in enumerate(lines) if "cp_fenceproxy" in line), 0)
    of_warps = [i for i in steps if "bar.warp" in lines[i]]
    of_workgroups = [i for i in steps if "barrier.cta" in lines[i]]
    unseen = {
        steps[0],  # The manual asks for a fence after barriers are made, but Triton has none.
        *(i for i in of_warps if i < drafted),  # A draft's edits count as the whole warp's.
        of_warps[-1],  # With one strip, the next tile's products keep the lanes together too.
        *of_workgroups[1:],  # It guards the lease, and races on global memory are not found.
    }
    mutants = {i: [*lines[:i], without(lines[i]), *lines[i + 1 :]] for i in {*steps} - unseen}
    missed = [lines[i] for i in mutants if not caught(kernel, "\n".join(mutants[i]), cases)]
    assert len(mutants) > 10 and not missed


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "a race on byte"),
        ("b64 _, [$0], 6144", "b64 _, [$0], 6160", "never happens"),
        ("swizzle_mode.shared::cta.b1024.b32 [$0], 2", "rank.shared::cta.b1024.b32 [$0], 2", "map"),
        ("inc.sync.aligned.u32 232", "inc.sync.aligned.u32 248", "never happens"),
    ],
)
def test_a_lax_wait_and_wrong_counts_are_caught(old, new, said, small_case):
    dispatch, cases = small_case
    kernel = native.build(dispatch, TARGET, SMALL | PROTOCOLS["pingpong"])
    assert old in kernel.llvm
    assert said in caught(kernel, kernel.llvm.replace(old, new), cases)


def test_launches_side_by_side_keep_their_own_tensor_maps(small_case):
    """Another launch of the module holds the first leases. It gets them back untouched."""
    dispatch, (example,) = small_case
    kernel = native.build(dispatch, TARGET, SMALL)
    emulation = emulator.Emulation(emulator.Emulator.of(kernel), kernel, example)
    leases, maps = sorted(emulation.emulator.translation.module_memory, key=len)
    leases.view("u4")[:5] = 1
    emulation.run(range(emulation.groups))
    example.check(emulation.memory)
    assert leases.view("u4").nonzero()[0].tolist() == [0, 1, 2, 3, 4]
    assert not maps[: 5 * 256].any() and maps[5 * 256 :].any()


def test_no_rows_and_no_steps_of_k():
    for dispatch, _ in RAGGED[0], RAGGED[2]:
        kernel = native.build(dispatch, TARGET, SMALL | PROTOCOLS["cluster"])
        support.check(kernel, dispatch, by_hand.launch(0), TARGET.name)


def test_operands_that_may_be_misaligned_are_left_to_other_templates():
    def has_wgmma(dispatch, target=TARGET):
        return "wgmma" in [template.name for template in native.templates(dispatch, target)]

    aligned = by_hand.matmul("?", 64, 64)
    shifted = dataclasses.replace(aligned.buffers[0], alignment=8)
    assert has_wgmma(aligned) and not has_wgmma(aligned, support.target("cuda:sm_100"))
    assert not has_wgmma(dataclasses.replace(aligned, buffers=(shifted, *aligned.buffers[1:])))
    assert not has_wgmma(by_hand.matmul(64, 64, "?")) and not has_wgmma(by_hand.matmul(64, 60, 64))


def test_a_large_launch_is_checked_on_each_workgroups_first_tiles(small_case):
    """A persistent workgroup's every tile would take the emulator past a trial's timeout."""
    dispatch, (example,) = small_case
    kernel = native.build(dispatch, TARGET, SMALL)
    emulation = emulator.Emulation(emulator.Emulator.of(kernel), kernel, example)
    emulation.emulator.budget = 1
    emulation.run([0])
    (output,) = example.expected
    assert emulation.emulator.stopped_early
    assert example.changed(emulation.memory, output).sum() == 64 * 32
    wrong = dataclasses.replace(
        kernel, llvm=kernel.llvm.replace(", 1, 1, 1, 0, 1;", ", 1, 1, 1, 0, 0;")
    )
    assert emulator.check(kernel, [example], budget=1) == (2, 2)
    with pytest.raises(WrongResult):
        emulator.check(wrong, [example], budget=1)
