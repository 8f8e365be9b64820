"""The `matrix` template on a real card. This needs no IREE."""

from functools import partial

import by_hand
import pytest
import support

from tilefarm.codegen import native
from tilefarm.codegen.native import specimens
from tilefarm.workers import doctor_jobs, jobs

pytestmark = pytest.mark.gpu

# A dispatch, and its dynamic size.
CASES = {
    "many rows": (by_hand.matmul("?", 1544, 328), 1100),
    "one row": (by_hand.matmul("?", 3584, 3584, batch=1), 1),
    "long sums": (by_hand.matmul("?", 520, 11008, b="znk", batch=1), 19),
    "bf16, turned": (by_hand.matmul(136, 264, "?", "bf16", "zkm"), 777),
    "unaligned": (by_hand.matmul(70, "?", 135), 91),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_guess_and_a_random_config_are_right(card, name):
    (dispatch, size), target = CASES[name], card.info.target
    launch, only = by_hand.launch(size), {"template": ["matrix"]}
    first = native.space(dispatch, target, launch, only).starts()[0]
    for config in [first, *support.configs(dispatch, target.name, launch, 1, **only)]:
        kernel = native.build(dispatch, target, config)
        outcome = card.measure(kernel, jobs.Problem(dispatch, launch))
        assert outcome.status == "ok", (config, outcome.message)


def test_the_emulator_rounds_as_an_nvidia_card_in_every_bit(card):
    if card.info.target.kind != "cuda":
        pytest.skip("the emulator has no model of AMD's rounding")
    found = specimens.specimens(card.info.target)["matrix"]
    kernel = native.build(found.dispatch, card.info.target, found.config)
    counts = card.call(partial(doctor_jobs.against_emulator, kernel, found.dispatch, card.info))
    assert counts["identical"] == counts["outputs"]
