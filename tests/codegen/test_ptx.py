"""What is timed and described on NVIDIA is the PTX that an export ships, as a whole program."""

import pytest

from tilefarm.codegen import targets
from tilefarm.codegen.kernel import CompileError
from tilefarm.codegen.llvm import nvptx
from tilefarm.codegen.source import ptx, recipe


def module(body, target="sm_80", version="8.0"):
    return f"""
    .version {version}
    .target {target}
    .address_size 64
    .visible .entry k(.param .u64 p) {{
        .reg .b64 %a, %x, %y;
        ld.param.u64 %a, [p];
        {body}
        ret;
    }}""".encode()


def test_ptx_is_assembled_as_a_whole_program():
    """A linker calls a function for a 64-bit division, and keeps registers for that call."""
    divide = "ld.global.v2.u64 {%x, %y}, [%a]; div.s64 %x, %x, %y; st.global.u64 [%a], %x;"
    cubin, resources = nvptx.assemble(module(divide), "sm_90")
    assert b".text.k\0" in cubin and b".text.__cuda_sm20_div" not in cubin
    assert 0 < resources["registers"] < 32


def test_ptx_for_a_variant_of_the_chip_is_assembled_for_it():
    hopper = module("wgmma.fence.sync.aligned;", "sm_90a")
    assert nvptx.assemble(hopper, "sm_90")[0].startswith(b"\x7fELF")
    with pytest.raises(CompileError, match="cannot be compiled for"):
        nvptx.assemble(hopper, "sm_100")


@pytest.mark.parametrize(
    ("chip", "version"), [("sm_80", "8.0"), ("sm_120", "8.7"), ("sm_110", "9.0")]
)
def test_an_excerpt_gets_the_header_of_the_oldest_driver_that_can_run_it(chip, version):
    text, _ = ptx.completed(".visible .entry k() { ret; }", targets.gpu(f"cuda:{chip}"))
    assert text.startswith(f".version {version} ")


def test_a_users_shared_memory_is_held_to_the_chips_limit():
    fits = {
        chip: recipe.launchable((32, 1, 1), 100 << 10, targets.gpu(f"cuda:{chip}"))
        for chip in ("sm_80", "sm_86")
    }
    assert fits == {"sm_80": True, "sm_86": False}
