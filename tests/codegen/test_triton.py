"""The `triton` generator with no card: in the emulator, in Triton's interpreter, in an export."""

import contextlib
import dataclasses
import itertools
import random
import re

import by_hand
import programs
import pytest
import support
from device_bench import Bench
from small_triton import built, needs_triton, small

from tilefarm.codegen import expr, generators, triton
from tilefarm.codegen.expr import apply, cast, compare, select
from tilefarm.codegen.iree import bundle
from tilefarm.codegen.kernel import CompileError
from tilefarm.codegen.llvm import amdgpu
from tilefarm.codegen.space import Space
from tilefarm.errors import InputError
from tilefarm.workers import jobs
from tilefarm.workers.checking import case


@pytest.fixture
def enabled(monkeypatch):
    monkeypatch.delenv(triton.SWITCH)


def in_place():
    """Rows are normalised where they lie, by their largest element, in f16."""
    w = by_hand.Writer(m="?", n=70, j=70)
    x, j = w.load("mn", "f16"), w.loops["j"]
    sizes = apply("absf", expr.substitute(x, {w.loops["n"]: j}))
    dispatch = w.dispatch("norm", "mn", x / expr.Expr("reduce", "f16", [j, sizes], "maximumf"))
    return dataclasses.replace(
        dispatch, stores=(dataclasses.replace(dispatch.stores[0], buffer=0),)
    )


# A dispatch, a target, and how the config differs from the small one.
COMPILED = {
    "matmul, mma.sync": (by_hand.matmul("?", 40, 72), "cuda:sm_80", {"stages": 3}),
    "matmul, turned": (by_hand.matmul(24, 40, "?", "bf16", "zkm", "znk"), "cuda:sm_90", {}),
    "matmul, f32": (by_hand.matmul("?", 20, 18, "f32"), "cuda:sm_86", {"block_k": 16}),
    "matmul, MFMA": (by_hand.matmul("?", 40, 72, "bf16"), "hip:gfx942", {}),
    "matmul, WMMA": (by_hand.matmul("?", 40, 72, b="znk"), "hip:gfx1100", {}),
    "softmax, one pass": (by_hand.softmax("?", 100), "hip:gfx942", {"block_m": 2, "block_n": 128}),
    "softmax, three": (by_hand.softmax(5, "?"), "cuda:sm_90", {"block_m": 2}),
    "in place": (in_place(), "hip:gfx1201", {"block_m": 2}),
    "attention": (by_hand.attention("?", "?", 32), "cuda:sm_80", {}),
    "attention, masked": (by_hand.attention("?", 64, 16, "bf16", "i1"), "hip:gfx942", {}),
}


@needs_triton
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_kernels_pass_the_emulator(name):
    """This also holds the emulator's matrix instructions to another compiler's use of them."""
    dispatch, target, changes = COMPILED[name]
    kernel = built(dispatch, target, **changes)
    for size in (1, 75):
        outcome = jobs.emulate(kernel, jobs.Problem(dispatch, by_hand.launch(size)), 60)
        assert re.fullmatch(r"emulated (\d+) of \1 workgroups", outcome.message), outcome


@needs_triton
def test_the_emulator_finds_a_wrong_kernel_and_owns_up_to_one_that_it_cannot_run():
    dispatch = by_hand.matmul("?", 40, 72)
    problem, kernel = jobs.Problem(dispatch, by_hand.launch(40)), built(dispatch, "cuda:sm_80")
    for old, new, status, said in [
        ("{ $8, $9, $10, $11 }", "{ $8, $10, $9, $11 }", "wrong_result", "elements are wrong"),
        ("m16n8k16", "m16n8k8", "untimed", "compiled only, and not checked"),
        ("ret void", "newer syntax", "untimed", "compiled only, and not checked"),
    ]:
        assert old in kernel.llvm
        changed = dataclasses.replace(kernel, llvm=kernel.llvm.replace(old, new))
        outcome = jobs.emulate(changed, problem, 60)
        assert outcome.status == status and said in outcome.message


@needs_triton
def test_wgmma_with_no_proxy_fence_passes_as_triton_3_6_writes_it():
    dispatch = by_hand.matmul("?", 32, 96, batch=1)
    kernel = built(dispatch, "cuda:sm_90", warps=4, block_m=64, stages=3)
    bare = dataclasses.replace(kernel, llvm=re.sub(r".*call .*fence\.proxy.*\n", "", kernel.llvm))
    assert "wgmma" in bare.llvm
    support.check(bare, dispatch, by_hand.launch(40), "cuda:sm_90")


