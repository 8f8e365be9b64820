"""The table of chips and their limits, held against the compilers."""

import programs
import pytest
import support

from tilefarm.codegen import native, targets
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.iree import bundle, tools

MATRIX = {"template": "matrix", "vector_width": 8, "group_m": 1, "shared_layout": "swizzled"}


@pytest.mark.parametrize("name", targets.NAMES[1:])
def test_iree_compiles_for_every_chip(name):
    text = programs.elementwise([64], "%r = arith.addf %a, %a : f32")
    target = targets.gpu(name)
    module = tools.iree_compile(text.encode(), tools.target_flags(target))
    assert target.chip.encode() in module.data


@pytest.mark.parametrize(
    ("name", "block", "stages", "kib"), [("cuda:sm_90", 128, 3, 192), ("hip:gfx950", 256, 1, 128)]
)
def test_a_kernel_with_most_of_the_shared_memory_is_exported(name, block, stages, kib, tmp_path):
    text = programs.matmul(128, 128, 1024, "f16")
    program = support.extract(text, name)
    (site,) = program.sites
    config = MATRIX | {"subgroups_n": 4, "register_m": 4, "register_n": 2, "block_k": block}
    config |= {"stages": stages, "workgroup_size": 8 * program.target.subgroup_size}
    kernel = native.build(site.dispatch, program.target, config)
    assert kernel.resources["shared_bytes"] == kib << 10
    support.check(kernel, site.dispatch, Launch(), name)
    bundle.write(tmp_path, *bundle.contents(program, {site.name: kernel}, tmp_path))
    applied = bundle.build(tmp_path, text.encode(), "test.mlir").applied[site.name]
    assert applied.grid(Launch()) == (1, 1, 1)


def test_amd_has_registers_for_eight_subgroups_with_large_tiles():
    (site,) = support.extract(support.example("linear")).sites
    target, launch = targets.gpu("hip:gfx942"), support.launch_of(site, 4096)
    starts = native.space(site.dispatch, target, launch, {"template": ["matrix"]}).starts()
    config = next(config for config in starts if config["workgroup_size"] == 512)
    resources = native.build(site.dispatch, target, config).resources
    assert resources["registers"] > 128
    assert resources["spill_bytes"] == 0
