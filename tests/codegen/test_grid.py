import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefarm.codegen import grid
from tilefarm.codegen.grid import Grid, Table
from tilefarm.codegen.space import key_of

TWELVE = {f"p{i}": range(1, 11) for i in range(12)}


def take(space, count):
    return list(itertools.islice(space.shuffled(random.Random(0)), count))


def sum_of(names, test):
    return names, lambda config: test(sum(config[name] for name in names))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sets(st.sampled_from("abcd")), st.integers(2, 4)), max_size=3),
    st.sampled_from([grid.LISTING, 100]),
)
def test_a_grid_holds_just_what_a_plain_filter_leaves(rules, listing):
    values = {"a": [3, 1, 2], "b": range(5), "c": [0.5, 2.0, 4.0], "d": range(4), "e": ["x", 1]}
    constraints = [sum_of(names, lambda total, m=m: total % m != 1) for names, m in rules]
    every = (dict(zip(values, row, strict=True)) for row in itertools.product(*values.values()))
    valid = [config for config in every if all(test(config) for _, test in constraints)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "LISTING", listing)
        patch.setattr(grid, "ESTIMATING", 2000)
        space = Grid(values, constraints)
        assert sorted(map(key_of, take(space, 1000))) == sorted(map(key_of, valid))
        number, exact = space.count()
    assert number == pytest.approx(len(valid), rel=0 if exact else 0.2)
    assert exact or listing == 100
    assert all(config in space for config in valid)


def test_independent_constraints_are_counted_exactly_among_a_trillion_points():
    pairs = [sum_of([f"p{i}", f"p{i + 1}"], lambda total: total == 4) for i in range(0, 8, 2)]
    space = Grid(TWELVE, pairs)
    assert (space.points, space.count()) == (10**12, (3**4 * 10**4, True))


def test_a_chain_of_constraints_is_estimated():
    rising = [
        ([a, b], lambda config, a=a, b=b: config[a] <= config[b])
        for a, b in itertools.pairwise(TWELVE)
    ]
    number, exact = Grid(TWELVE, rising).count()
    assert not exact
    assert 0.5 < number / math.comb(21, 12) < 2


def test_configs_are_drawn_where_one_in_a_hundred_million_is_valid():
    space = Grid(TWELVE, [sum_of(list(TWELVE), lambda total: total <= 17)])
    found = take(space, 40)
    assert len(set(map(key_of, found))) == 40
    assert all(sum(config.values()) <= 17 for config in found)
    assert all(len({config[name] for config in found}) > 1 for name in TWELVE)


def test_a_constraint_that_uses_no_parameter_decides_for_all():
    assert Grid({"a": [1, 2]}, [(["n"], lambda _: False)]).count() == (0, True)
    assert take(Grid({"a": [1, 2]}, [([], lambda _: False)]), 5) == []


def test_a_table_holds_only_its_rows():
    rows = [{"a": 1, "b": "x"}, {"a": 2, "b": "x"}, {"a": 2, "b": "y"}]
    space = Table(rows)
    assert sorted(take(space, 9), key=key_of) == rows
    assert {"a": 1, "b": "y"} not in space
    assert space.neighbours(rows[0]) == [rows[1]]