def every_op():
    """Rows less their sum, so that the dispatch is of softmax's kind, beside each op's result."""
    w = by_hand.Writer(m=3, n=40, j=40)
    x, y, i, j = (w.load("mn", dtype) for dtype in ("f32", "f32", "i32", "i8"))
    total = expr.Expr("reduce", "f32", [w.loops["j"], w.load("mj", "f32")], "addf")
    half, flag, wide = cast("truncf", x, "f16"), cast("trunci", j, "i1"), cast("extsi", j, "i32")
    unary = ["negf", "absf", "floor", "ceil", "trunc", "round", "roundeven", "tanh", "erf"]
    binary = ["maximumf", "minimumf", "maxnumf", "minnumf", "copysign", "divf"]
    whole = ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "maxui", "minsi"]
    floats = [f"{kind}{r}" for kind in "ou" for r in ("eq", "ne", "lt", "le", "gt", "ge")]
    divisor, shift = apply("ori", wide, 1), apply("andi", wide, 31)
    values = [
        *(apply(op, x * 3.0) for op in unary),
        *(apply(op, x, y) for op in binary),
        *(apply(op, i, divisor) for op in whole),
        *(apply(op, i, shift) for op in ("shli", "shrsi", "shrui")),
        *(compare(predicate, x, y) for predicate in [*floats, "ord", "uno"]),
        *(compare(predicate, i, wide) for predicate in ("slt", "ult", "ne")),
        *(cast(op, each, "i64") for op in ("extsi", "extui") for each in (j, flag)),
        *(cast(op, j, "f16") for op in ("sitofp", "uitofp")),
        *(cast("fptosi", x * 9.0, "i16"), cast("bitcast", x, "i32"), half * half + 0.1),
        select(flag, apply("copysign", x, -0.0), float("inf")),
        apply("xori", flag, 1),
    ]
    return w.dispatch("ops", "mn", x - total, *values)


@needs_triton
def test_every_op_of_an_epilogue():
    dispatch = every_op()
    kernel = built(dispatch, "hip:gfx942", warps=1, block_m=1, block_n=64)
    support.check(kernel, dispatch, by_hand.launch(0), "hip:gfx942")


INTERPRETED = {
    "matmul": lambda: by_hand.matmul("?", 50, 70),
    "attention, added mask": lambda: by_hand.attention("?", "?", 24, mask="f16"),
    "attention, wide heads": lambda: by_hand.attention(1, "?", 272, heads=1),
    "softmax": lambda: by_hand.softmax("?", "?"),
}
IMPORTED = {
    "i8": programs.matmul("?", 48, 40, "i8", "i32"),
    "vecmat": programs.matmul(1, 45, "?", a="k"),
    "convolution": programs.convolution(3, 5, stride=2),
    "offsets": programs.chain("?", 32),
    "layer norm": programs.layer_norm(13, 96),
    "attention, grouped": programs.attention(8, "?", 16, region="", q="bmgd", v="bnk", out="bgnm"),
}


@needs_triton
@pytest.mark.parametrize("name", [*INTERPRETED, *IMPORTED])
def test_any_config_is_right_in_tritons_interpreter(name):
    import interpreted

    if name in IMPORTED:
        site = support.extract(IMPORTED[name]).sites[-1]
        dispatch, launches = site.dispatch, [support.launch_of(site, n) for n in (43, 1, 20)]
    else:
        dispatch, launches = INTERPRETED[name](), map(by_hand.launch, (43, 1, 64, 0))
    for seed, (launch, target) in enumerate(zip(launches, itertools.cycle(support.GPU_TARGETS))):
        (family,) = triton.templates(dispatch, support.target(target))
        config = next(Space([family], launch).shuffled(random.Random(seed)))
        interpreted.check(family, config, launch)


@needs_triton
def test_the_interpreter_finds_a_missing_mask():
    import interpreted

    family, config = small(by_hand.attention(16, "?", 16), "cuda:sm_90")
    source = family.source(family.read(config))
    family.source = lambda _: re.sub(r"tl\.where\(inside_\d+, (products_\d+), .*", r"\1", source)
    with pytest.raises(case.WrongResult):
        interpreted.check(family, config, by_hand.launch(40))


