"""The contract that every device passes. It needs no IREE, so it runs on a bare GPU machine."""

import dataclasses
import os
import pickle
import re
import statistics
from functools import partial

import pytest
import support

from tilefarm.codegen import expr, native
from tilefarm.codegen.dispatch import Buffer, Dispatch, Launch, Store
from tilefarm.codegen.expr import Expr, const
from tilefarm.codegen.native import specimens
from tilefarm.workers import doctor_jobs, jobs
from tilefarm.workers.checking import case
from tilefarm.workers.child import Child, JobFailed

N, K = 72, 96


def matmul(shift=0, scale=1.0):
    """Rows and the output's offset arrive as constants. `shift` moves the output by elements."""
    rows, offset = (expr.cast("extui", Expr("constant", "i32", attr=i), "i64") for i in (0, 1))
    rows = Expr("workload", "i64", [rows], 0)
    m, n, k = expr.loop(0, rows), expr.loop(1, const(N)), expr.loop(2, const(K))
    a, b = (Expr("load", "f16", [index], i) for i, index in enumerate([m * K + k, k * N + n]))
    total = Expr(
        "reduce", "f32", [k, expr.cast("extf", a, "f32") * expr.cast("extf", b, "f32")], "addf"
    )
    buffers = (
        Buffer(0, const(0), rows * K, "f16", 64),
        Buffer(1, const(0), const(K * N), "f16", 64),
        Buffer(2, offset, rows * N, "f32", 64),
    )
    return Dispatch("mat$mul", 3, 2, buffers, (m, n), (Store(2, m * N + n + shift, total * scale),))


def problem(rows=37, cold=False):
    return jobs.Problem(matmul(), Launch((rows, 8192), (rows,)), cold)


class Bench:
    def __init__(self, kind):
        self.child = Child()
        devices, reasons = self.call(partial(jobs.probe, [kind]))
        self.info, self.reason = next(iter(devices), None), reasons.get(kind, "none found")

    def call(self, job):
        return pickle.loads(self.child.run(pickle.dumps(job), 300))

    def kernels(self, dispatch, count=1):
        configs = support.configs(dispatch, self.info.target.name, problem().launch, count)
        return [native.build(dispatch, self.info.target, config) for config in configs]

    def measure(self, kernel, on=None):
        return self.call(partial(jobs.measure, kernel, on or problem(), None, 60, self.info))

    def specimen(self, template):
        """A kernel of this template, and the problem that it solves."""
        found = specimens.specimens(self.info.target)[template]
        kernel = native.build(found.dispatch, self.info.target, found.config)
        return kernel, jobs.Problem(found.dispatch, Launch())


REAL = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "hip")]
GPUS = pytest.mark.parametrize("bench", ["fake cuda", "fake hip", *REAL], indirect=True)
NVIDIA = pytest.mark.parametrize("bench", ["fake cuda", REAL[0]], indirect=True)
CARDS = pytest.mark.parametrize("bench", REAL, indirect=True)


@pytest.fixture(params=["cpu", "fake cuda", "fake hip", *REAL])
def bench(request):
    fake, _, kind = request.param.rpartition(" ")
    if fake:
        request.getfixturevalue("fake_gpus")
    made = Bench(kind)
    request.addfinalizer(made.child.close)
    if made.info is None and not fake:
        pytest.skip(f"no {kind} device: {made.reason}")
    assert made.info, made.reason
    return made


def test_right_kernels_pass_and_wrong_ones_do_not(bench):
    right = bench.kernels(matmul(), 4)
    for kernel in right:
        outcome = bench.measure(kernel)
        assert (outcome.status, outcome.device) == ("ok", bench.info.name), outcome.message
        assert min(outcome.samples_us) > 0
    assert bench.measure(right[0], problem(rows=0)).status == "ok"
    assert bench.measure(right[0], problem(cold=True)).status == "ok"

    (wrong,) = bench.kernels(matmul(scale=1.01))
    assert "elements are wrong" in bench.measure(wrong).message
    counts = (const(1), const(1), const(1))
    short = dataclasses.replace(
        right[0], geometry=dataclasses.replace(right[0].geometry, count=counts)
    )
    assert "never written" in bench.measure(short, problem(rows=600)).message

    outcomes = bench.call(
        partial(jobs.measure_interleaved, [right[0], wrong, right[1]], problem(), 60, bench.info)
    )
    assert [outcome.status for outcome in outcomes] == ["ok", "wrong_result", "ok"]
    assert len(outcomes[0].samples_us) == len(outcomes[2].samples_us) >= 16


