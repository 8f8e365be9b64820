"""Drivers and cards that are old, coarse, small, shared or watched by a profiler. All are fakes."""

import dataclasses
import os
import pickle
import statistics
from functools import partial
from unittest import mock

import pytest
from device_bench import Bench, matmul, median_us

from tilefarm.codegen import targets
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.native import instruments
from tilefarm.tuner.cli import device_hints
from tilefarm.workers import doctor_jobs, jobs
from tilefarm.workers.checking import case
from tilefarm.workers.child import JobFailed
from tilefarm.workers.devices import events
from tilefarm.workers.devices.base import aligned
from tilefarm.workers.emulator.cluster import Span
from tilefarm.workers.emulator.machine import Emulator, Fault
from tilefarm.workers.timing import sampling
from tilefarm.workers.worker import Worker


@pytest.fixture
def fake(fake_gpus, monkeypatch, request):
    """A bench of the fake card of this kind, with the given variables set."""

    def make(kind="cuda", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        bench = Bench(kind)
        request.addfinalizer(bench.child.close)
        return bench

    return make


def problem(rows=37):
    return jobs.Problem(matmul(), Launch((rows, 0), (rows,)))


def all_times(kernel, on, info):
    return [median_us(kernel, on, launches, False, info) for launches in (1, 3, 16)]


def test_a_time_is_that_of_the_kernel_whatever_the_events_cost_and_the_tick(fake):
    exact = fake()
    (kernel,), on = exact.kernels(matmul()), problem(rows=1)
    true = exact.call(partial(median_us, kernel, on, 16, False, exact.info))
    coarse = fake(FAKE_GPU_EVENT_US=true / 2, FAKE_GPU_TICK_US=(tick := round(true / 3.309, 3)))
    assert coarse.call(partial(all_times, kernel, on, coarse.info)) == pytest.approx(
        [true] * 3, rel=0.04
    )
    assert coarse.call(partial(doctor_jobs.timer, coarse.info))["tick_us"] == pytest.approx(tick)


def test_hips_events_have_no_fence(fake):
    bench = fake("hip", FAKE_HIP_FENCE_US=50)
    assert bench.call(partial(doctor_jobs.timer, bench.info))["fixed_us"] < 1


def test_the_tick_is_found_among_stray_readings():
    steps = [[4.096] * 20 + [5.12] * 10 + [4.128, 61.44], [18.432] * 9 + [19.456] * 22 + [19.424]]
    assert events.tick_of(steps) == 1.024
    fine = [[4.8, 4.832, 4.864, 4.896, 9.6], [19.168, 19.2, 19.232, 19.296, 19.328]]
    assert events.tick_of(fine) == 0.032
    assert events.tick_of([[2.0, 2.0], [9.0, 9.0]]) == 0


def test_finalists_at_the_edge_of_a_batch_size_tie():
    """Each batch has a cost of its own, and the first sample of one kernel is a little slow."""

    def timer(first_us):
        firsts = [first_us]
        return lambda launches: firsts.pop() if firsts else 96 + 4 / launches

    assert sampling.speedup(*sampling.interleave([timer(100.5), timer(99.5)], 16)).value == 1


def test_a_far_slower_finalist_is_not_given_the_batch_of_the_fastest():
    batches = []
    sampling.interleave([lambda _: 1.0, lambda n: batches.append(n) or 50_000.0], 1000)
    assert set(batches) == {1}


def impatient(call):
    events.WATCHDOG_SECONDS = 0.2
    return call()


@pytest.mark.parametrize(
    ("kind", "variables", "reason"),
    [
        ("cuda", {"CUDA_LAUNCH_BLOCKING": 1}, ""),
        ("hip", {"HIP_LAUNCH_BLOCKING": 1, "AMD_SERIALIZE_KERNEL": 3}, ""),
        ("cuda", {"FAKE_GPU_BLOCKING": 1}, "each launch waits for its kernel"),
        ("hip", {"FAKE_GPU_REFUSE_WAIT": 1}, "hipErrorInvalidValue"),
    ],
)
def test_kernels_are_timed_where_a_stream_cannot_be_held(fake, kind, variables, reason):
    bench = fake(kind, **variables)
    measure = partial(jobs.measure, *bench.kernels(matmul()), problem(rows=1), None, 10, bench.info)
    outcome = bench.call(partial(impatient, measure) if reason else measure)
    assert outcome.status == "ok" and min(outcome.samples_us) > 0
    assert outcome.message.endswith(reason) and ("cannot be held" in outcome.message) == bool(
        reason
    )


@pytest.mark.parametrize("name", ["cuda:sm_90", "hip:gfx942"])
def test_the_flush_reads_every_byte_and_writes_none(name):
    size = 3 * instruments.FLUSH_STEP_BYTES
    kernel, block = instruments.flush(targets.gpu(name), size), aligned(size)

    def read_only():
        shape = kernel.geometry.grid(Launch()), kernel.geometry.workgroup_size
        address = block.ctypes.data
        return Emulator.of(kernel).launch(*shape, [address], [Span(address, size, False)], None, 0)

    read_only()
    for byte in (0, size // 2 + 5, size - 1):
        block[:], block[byte] = 0, 1  # A byte that is not zero makes it store, so it was read.
        with pytest.raises(Fault):
            read_only()


def calls_made(kernel, info):
    """How often the driver loads and fills at a kernel's second size, and if its cache is off."""
    device = jobs.connect(info)
    jobs.measure(kernel, dataclasses.replace(problem(1), cold=True), None, 60, info)
    with (
        mock.patch.object(device.driver, "load", wraps=device.driver.load) as load,
        mock.patch.object(device.driver, "clear", wraps=device.driver.clear) as clear,
    ):
        jobs.measure(kernel, dataclasses.replace(problem(2), cold=True), None, 60, info)
    return load.call_count, clear.call_count, os.environ.get("CUDA_CACHE_DISABLE")


def test_a_second_size_needs_no_compiling_and_a_flush_no_writing(fake):
    bench = fake()
    assert bench.call(partial(calls_made, *bench.kernels(matmul()), bench.info)) == (0, 0, "1")


def test_a_cuda_12_driver_works_and_refuses_only_what_it_cannot_load(fake):
    bench = fake(FAKE_CUDA_VERSION=12040)
    kernel, on = bench.specimen("map")
    outcome = bench.measure(kernel, on)
    assert outcome.status == "ok" and statistics.median(outcome.samples_us) > 1
    refused = bench.measure(dataclasses.replace(kernel, precompiled=True), on)
    assert refused.status == "invalid" and "CUDA 12.4 cannot load this cubin" in refused.message
    assert "580" in device_hints.remedy(refused.message)


def test_a_cuda_11_driver_is_refused_at_once(fake):
    bench = fake(FAKE_CUDA_VERSION=11080)
    said = f"here: no cuda device: {bench.reason}"
    assert bench.info is None and "525 is the oldest" in device_hints.remedy(said)
    assert not device_hints.is_absence(said)


def test_the_health_check_runs_a_kernel(fake):
    bench = fake()
    with pytest.raises(JobFailed, match="refuses an empty kernel"):
        bench.call(partial(examine_as, "sm_120", bench.info))


def examine_as(chip, info):
    device = jobs.connect(info)
    device.driver.target = targets.Target("cuda", chip)
    device.check_health()


def fill_then_measure(kernel, rows, info):
    for each in rows[:-1]:
        jobs.connect(info).load(kernel, case.cases(matmul(), problem(each).launch)[0])
    return jobs.measure(kernel, problem(rows[-1]), None, 60, info)


def test_a_full_card_drops_earlier_cases_and_says_when_one_cannot_fit(fake):
    """A row takes 480 bytes, so the card has room for one case at a time."""
    bench = fake(FAKE_GPU_MEMORY_MIB=1)
    (kernel,) = bench.kernels(matmul())
    assert bench.call(partial(fill_then_measure, kernel, [1100, 1101], bench.info)).status == "ok"
    both = bench.call(
        partial(jobs.measure_interleaved, [kernel, kernel], problem(1101), 60, bench.info)
    )
    assert [outcome.status for outcome in both] == ["ok", "ok"]
    outcome = bench.measure(kernel, problem(rows=2400))
    assert outcome.status == "invalid" and "has no room" in outcome.message


def test_two_sweeps_take_turns_on_a_card_in_exclusive_mode(fake, tmp_path, request):
    info = fake(FAKE_GPU_EXCLUSIVE=tmp_path / "context").info
    first, second = Worker(info.identity), Worker(info.identity)
    for worker in (first, second):
        request.addfinalizer(worker.close)

    def process_of(worker):
        result = worker.run(pickle.dumps(partial(examined_by, info)), 60)
        assert isinstance(result, bytes), result
        return pickle.loads(result)

    assert process_of(first) == process_of(first)  # Alone, it keeps its process and its context.
    assert process_of(second) != process_of(first)


def examined_by(info):
    jobs.connect(info).check_health()
    return os.getpid()


def probe_with_sysfs(folder):
    from tilefarm.workers.devices import hip

    hip.PCI_DEVICES = folder
    return hip.probe()[0].card


def test_a_partition_is_not_taken_for_its_whole_card(fake, tmp_path):
    bench = fake("hip", FAKE_GPU_UNITS=38)
    mode = tmp_path / bench.info.identity.removeprefix("pci-") / "current_compute_partition"
    mode.parent.mkdir()
    for name, card in (("SPX", "Fake AMD"), ("CPX", "Fake AMD (CPX, 38 CUs)")):
        mode.write_text(f"{name}\n")
        assert bench.call(partial(probe_with_sysfs, tmp_path)) == card
