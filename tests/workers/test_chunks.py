"""Large cases are made and checked in pieces, on several threads. That changes no verdict."""

import math

import numpy as np
import programs
import pytest
import support

from tilefarm.workers.checking import case, error_bounds, reference


def test_erf_is_that_of_the_math_module():
    x = np.concatenate(
        [np.random.default_rng(0).uniform(-7, 7, 9999), np.geomspace(1e-300, 9, 999)]
    )
    x = np.append(x, [0, np.inf, -np.inf, np.nan])
    np.testing.assert_allclose(error_bounds.erf(x), list(map(math.erf, x)), rtol=1e-15)


@pytest.mark.parametrize("text", [programs.matmul("?", 8, 16, "f16"), programs.softmax("?", 8)])
def test_a_case_in_pieces_is_the_same_case(text, monkeypatch):
    site = support.extract(text).sites[0]
    made = case.cases.__wrapped__
    whole = made(site.dispatch, support.launch_of(site))[1]
    for module, name in ((reference, "CHUNK"), (reference, "DOT_CHUNK"), (case, "BLOCK_BYTES")):
        monkeypatch.setattr(module, name, 64)
    pieces = made(site.dispatch, support.launch_of(site))[1]
    (part,) = whole.expected
    assert len(pieces.expected) > 4
    for name in ("index", "value", "error"):
        joined = np.concatenate([getattr(each, name) for each in pieces.expected])
        np.testing.assert_allclose(joined, getattr(part, name), rtol=1e-9, atol=1e-15)

    def answered():
        after = [image.copy() for image in pieces.images]
        pieces.view(after, part.buffer)[part.index] = part.value
        return after

    pieces.check(answered())
    after, (early, late) = answered(), np.flatnonzero(np.isfinite(part.value))[[0, -1]]
    pieces.view(after, part.buffer)[[early, late]] += 1
    with pytest.raises(case.WrongResult, match=f"2 of {43 * 8} .* element {early} of"):
        pieces.check(after)
    (after := answered())[0][-1] ^= 1
    with pytest.raises(case.WrongResult, match="wrote outside"):
        pieces.check(after)