@needs_triton
@pytest.mark.parametrize(
    ("target", "text", "changes"),
    [
        ("cuda:sm_90", programs.attention("?", "?", 64, "f16", region=""), {"block_k": 128}),
        ("hip:gfx942", programs.matmul("?", 72, 96, "f16"), {}),
    ],
    ids=["attention", "matmul"],
)
def test_an_export_compiles_and_reads_back(target, text, changes, tmp_path):
    program = support.extract(text, target)
    (site,) = program.sites
    config = small(site.dispatch, target, warps=4, block_m=64, **changes)[1]
    kernel = generators.builder(site, program, config)()
    bundle.write(tmp_path, *bundle.contents(program, {site.name: kernel}, tmp_path))
    made = bundle.build(tmp_path, text.encode(), "test.mlir")
    assert kernel.binary in made.vmfb
    assert made.applied[site.name].workgroup_size == (4 * program.target.subgroup_size, 1, 1)
    words = [8] * site.dispatch.bindings + [4] * site.dispatch.constants
    if kernel.cubin:
        assert "wgmma" in kernel.asm and kernel.dynamic_shared_bytes > 48 << 10
        assert [int(n) // 8 for n in re.findall(r"\.param \.[ub](\d+)", kernel.asm)] == words
    else:  # IREE's HIP runtime gives no dynamic shared memory.
        assert kernel.resources["shared_bytes"] > 0 == kernel.dynamic_shared_bytes
        assert [
            each[".size"] for each in amdgpu.metadata(kernel.binary, site.name)[".args"]
        ] == words


@needs_triton
@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_a_worker_launches_and_checks_one(kind, fake_gpus):
    bench, dispatch = Bench(kind), by_hand.attention("?", 40, 16)
    with contextlib.closing(bench.child):
        kernel = built(dispatch, bench.info.target.name)
        assert bench.measure(kernel, jobs.Problem(dispatch, by_hand.launch(35))).status == "ok"
        other = jobs.Problem(by_hand.attention("?", 39, 16), by_hand.launch(35))
        assert bench.measure(kernel, other).status == "wrong_result"


def test_a_sweep_that_names_a_template_is_told_what_it_needs(tune):
    with pytest.raises(
        InputError, match=r"no template 'triton_softmax'. It needs tilefarm\[triton"
    ):
        tune(programs.softmax(8, 64), space={"template": ["triton_softmax"]})


@needs_triton
def test_a_sweep_tries_both_generators(tune, enabled, tmp_path):
    run = tune(programs.softmax(8, 1024), targets=["cuda:sm_90"], budget={"trials": 3})
    trials = run.trials()
    assert list(trials.generator) == ["iree", "native", "triton"]
    assert list(trials.status) == ["untimed"] * 3 and "emulated" in trials.message.iloc[2]
    (exported,) = run.export(tmp_path, trials=[3])
    assert [path.read_text() for path in exported.folder.glob("*.ptx")] == [run.show(3)]


@needs_triton
def test_a_users_space_or_the_switch_leaves_it_out(enabled, monkeypatch):
    program = support.extract(IMPORTED["offsets"])
    program = dataclasses.replace(program, target=support.target("cuda:sm_90"))

    def competes(space):
        found = generators.families(program.sites[0], program, False, space)
        return "triton_matmul" in [family.name for family in found]

    assert competes({}) and competes({"warps": [4]}) and competes({"template": ["triton_matmul"]})
    assert not competes({"workgroup_size": [64]}) and not competes({"template": ["matrix"]})
    monkeypatch.setenv(triton.SWITCH, "off")
    assert not competes({})


@pytest.mark.parametrize("found", ["", "3.6.0"])
def test_a_node_without_the_sweeps_triton_says_so(found, monkeypatch):
    monkeypatch.setattr(triton, "version", lambda: found)
    dispatch = by_hand.softmax(4, 64)
    with pytest.raises(CompileError, match=r"does not have Triton 3.9.0. Install tilefarm\[triton"):
        triton.build(
            dispatch, support.target("cuda:sm_90"), {"template": "triton_softmax"}, "3.9.0"
        )


@pytest.mark.parametrize("target", ["cuda:sm_75", "cuda:sm_86", "cuda:sm_90", "hip:gfx942"])
def test_there_is_a_first_guess_at_every_size(target):
    kinds = [by_hand.matmul("?", 3584, 3584), by_hand.matmul("?", "?", "?", "f32")]
    kinds += [by_hand.softmax("?", 1000), by_hand.softmax(3, "?"), by_hand.attention("?", "?", 128)]
    for dispatch, size in itertools.product(kinds, (1, 16, 100, 4096)):
        families = triton.templates(dispatch, support.target(target))
        assert Space(families, by_hand.launch(size)).starts(), (dispatch.name, size)
