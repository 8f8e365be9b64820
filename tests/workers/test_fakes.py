"""The fake drivers refuse what real ones do, and really run IREE's own kernels."""

import ctypes
import dataclasses
from functools import partial

import numpy as np
import programs
import pytest
import support
from device_bench import Bench

from tilefarm.codegen.iree import calls
from tilefarm.codegen.native import instruments
from tilefarm.workers import jobs
from tilefarm.workers.devices.base import DeviceError, LaunchRefused


def answers(info):
    """The error that each misuse gets."""
    driver, found = jobs.connect(info).driver, {}
    empty = instruments.empty(info.target)
    module, function = driver.load(empty)
    block, word, lanes = driver.allocate(64), np.zeros(1, "u8"), info.target.subgroup_size
    pointers = np.array([word.ctypes.data], "u8")

    def launch(*shape, shared=0):
        driver.launch(function, shape, shared, pointers.ctypes.data)

    def early():
        (host, address), events = driver.mapped_word(), [driver.event(), driver.event()]
        driver.wait_for(address, 7)
        try:
            for event in events:
                driver.record(event)
            driver.elapsed_ms(*events)
        finally:
            ctypes.c_uint32.from_address(host).value = 7

    misuses = {
        "none": partial(launch, 1, 1, 1, lanes, 1, 1),
        "empty grid": partial(launch, 0, 1, 1, lanes, 1, 1),
        "huge grid": partial(launch, 2**31, 1, 1, lanes, 1, 1),
        "over its bounds": partial(launch, 1, 1, 1, 2 * lanes, 1, 1),
        "shared memory": partial(launch, 1, 1, 1, lanes, 1, 1, shared=65 << 10),
        "long copy": partial(driver.upload, block, np.zeros(65, "u1")),
        "memory": partial(driver.allocate, 81 << 30),
        "symbol": partial(driver.load, dataclasses.replace(empty, symbol="other")),
        "image": partial(driver.load, dataclasses.replace(empty, binary=b"text\0")),
        "early": early,
        "unloaded": lambda: driver.unload(module) or launch(1, 1, 1, lanes, 1, 1),
    }
    for name, misuse in misuses.items():
        try:
            misuse()
        except (DeviceError, LaunchRefused) as error:
            found[name] = str(error).lower().replace("_", "")
    return found


@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_each_misuse_gets_its_documented_error(fake_gpus, request, kind):
    bench = Bench(kind)
    request.addfinalizer(bench.child.close)
    wanted = dict.fromkeys(["empty grid", "shared memory", "long copy"], "invalidvalue")
    wanted |= {"memory": "outofmemory", "symbol": "notfound", "image": "invalidimage"}
    wanted |= {"early": "notready", "unloaded": "invalidhandle"}
    wanted["huge grid"] = {"cuda": "invalidvalue", "hip": "invalidconfiguration"}[kind]
    wanted["over its bounds"] = {"cuda": "invalidvalue", "hip": "launchfailure"}[kind]
    found = bench.call(partial(answers, bench.info))
    assert found.keys() == wanted.keys()
    assert {name: found[name] for name, error in wanted.items() if error not in found[name]} == {}


@pytest.mark.parametrize(
    ("chip", "shape"),
    [("gfx942", ("?", 64, 48)), ("gfx942", (24, 100, 70)), ("gfx1100", (24, 100, 70))],
    ids=["a shared vector", "masks and partial tiles", "private memory"],
)
def test_irees_kernel_is_run_and_can_be_wrong(fake_gpus, monkeypatch, request, chip, shape):
    monkeypatch.setenv("FAKE_HIP_CHIP", chip)
    bench = Bench("hip")
    request.addfinalizer(bench.child.close)
    program = support.extract(programs.matmul(*shape), f"hip:{chip}")
    (site,) = program.sites
    kernel = calls.build(site, program.target, program.flags)
    problem = jobs.Problem(site.dispatch, support.launch_of(site, 5))
    assert bench.measure(kernel, problem).status == "ok"

    stores = [dataclasses.replace(store, value=store.value * 2.0) for store in site.dispatch.stores]
    doubled = dataclasses.replace(site.dispatch, stores=tuple(stores))
    assert bench.measure(kernel, jobs.Problem(doubled, problem.launch)).status == "wrong_result"
