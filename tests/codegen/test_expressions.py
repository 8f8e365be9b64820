import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefarm.codegen import codec, expr, indexing
from tilefarm.codegen.dispatch import Store
from tilefarm.codegen.expr import Expr, apply, const, evaluate

I, J = expr.loop(0, const(9)), expr.loop(1, const(9))  # noqa: E741
polynomials = st.recursive(
    st.sampled_from([I, J]) | st.integers(-8, 8).map(const),
    lambda inner: st.builds(apply, st.sampled_from(["addi", "subi", "muli"]), inner, inner),
    max_leaves=8,
)


@given(polynomials, st.integers(0, 8), st.integers(0, 8))
def test_what_is_said_of_an_address_holds_for_its_values(index, i, j):
    value = evaluate(index, {I: i, J: j})
    assert evaluate(indexing.simplify(index), {I: i, J: j}) == value
    if divisor := indexing.divisor(index):
        assert value % divisor == 0
    if (stride := indexing.stride(index, I)) is not None:
        assert evaluate(index, {I: i + 1, J: j}) - value == stride


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_unflatten_agrees_with_numpy_and_cancels_against_flatten(shape, data):
    flat, sizes = data.draw(st.integers(0, math.prod(shape) - 1)), list(map(const, shape))
    indices = indexing.unflatten(I, sizes)
    assert [evaluate(index, {I: flat}) for index in indices] == list(np.unravel_index(flat, shape))
    assert indexing.flatten(indices, sizes) == I


@pytest.mark.parametrize(
    ("op", "a", "b", "result"),
    [
        ("divsi", -7, 2, -3),
        ("remsi", -7, 2, -1),
        ("floordivsi", -7, 2, -4),
        ("ceildivsi", 7, 2, 4),
        ("shrui", -1, 60, 15),
        ("muli", 2**62, 2, -(2**63)),
        ("minui", -1, 5, 5),
    ],
)
def test_integer_ops_follow_mlir(op, a, b, result):
    assert apply(op, const(a), b).static == result


def test_json_keeps_infinity_and_shared_nodes():
    value = const(-math.inf, "f32")
    for _ in range(60):  # As a tree, this has 2^60 leaves.
        value = value + value
    store = Store(0, I, value)
    assert codec.loads(Store, codec.dumps(store)) == store


@pytest.mark.parametrize("text", ["", "[]", '{"value": {"buffer": "x"}, "nodes": []}'])
def test_other_json_is_refused(text):
    with pytest.raises(ValueError):
        codec.loads(Store, text)


def test_a_size_that_comes_from_data_is_not_guessed():
    with pytest.raises(expr.Unsupported, match="load"):
        evaluate(Expr("load", "i64", [const(0)], 0), {})
