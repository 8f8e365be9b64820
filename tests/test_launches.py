"""What a kernel may assume of its launch, and the checks at launches that were not tuned."""

from dataclasses import replace

import programs
import pytest
import support

from tilefarm.codegen import codec, native
from tilefarm.codegen.program import FORMAT, Extract, input_node, read_extract
from tilefarm.workers import case


def concat(shape="?", dtype="f32", assumed=""):
    """The second part of the result starts where the first ends."""
    kind = f"tensor<{shape}x{dtype}>"
    return f"""func.func @main(%x: {kind}, %b: {kind}) -> {kind} {{
      %c0 = arith.constant 0 : index
      %rows = tensor.dim %x, %c0 : {kind}
      %known = util.assume.int %rows<{assumed or "umin = 0"}> : index
      %a = flow.tensor.tie_shape %x : {kind}{{%known}}
      %t = arith.mulf %b, %b : {kind}
      %r = tensor.concat dim(0) %a, %t : ({kind}, {kind}) -> {kind}
      return %r : {kind}
    }}"""


TWICE = """func.func @main(%a: tensor<4097xf32>, %b: tensor<4097xf32>) -> tensor<8194xf32> {
  %s = arith.mulf %a, %a : tensor<4097xf32>
  %t = arith.mulf %b, %b : tensor<4097xf32>
  %r = tensor.concat dim(0) %s, %t : (tensor<4097xf32>, tensor<4097xf32>) -> tensor<8194xf32>
  return %r : tensor<8194xf32>
}"""
OFFSETS = {
    "any row": (concat(), [4, 64]),
    "rows of 16 bytes": (concat("?x8", "f16"), [16, 64]),
    "assumed": (concat(assumed="udiv = 8"), [32, 64]),
    "two calls": (TWICE, [4, 64]),
    "transients": (programs.chain("?", 3), [64] * 4),
}


def overaligned(site):
    """The site as the first release stored it."""
    buffers = tuple(replace(buffer, alignment=64) for buffer in site.dispatch.buffers)
    return replace(site, dispatch=replace(site.dispatch, buffers=buffers))


@pytest.mark.parametrize("name", OFFSETS)
def test_a_buffer_has_the_alignment_that_every_call_guarantees(name):
    text, wanted = OFFSETS[name]
    program = support.extract(text, "cuda:sm_90")
    site = program.sites[0]
    assert [buffer.alignment for buffer in site.dispatch.buffers] == wanted
    assert any(buffer.offset.static is None for buffer in site.dispatch.buffers)
    for size in range(8, 200, 8) if name == "assumed" else range(1, 20):
        for call in range(len(site.calls)):
            regions = case.regions(site.dispatch, support.launch_of(site, size, call=call))
            assert all(r.start % n == 0 for r, n in zip(regions, wanted, strict=True))

    stored = replace(program, sites=(overaligned(site), *program.sites[1:]))
    text = codec.dumps(Extract(FORMAT, b"", (stored,)))
    assert read_extract(text.encode(), "old.json").programs == (program,)


@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942"])
def test_wide_kernels_are_right_at_an_offset_of_one_element(target):
    (site,) = support.extract(concat(), target).sites
    launch = support.launch_of(site, 1001)
    (config,) = support.configs(site.dispatch, target, launch, 1, vector_width=[4])
    kernel = native.build(site.dispatch, support.target(target), config)
    support.check(kernel, site.dispatch, launch, target)


def test_a_call_knows_what_the_program_assumes_of_its_sizes():
    (site,) = support.extract(concat(assumed="udiv = 8"), "cuda:sm_90").sites
    allowed = [n for n in range(20) if site.calls[0].allows({input_node(0, 0): n})]
    assert allowed == [0, 8, 16]
