"""The `matrix` template's main loop and epilogue: their instructions, waits and barriers."""

import dataclasses
import functools
import re

import by_hand
import pytest
import support

from tilefarm.codegen import native, triton
from tilefarm.codegen.space import Space
from tilefarm.workers.checking import case
from tilefarm.workers.checking.case import WrongResult
from tilefarm.workers.emulator import Emulation, Emulator, amd_memory, intrinsics, traffic

SMALL = {"template": "matrix", "vector_width": 8, "shared_layout": "swizzled", "group_m": 1}
SMALL |= {"subgroups_n": 2, "register_m": 2, "register_n": 1, "block_k": 64, "stages": 3}


def first_guess(dispatch, name, size):
    target, launch = support.target(name), by_hand.launch(size)
    config = native.space(dispatch, target, launch, {"template": ["matrix"]}).starts()[0]
    return native.build(dispatch, target, config), config


def linear(name, rows):
    return first_guess(by_hand.matmul("?", 3584, 3584, batch=1), name, rows)


def first_loop(asm):
    """The instructions of an AMD kernel's first loop."""
    return re.search(
        r"^(\.LBB\w+):[^\n]*\n((?:(?!\.LBB)[^\n]*\n)*?)\ts_cbranch\w+ \1\n", asm, re.M
    )[2]


@pytest.mark.parametrize("name", ["cuda:sm_80", "cuda:sm_90"])
def test_nvidia_loads_the_bias_once_and_stores_16_bytes(name):
    kernel, _ = linear(name, 4096)
    assert kernel.resources["spill_bytes"] == 0
    assert len(re.findall(r"ld\.global", kernel.asm)) == 1
    stores = re.findall(r"st\.global\S*", kernel.asm)
    assert len(stores) == 16
    assert all(re.search(r"v4\.\w32|v2\.\w64|v8\.\w16", store) for store in stores)


def test_gfx942_reads_16_bytes_of_shared_memory_for_four_mfmas():
    loop = first_loop(linear("hip:gfx942", 4096)[0].asm)
    assert re.findall(r"ds_read\w+", loop) == ["ds_read_b128"] * 16
    assert loop.count("v_mfma") == 64


@pytest.mark.parametrize("name", ["cuda:sm_90", "hip:gfx942", "hip:gfx950", "hip:gfx1100"])
def test_one_row_is_spread_over_the_card_and_along_k(name):
    kernel, config = linear(name, 1)
    assert kernel.geometry.grid(by_hand.launch(1))[0] >= 112
    assert config["split_k"] == 4
    assert kernel.resources["spill_bytes"] == 0


def test_the_counter_sees_that_narrow_tiles_use_part_of_amds_lines():
    dispatch, launch = by_hand.matmul(16, 256, 256, batch=1), by_hand.launch(1)
    config = SMALL | {"workgroup_size": 128, "stages": 2}
    for name, waste in (("hip:gfx942", 2), ("hip:gfx90a", 1)):
        kernel = native.build(dispatch, support.target(name), config)
        found = traffic.measure(kernel, dispatch, launch)
        assert found.fetched[1] == waste * found.used[1]


