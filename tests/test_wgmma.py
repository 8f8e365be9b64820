"""The `wgmma` template, in the emulator and on a real Hopper card. Nothing here needs IREE.

WGMMA_CONFIGS=50 tries that many of each form in the emulator, which takes some minutes.
"""

import dataclasses
import os
import random
import re
from functools import partial

import by_hand
import pytest
import support
from test_devices import Bench

from tilefarm.codegen import expr, native
from tilefarm.workers import case, emulator, jobs
from tilefarm.workers.case import WrongResult

TARGET = support.target("cuda:sm_90")
CONFIGS = int(os.environ.get("WGMMA_CONFIGS", "1"))


def in_f32(m, n, k):
    w = by_hand.Writer(m=m, n=n, k=k)
    left, right = (expr.cast("extf", w.load(dims, "f16"), "f32") for dims in ("mk", "kn"))
    total = expr.Expr("reduce", "f32", [w.loops["k"], left * right], "addf")
    return w.dispatch("matmul", "mn", total + w.load("mn", "f32"))


# Each dispatch, and its dynamic size.
RAGGED = [
    (by_hand.matmul("?", 136, 200, b="kn", batch=1), 141),
    (by_hand.matmul("?", 43, 136, "bf16", b="znk"), 67),
    (by_hand.matmul(72, 88, "?", a="zkm", b="kn"), 147),
    (by_hand.matmul(136, "?", 72, "bf16", a="zkm", b="nk", batch=1), 99),
    (in_f32("?", 264, 72), 70),
]
FORMS = {
    "async": {"copy": ["async"], "workgroups": [0]},
    "tma": {"copy": ["tma"], "roles": ["uniform"], "multicast": ["none"]},
    "producer": {"roles": ["cooperative"], "multicast": ["none"]},
    "pingpong": {"roles": ["pingpong"], "workgroups": [2, 4]},
    "multicast": {"multicast": ["left", "right"]},
    "persistent": {"workgroups": [1, 2, 3], "roles": ["uniform", "cooperative"]},
}


def drawn(form, number):
    """A random config that fits, whether or not it suits so small a dispatch."""
    rng = random.Random(f"{form} {number}")
    dispatch, size = rng.choice(RAGGED)
    launch = by_hand.launch(size)
    space = native.space(dispatch, TARGET, launch, {"template": ["wgmma"], **FORMS[form]})
    while (config := space.assemble(lambda name: rng.choice(space.values()[name]))) not in space:
        pass
    return native.build(dispatch, TARGET, config), jobs.Problem(dispatch, launch)


@pytest.mark.parametrize("number", range(CONFIGS))
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_right_on_ragged_shapes(form, number):
    kernel, problem = drawn(form, number)
    support.check(kernel, problem.dispatch, problem.launch, TARGET.name)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_right_on_the_card(form, request):
    bench = Bench("cuda")
    request.addfinalizer(bench.child.close)
    if bench.info is None or bench.info.target != TARGET:
        pytest.skip("no Hopper card")
    for number in range(8):
        outcome = bench.measure(*drawn(form, number))
        assert outcome.status == "ok", (number, outcome.message)
