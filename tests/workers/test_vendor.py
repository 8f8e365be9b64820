"""The vendor's BLAS as a yardstick. Apart from the sweeps, these need no IREE."""

import os
import subprocess
from functools import partial

import programs
import pytest
import support
from device_bench import Bench

from tilefarm.codegen import expr, gemm, native
from tilefarm.codegen.dispatch import Buffer, Dispatch, Launch, Store
from tilefarm.codegen.expr import Expr, const
from tilefarm.workers import jobs, vendor

N, K = 72, 96


def matmul(dtype="f16", result="f16", a="mk", b="kn", added="", batch=1, rows=40, scale=None):
    """The rows and the output's offset arrive as constants. `added` names the addend's loops."""
    count, offset = (expr.cast("extui", Expr("constant", "i32", attr=i), "i64") for i in (0, 1))
    extents = (const(batch), Expr("workload", "i64", [count], 0), const(N), const(K))
    loops = {name: expr.loop(i, extents[i]) for i, name in enumerate("zmnk")}
    lead, buffers = "z" if batch > 1 else "", []

    def place(names, kind, start=None):
        index, length = const(0), const(1)
        for name in names:
            index, length = index * loops[name].extent + loops[name], length * loops[name].extent
        buffers.append(Buffer(len(buffers), start or const(0), length, kind, 64))
        return index

    def load(names, kind):
        return Expr("load", kind, [place(names, kind)], len(buffers) - 1)

    left, right = (expr.cast("extf", load(lead + names, dtype), "f32") for names in (a, b))
    value = expr.cast("truncf", Expr("reduce", "f32", [loops["k"], left * right], "addf"), result)
    value = value + load(added, result) if added else value
    index = place(lead + "mn", result, offset)
    store = Store(len(buffers) - 1, index, value * scale if scale else value)
    parallel = tuple(loops[name] for name in lead + "mn")
    dispatch = Dispatch("matmul", len(buffers), 2, tuple(buffers), parallel, (store,))
    return jobs.Problem(dispatch, Launch((rows, 4160), (rows,)))


FORMS = {
    "bias": matmul(added="n"),
    "one row": matmul(added="n", rows=1),
    "transposed": matmul(a="km", b="nk", result="f32"),
    "batched": matmul(b="nk", batch=3, added="n"),
    "f32 with an addend": matmul("f32", "f32", added="mn"),
}


@pytest.fixture(scope="session")
def fake_libraries(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("blas"), support.ROOT / "tests" / "fake_blas.c"
    for name, flags in (("libcublasLt.so.13", []), ("libhipblaslt.so", ["-DHIP"])):
        command = ["cc", "-O1", "-shared", "-fPIC", *flags, source, "-o", folder / name]
        subprocess.run(command, check=True)
    return folder


@pytest.fixture
def fake_blas(fake_gpus, fake_libraries, monkeypatch):
    """Preloaded, for the search for cuBLASLt would prefer an installed wheel."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_libraries), prepend=os.pathsep)
    monkeypatch.setenv("LD_PRELOAD", str(fake_libraries / "libcublasLt.so.13"), prepend=os.pathsep)


@pytest.fixture
def bench(request):
    def start(kind):
        made = Bench(kind)
        request.addfinalizer(made.child.close)
        return made

    return start


def contest(bench, problem, count=0):
    target = bench.info.target
    configs = native.space(problem.dispatch, target, problem.launch).starts()[:count]
    kernels = [native.build(problem.dispatch, target, config) for config in configs]
    return bench.call(partial(vendor.contest, kernels, problem, 60, bench.info))


@pytest.mark.parametrize(
    "problem",
    [
        matmul(scale=2.0),
        matmul(added="m"),
        matmul(rows=0),
        matmul("f32", "f16"),
        matmul(added="nm"),
    ],
    ids=["scaled", "a bias for each row", "empty", "mixed types", "a transposed addend"],
)
def test_what_no_single_call_computes_is_not_a_plain_matmul(problem):
    assert gemm.recognise(problem.dispatch, problem.launch) is None


def test_the_matmuls_that_iree_makes_are_recognised():
    def recognised(text):
        site = support.extract(text, "cuda:sm_90").sites[0]
        return gemm.recognise(site.dispatch, support.launch_of(site, 5))

    found = recognised(support.example("linear"))
    assert (found.a.rows, found.b.leading, found.bias.columns, found.c) == (5, 3584, 3584, None)
    found = recognised(programs.accumulate(8, 16, 32))
    assert found.c == found.d
    assert recognised(support.example("mlp")) is None  # It has a ReLU.


@pytest.mark.parametrize(
    ("kind", "name"), [("cuda", "cuBLASLt 130000"), ("hip", "hipBLASLt 100200")]
)
def test_the_library_computes_each_form_on_the_kernels_buffers(fake_blas, bench, kind, name):
    device = bench(kind)
    for form, problem in FORMS.items():
        (outcome,) = contest(device, problem)
        assert (outcome.status, outcome.message) == ("ok", name), form
        assert outcome.counters["algorithms"] == 3


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("first", "ok", "cuBLASLt"),
        ("wrong", "wrong_result", "elements are wrong"),
        ("none", "invalid", "has no algorithm"),
    ],
)
def test_only_a_right_algorithm_is_timed(fake_blas, bench, monkeypatch, fault, status, message):
    monkeypatch.setenv("FAKE_BLAS", fault)
    ours, theirs = contest(bench("cuda"), FORMS["one row"], 1)
    assert (ours.status, theirs.status) == ("ok", status)
    assert message in theirs.message
    assert len(theirs.samples_us) == (len(ours.samples_us) if status == "ok" else 0)
    assert theirs.counters.get("algorithm") != 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_the_real_library_agrees_with_the_reference(bench, kind):
    if (device := bench(kind)).info is None:
        pytest.skip(f"no {kind} device: {device.reason}")
    forms = FORMS | {"bf16": matmul("bf16", "bf16", added="n")}
    for form, problem in forms.items():
        *ours, theirs = contest(device, problem, 1 if form == "bias" else 0)
        if theirs.status == vendor.ABSENT:
            pytest.skip(theirs.message)
        assert [each.status for each in (*ours, theirs)] == ["ok"] * (len(ours) + 1), (form, theirs)
        assert min(theirs.samples_us) > 0


@pytest.mark.usefixtures("no_roofline")
@pytest.mark.parametrize("fault", ["", "crash"])
def test_a_sweep_shows_the_library_and_survives_it(fake_blas, tune, monkeypatch, capsys, fault):
    from tilefarm.dashboards import outcomes
    from tilefarm.results.store import Store
    from tilefarm.tuner.cli import display

    monkeypatch.setenv("FAKE_BLAS", fault)
    run = tune(programs.matmul(4, 32, 32, "f16"), targets=["cuda:sm_90"], budget={"trials": 2})
    (row,) = run.best().itertuples()
    assert row.verdict in ("faster", "same")
    assert set(run.trials().generator) <= {"iree", "native", "triton"}
    display.best(run.best())
    shown = capsys.readouterr().out
    if fault:
        assert (row.library, "SIGABRT" in row.note, "best against" in shown) == ("", True, False)
        return
    assert row.vs_library_low <= row.vs_library <= row.vs_library_high
    assert "cuBLASLt 130000" in shown
    with Store(run.folder) as store:
        assert outcomes.rows(store)[0]["library_us"] == row.library_us
