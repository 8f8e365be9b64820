"""Triton's kernels on a real card. This needs no IREE."""

import by_hand
import pytest

from tilefarm.codegen import triton
from tilefarm.codegen.space import Space
from tilefarm.workers import jobs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not triton.version(), reason="needs tilefarm[triton]"),
]
# A dispatch, and its dynamic size.
CASES = {
    "matmul": (by_hand.matmul("?", 520, 320), 333),
    "matmul, few rows": (by_hand.matmul("?", 96, 1024), 3),
    "matmul, bf16, turned": (by_hand.matmul(136, 264, "?", "bf16", "zkm", "znk"), 77),
    "matmul, f32": (by_hand.matmul("?", 72, 50, "f32"), 70),
    "softmax": (by_hand.softmax("?", 1000), 37),
    "softmax, dynamic rows": (by_hand.softmax(5, "?"), 5003),
    "attention": (by_hand.attention("?", 512, 128), 300),
    "attention, bf16, masked": (by_hand.attention("?", "?", 64, "bf16", "i1"), 203),
    "attention, one query": (by_hand.attention(1, "?", 80, mask="f16"), 333),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_guess_is_right(card, name):
    (dispatch, size), target = CASES[name], card.info.target
    config = Space(triton.templates(dispatch, target), by_hand.launch(size)).starts()[0]
    kernel = triton.build(dispatch, target, config)
    for each in (size, 1):
        outcome = card.measure(kernel, jobs.Problem(dispatch, by_hand.launch(each)))
        assert outcome.status == "ok", (config, each, outcome.message)