def test_a_fault_costs_one_kernel(bench):
    with pytest.raises(JobFailed, match=r"(?i)illegal_?address|SIG(SEGV|ABRT)"):
        bench.measure(*bench.kernels(matmul(shift=1 << 42)))
    assert bench.measure(*bench.kernels(matmul())).status == "ok"


@GPUS
def test_a_kernel_that_the_driver_turns_down_is_invalid_and_harms_nothing(bench):
    kernel, on = bench.specimen("transpose")
    threads = (2 * kernel.geometry.workgroup_size[0], 1, 1)
    crowded = dataclasses.replace(kernel.geometry, workgroup_size=threads)
    refused = [
        dataclasses.replace(kernel, dynamic_shared_bytes=250 << 10),
        dataclasses.replace(kernel, geometry=crowded),
    ]
    process = bench.call(os.getpid)
    assert [bench.measure(each, on).status for each in refused] == ["invalid"] * 2
    outcomes = bench.call(partial(jobs.measure_interleaved, [*refused, kernel], on, 60, bench.info))
    assert [outcome.status for outcome in outcomes] == ["invalid", "invalid", "ok"]
    assert bench.call(os.getpid) == process


@NVIDIA
def test_the_driver_gets_the_ptx_and_all_the_shared_memory_that_it_needs(bench):
    kernel, on = bench.specimen("transpose")
    assert bench.measure(dataclasses.replace(kernel, cubin=b"not loaded"), on).status == "ok"

    assert kernel.resources["shared_bytes"] and not kernel.dynamic_shared_bytes
    both = bench.measure(dataclasses.replace(kernel, dynamic_shared_bytes=48 << 10), on)
    assert both.status == "ok", both.message

    future = re.sub(rb"\.version \S+", b".version 99.0", kernel.binary)
    refused = bench.measure(dataclasses.replace(kernel, binary=future), on)
    assert refused.status == "invalid" and "cannot load PTX 99.0" in refused.message


@CARDS
def test_every_template_agrees_with_the_emulator_and_with_ptxas(bench):
    for template in specimens.specimens(bench.info.target):
        kernel, on = bench.specimen(template)
        figures = bench.call(partial(doctor_jobs.try_kernel, kernel, on.dispatch, bench.info))
        if bench.info.driver == "CUDA 13.0":  # The release of our ptxas.
            assert figures["driver_registers"] == figures["registers"], template
        figures = bench.call(partial(doctor_jobs.against_emulator, kernel, on.dispatch, bench.info))
        if template in ("map", "transpose"):  # These round once for each operation.
            assert figures["identical"] == figures["outputs"], template


def median_us(kernel, on, launches, cold, info):
    loaded = jobs.connect(info).load(kernel, case.cases(on.dispatch, on.launch)[0])
    loaded.warm_up()
    return statistics.median(loaded.time(launches, cold) for _ in range(25))


@CARDS
def test_a_short_kernels_time_does_not_depend_on_its_batch(bench):
    """With the events' cost left in, a lone launch would read about twice as long."""
    kernel, on = bench.specimen("map")
    alone, batched, cold = (
        bench.call(partial(median_us, kernel, on, launches, cold, bench.info))
        for launches, cold in ((1, False), (16, False), (1, True))
    )
    figures = bench.call(partial(doctor_jobs.timer, bench.info))
    assert alone == pytest.approx(batched, rel=0.3), figures
    assert cold > alone, figures
    assert min(figures.values()) > 0


@CARDS
def test_blocking_launches_are_not_passed_on(bench, monkeypatch):
    for name in ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"):
        monkeypatch.setenv(name, "1")
    bench.child.close()
    outcome = bench.measure(*bench.specimen("map"))
    assert (outcome.status, outcome.message) == ("ok", "")


@pytest.mark.parametrize("bench", ["fake cuda", "fake hip"], indirect=True)
def test_launch_cost_is_kept_out_and_a_cold_cache_is_cold(bench, monkeypatch):
    import fake_driver
    import fake_launches

    monkeypatch.setenv("FAKE_GPU_SCRIPTED", "1")
    bench.child.close()
    (kernel,) = bench.kernels(matmul())
    for cold, factor in ((False, 1), (True, fake_driver.COLD_FACTOR)):
        samples = bench.measure(kernel, problem(cold=cold)).samples_us
        scripted = fake_launches.scripted_us(kernel.generator, kernel.binary)
        assert samples == pytest.approx([factor * scripted] * len(samples))
