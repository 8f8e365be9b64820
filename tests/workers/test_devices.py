"""The contract that every device passes. It needs no IREE, so it runs on a bare GPU machine."""

import dataclasses
import os
import re
from functools import partial

import pytest
from device_bench import matmul, median_us, problem

from tilefarm.codegen.expr import const
from tilefarm.codegen.native import specimens
from tilefarm.workers import doctor_jobs, jobs
from tilefarm.workers.child import JobFailed

REAL = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "hip")]
GPUS = pytest.mark.parametrize("bench", ["fake cuda", "fake hip", *REAL], indirect=True)
NVIDIA = pytest.mark.parametrize("bench", ["fake cuda", REAL[0]], indirect=True)
CARDS = pytest.mark.parametrize("bench", REAL, indirect=True)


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
