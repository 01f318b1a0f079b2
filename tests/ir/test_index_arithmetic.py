"""The simplifier against Python's own integers."""

import operator
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import TRUE
from fuser_dsl.ir.rewrite import evaluate

EXTENTS = {"a": 3, "b": 4, "c": 8}
VARIABLES = {name: index.var(name, extent) for name, extent in EXTENTS.items()}
OPS = {
    "+": (index.add, operator.add),
    "-": (index.sub, operator.sub),
    "*": (index.mul, operator.mul),
    "//": (index.floordiv, operator.floordiv),
    "%": (index.mod, operator.mod),
    "min": (index.minimum, min),
    "max": (index.maximum, max),
}
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 32, -4])
TREES = st.recursive(
    st.sampled_from(list(EXTENTS)) | st.integers(-9, 33),
    lambda trees: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), trees, trees)
        | st.tuples(st.sampled_from(["*", "//", "%"]), trees, DIVISORS)
    ),
    max_leaves=8,
)


def fold(tree, leaves, side):
    if isinstance(tree, tuple):
        return OPS[tree[0]][side](fold(tree[1], leaves, side), fold(tree[2], leaves, side))
    return leaves.get(tree, tree)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(TREES)
def test_simplifying_keeps_the_value_and_bounds_hold(tree):
    x = index.lift(fold(tree, VARIABLES, 0))
    low, high = index.bounds(x)
    for values in product(*map(range, EXTENTS.values())):
        exact = fold(tree, dict(zip(EXTENTS, values, strict=True)), 1)
        point = dict(zip(VARIABLES.values(), values, strict=True))
        assert evaluate(x, point) == exact
        assert low <= exact <= high
        assert evaluate(index.less(x, 5), point) == (exact < 5)


def test_the_digits_of_a_number_rejoin():
    n = index.var("n", 1000)
    digits = index.mod(n, 10), index.mod(index.floordiv(n, 10), 7), index.floordiv(n, 70)
    assert index.add(*map(index.mul, digits, (1, 10, 70))) is n


def test_a_bound_that_whole_vectors_meet_does_not_depend_on_the_lane():
    thread, lane = index.var("thread", 256), index.var("lane", 8)
    assert index.less(index.add(index.mul(thread, 8), lane), 1600) is index.less(thread, 200)


def test_symbolic_sizes_cancel():
    rows, columns = index.size(0), index.size(1)
    assert index.ceildiv(index.mul(rows, columns, 6), index.mul(columns, 2)) is index.mul(rows, 3)
    assert index.less(index.var("row", rows), rows) is TRUE


def test_a_ragged_split_cancels_by_structure():
    whole = axes.root(0, 10)
    three, four = index.lift(3), index.lift(4)
    outer, inner = axes.split(whole, three, four)
    assert axes.join(outer, inner, three, four, index.lift(10)) is whole
    assert axes.merge(outer, inner) is not whole  # it runs over 12 points
    assert axes.split(axes.merge(outer, inner), three, four) == (outer, inner)
