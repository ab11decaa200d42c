import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from sketchfuse.ir import index

SIZE = index.Symbol("size", 1, 3)
LEAVES = (index.Variable("i", 5), index.Variable("j", 4), index.Variable("k", index.of(SIZE)), SIZE)
POINTS = [
    dict(zip(LEAVES, point, strict=True))
    for point in itertools.product(range(5), range(4), range(3), range(1, 4))
    if point[2] < point[3]
]

divisors = st.one_of(st.integers(1, 12), st.sampled_from([SIZE, ("add", SIZE, 1), ("mul", SIZE, 4), ("sub", 7, SIZE)]))
trees = st.recursive(
    st.one_of(st.sampled_from(LEAVES), st.integers(-9, 9)),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["add", "sub", "min", "max"]), inner, inner),
        st.tuples(st.just("mul"), inner, st.one_of(st.integers(-8, 8), st.just(SIZE))),
        st.tuples(st.sampled_from(["floordiv", "mod"]), inner, divisors),
    ),
    max_leaves=8,
)


def evaluate(tree, leaf, least, greatest):
    if isinstance(tree, tuple):
        function = {"min": least, "max": greatest}.get(tree[0]) or getattr(operator, tree[0])
        return function(*(evaluate(side, leaf, least, greatest) for side in tree[1:]))
    return tree if isinstance(tree, int) else leaf(tree)


@settings(max_examples=300)
@given(trees)
def test_simplification_and_bounds_agree_with_plain_integers(tree):
    simplified = evaluate(tree, index.of, index.minimum, index.maximum)
    low, high = index.bounds(simplified)
    for point in POINTS:
        expected = evaluate(tree, point.__getitem__, min, max)
        assert index.substitute(simplified, point) == expected
        assert low <= expected <= high


@settings(max_examples=300)
@given(trees, trees)
def test_what_is_proved_holds(left, right):
    if index.at_most(*(evaluate(tree, index.of, index.minimum, index.maximum) for tree in (left, right))):
        for point in POINTS:
            assert evaluate(left, point.__getitem__, min, max) <= evaluate(right, point.__getitem__, min, max)


def test_the_last_element_of_a_strided_slice_is_proved_to_lie_within_a_long_range():
    length = index.symbol("length", 1, 1 << 30)
    count = index.maximum(index.ceiling_divide(length - 7, 160), 0)
    assert index.at_most(index.minimum(7, length) + (count - 1) * 160, length - 1)
    assert not index.at_most(index.minimum(7, length) + (count - 1) * 160, length - 2)


def test_splitting_a_position_and_joining_it_cancels():
    shape = (index.symbol("batch", 1, 8), 7, index.symbol("tokens", 1, 9), 3)
    position = index.variable("position", index.product(shape))
    assert index.ravel(index.unravel(position, shape), shape) == position


def test_a_lane_that_stays_within_one_piece_keeps_its_stride():
    lane = index.variable("lane", 8)
    head, feature = index.unravel(8 * index.variable("vector", 48) + lane, (12, 32))
    assert (index.stride(head, lane), index.stride(feature, lane)) == (0, 1)
    assert index.stride((6 * index.variable("vector", 8) + lane) // 32, lane) is None


def test_joining_subscripts_and_splitting_them_cancels_under_bounded_extents():
    shape = (2, 3, index.symbol("tokens", 1, 9) + 1, index.symbol("keys", 1, 9))
    at = tuple(index.variable(f"axis{axis}", extent) for axis, extent in enumerate(shape))
    assert index.unravel(index.ravel(at, shape), shape) == at
