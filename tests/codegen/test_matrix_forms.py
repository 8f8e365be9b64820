"""Each form of the `matrix` template, by random configs on ragged shapes.

MATRIX_CONFIGS=50 tries that many of each form, which takes some minutes.
"""

import os
import random

import programs
import pytest
import support

from tilefarm.codegen import native

CONFIGS = int(os.environ.get("MATRIX_CONFIGS", "1"))


def convolution(layout, channels, filters, size, window=3, stride=1, images=3):
    """In f16, with a bias. `layout` is as in the names of linalg's ops."""
    out = (size - window) // stride + 1
    p = programs.Builder(
        n=images, c=channels, f=filters, h=size, w=size, r=window, s=window, y=out, x=out
    )
    image, weights = layout.split("_")
    x = p.arg(image, "f16")
    w = p.arg(weights.replace("h", "r").replace("w", "s"), "f16")
    dims = image.translate(str.maketrans("chw", "fyx"))
    zeros = p.empty(dims, "f32", "0.0")
    kind = p.type(zeros)
    text = f"""linalg.conv_2d_{layout} {{strides = dense<{stride}> : tensor<2xi64>}}
        ins({x}, {w} : {p.type(x)}, {p.type(w)}) outs({zeros} : {kind}) -> {kind}"""
    body = "%h = arith.truncf %a : f32 to f16\n%r = arith.addf %h, %b : f16"
    sums = p._new(dims, "f32", text)
    return p.text(p.generic([sums, p.arg("f", "f16")], p.empty(dims, "f16"), body))


# With 16-byte rows, which asynchronous copies need. The dynamic size is 43.
ALIGNED = [
    programs.matmul("?", 72, 328, "f16"),
    programs.matmul("?", 40, 200, "bf16", b="nk"),
    programs.matmul(24, 88, "?", "f16", a="km", batch=2),
    programs.matmul(3, 136, 1064, "bf16"),
]
RAGGED = [
    *ALIGNED,
    programs.matmul(70, "?", 135, "f16"),
    programs.matmul(37, 50, 92, "f16", a="km"),
]
NHWC = [
    convolution("nhwc_hwcf", 32, 40, 7),
    convolution("nhwc_fhwc", 24, 24, 9, stride=2),
    convolution("nhwc_hwcf", 3, 20, 8),
    convolution("nhwc_fhwc", 6, 16, 4, images="?"),
]
NCHW = [convolution("nchw_fchw", 10, 24, 8), convolution("nchw_fchw", 40, 20, 9, 2, stride=2)]
SM_90 = "cuda:sm_90"
EVERY_UNIT = [SM_90, "hip:gfx942", "hip:gfx1100", "hip:gfx1201", "hip:gfx950"]
ODD = {"workgroup_size": [192, 384], "subgroups_n": [1, 3], "split_k": [1, 3], "dies": [3]}
ODD |= {"register_m": [1, 3], "register_n": [1, 3], "block_k": [48, 96], "stages": [2, 5]}
FORMS = {
    "ring": (["cuda:sm_80", SM_90], ALIGNED, {"stages": [2, 3, 4, 6]}),
    "shared epilogue": (EVERY_UNIT, RAGGED, {"epilogue": ["shared"], "split_k": [1]}),
    "split k": (EVERY_UNIT, RAGGED, {"split_k": [2, 4, 8]}),
    "turn": (EVERY_UNIT[1:], [RAGGED[i] for i in (0, 2, 3, 4, 5)], {"turn": [True]}),
    "paired mfma": (["hip:gfx942", "hip:gfx90a"], RAGGED, {"step_k": [32]}),
    "dies": (["hip:gfx942"], RAGGED, {"dies": [8], "register_n": [1], "subgroups_n": [1]}),
    "wide mfma": (["hip:gfx950"], RAGGED, {"step_k": [32]}),
    "direct loads": (["hip:gfx950"], ALIGNED, {"direct_loads": [True]}),
    "odd values": (EVERY_UNIT, [*RAGGED, NHWC[0]], ODD),
    "nhwc": (EVERY_UNIT, NHWC, {}),
    "nchw": (EVERY_UNIT, NCHW, {}),
}


@pytest.mark.parametrize("number", range(CONFIGS))
@pytest.mark.parametrize("form", FORMS)
def test_a_random_config_is_right(form, number):
    targets, texts, overrides = FORMS[form]
    rng = random.Random(f"{form} {number}")
    target, site = rng.choice(targets), support.extract(texts[number % len(texts)]).sites[-1]
    launch = support.launch_of(site)
    (config,) = support.configs(
        site.dispatch, target, launch, 1, number, template=["matrix"], **overrides
    )
    print(target, config)  # shown if the test fails
    kernel = native.build(site.dispatch, support.target(target), config)
    support.check(kernel, site.dispatch, launch, target)


@pytest.mark.parametrize(
    ("text", "rows", "columns"), [(NHWC[0], 75, 40), (NCHW[0], 24, 36)], ids=["nhwc", "nchw"]
)
def test_a_convolutions_positions_are_one_side_of_the_product(text, rows, columns):
    matrix = native.templates(support.extract(text).sites[-1].dispatch, support.target(SM_90))[0]
    assert (matrix.shape.m.extent.static, matrix.shape.n.extent.static) == (rows, columns)


@pytest.mark.parametrize(("target", "copy"), [(SM_90, "cp.async.cg"), ("hip:gfx950", "load_lds")])
def test_channels_last_are_copied_past_the_registers(target, copy):
    site = support.extract(NHWC[0]).sites[-1]
    launch = support.launch_of(site)
    config = native.space(
        site.dispatch, support.target(target), launch, {"template": ["matrix"]}
    ).starts()[0]
    kernel = native.build(site.dispatch, support.target(target), config)
    assert copy in kernel.asm
    support.check(kernel, site.dispatch, launch, target)


def test_an_operand_that_is_copied_by_elements_still_gets_large_tiles():
    site = support.extract(programs.matmul(4096, 4095, 1001, "f16")).sites[-1]
    first = native.space(site.dispatch, support.target(SM_90), support.launch_of(site)).starts()[0]
    assert first["register_m"] * first["register_n"] >= 4