def test_each_die_gets_a_run_of_tiles():
    dispatch, launch = by_hand.matmul(32, 32 * 19, 64, batch=1), by_hand.launch(1)
    config = SMALL | {"workgroup_size": 128, "stages": 2, "dies": 8}
    kernel = native.build(dispatch, support.target("hip:gfx942"), config)
    example = case.cases(dispatch, launch)[0]
    emulation = Emulation(Emulator.of(kernel), kernel, example)
    emulation.run(range(3, 19, 8))  # The first three dies have three tiles each.
    (part,) = example.expected
    columns = part.index[example.changed(emulation.memory, part)] % (32 * 19)
    assert set(columns // 32) == {9, 10}


@functools.cache
def ring(name):
    """Three slots, two slices of k, and a last block that is not whole."""
    dispatch, target = by_hand.matmul(30, 32, 424, batch=1), support.target(name)
    config = SMALL | {
        "workgroup_size": 4 * target.subgroup_size,
        "split_k": 2,
        "epilogue": "shared",
    }
    if target.kind == "hip":
        config |= {"direct_loads": True, "step_k": 32}
    kernel = native.build(dispatch, target, config)
    support.check(kernel, dispatch, by_hand.launch(1), name)
    return kernel, dispatch


def test_direct_loads_stay_under_way_in_the_main_loop():
    loop = first_loop(ring("hip:gfx950")[0].asm)
    assert loop.count("global_load_lds_dwordx4") == 2
    assert re.findall(r"vmcnt\((\d+)\)", loop) == ["2"]


def one_more(found):
    return f"{found[1]}{int(found[2]) + 1})"


MUTATIONS = {
    "cuda:sm_90": [
        (r".*call void @llvm\.nvvm\.barrier.*", lambda _: ""),
        (r"(wait\.group\(i32 )(\d)\)", one_more),
    ],
    "hip:gfx950": [
        (r".*call void @llvm\.amdgcn\.s\.barrier.*", lambda _: ""),
        (r"(s\.waitcnt\(i32 )(39\d\d)\)", one_more),  # the waits for loads
    ],
}


@pytest.mark.parametrize(
    ("name", "number"), [(name, i) for name in MUTATIONS for i in range(len(MUTATIONS[name]))]
)
def test_each_missing_barrier_and_each_lax_wait_is_caught(name, number):
    (kernel, dispatch), (pattern, mutate) = ring(name), MUTATIONS[name][number]
    places = list(re.finditer(pattern, kernel.llvm))
    assert len(places) >= 2
    for found in places:
        text = kernel.llvm[: found.start()] + mutate(found) + kernel.llvm[found.end() :]
        with pytest.raises(WrongResult):
            support.check(dataclasses.replace(kernel, llvm=text), dispatch, by_hand.launch(1), name)


def test_a_last_block_that_is_not_cleared_is_caught():
    kernel, dispatch = ring("hip:gfx950")
    mutant = dataclasses.replace(kernel, llvm=re.sub(r".*store .* zeroinit.*", "", kernel.llvm))
    with pytest.raises(WrongResult, match="elements are wrong"):
        support.check(mutant, dispatch, by_hand.launch(1), "hip:gfx950")


@pytest.mark.skipif(triton.version()[:3] != "3.9", reason="needs Triton 3.9")
def test_the_emulators_direct_loads_make_tritons_kernel_right(monkeypatch):
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")
    dispatch, launch = by_hand.matmul(32, 32, 128, batch=1), by_hand.launch(1)
    target = support.target("hip:gfx950")
    config = Space(triton.templates(dispatch, target), launch).starts()[0]
    config |= {"warps": 1, "block_m": 32, "block_n": 32, "block_k": 32, "stages": 2}
    kernel = triton.build(dispatch, target, config)
    # Triton's newer LLVM has other names for the same instructions, and counts the loads itself.
    llvm = kernel.llvm.replace("global.load.async.lds", "global.load.lds")
    llvm = llvm.replace("wait.asyncmark(i16 0)", "s.waitcnt(i32 0)")
    kernel = dataclasses.replace(kernel, llvm=re.sub(r".*amdgcn\.asyncmark.*", "", llvm))
    assert all(x in kernel.llvm for x in ("global.load.lds", "ds.read.tr16", "16x16x32"))
    support.check(kernel, dispatch, launch, target.name)

    backwards = amd_memory._DIRECT_LOAD.replace("mul i32 %lane, 16", "mul i32 %other, 16")
    backwards = backwards.replace("%along =", "%other = xor i32 %lane, 1\n%along =")
    monkeypatch.setattr(amd_memory, "_DIRECT_LOAD", backwards)
    monkeypatch.setattr(intrinsics, "_definitions", intrinsics._definitions.__wrapped__)
    with pytest.raises(WrongResult, match="elements are wrong"):
        support.check(kernel, dispatch, launch, target.name)
