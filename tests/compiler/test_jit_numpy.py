"""`jit` against the same function run by NumPy.

For a long run: pytest tests/compiler/test_jit_numpy.py -n 2 -k fresh --explore-minutes 10
"""

import inspect
import secrets
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy_cases import ARRAYS, CASES, differences, together

from sketchfuse.compiler import jit
from sketchfuse.compiler.jitting import function as jitting
from sketchfuse.ir.interpreter import interpret

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Interpreted:
    """Stands in for a package, so that many traces can be checked in little time."""

    def __init__(self, graphs, *placement):
        (self.graph,) = graphs

    def run(self, inputs):
        return {name: np.array(array) for name, array in interpret(self.graph, inputs).items()}


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr(jitting, "loaded", Interpreted)


def check_cases(cases, **options):
    function, arguments = together(cases)
    assert differences(jit(function, **options)(**arguments), function(**arguments)) == []


@pytest.mark.parametrize("kind", CASES)
def test_cases_trace_to_what_numpy_computes(interpreted, kind):
    check_cases(CASES[kind])


def test_cases_that_models_seldom_have_compile(target):
    check_cases([*CASES["indexing"][-3:], *CASES["changes"], CASES["ufuncs"][3]], target=target)


def test_a_size_with_a_range_rolls_either_way():
    def shifted(x):
        return np.roll(x, x.shape[0] // 2), np.roll(x, -(x.shape[0] // 2))

    compiled = jit(shifted, shapes={"x": "N"}, dims={"N": range(1, 9)})
    for x in (np.arange(size, dtype=np.float32) for size in (1, 5, 8)):
        assert differences(compiled(x), shifted(x)) == []


BLOCK = np.arange(120).reshape(2, 3, 4, 5)


@settings(max_examples=150)
@given(arrays.basic_indices(BLOCK.shape, allow_newaxis=True), st.data())
def test_any_slices_read_and_write(interpreted, key, data):
    inner = data.draw(arrays.basic_indices(BLOCK[key].shape, allow_newaxis=True))

    def function(x):
        out = x.copy()
        view = out[key]
        if view.ndim:
            view[inner] = -view[inner] - 1
        return x[key], out

    wanted = [np.asarray(result) for result in function(BLOCK)]
    assert differences([np.asarray(result) for result in jit(function)(BLOCK)], wanted) == []


POSITIONS = st.sampled_from([0, -1, [1, 0], [[0], [-1]], [True, False], slice(None), slice(1, None), None, ...])


@settings(max_examples=150)
@given(st.lists(POSITIONS, max_size=4).filter(lambda key: key.count(...) < 2).map(tuple))
def test_any_mix_of_subscripts(interpreted, key):
    x = BLOCK[:2, :2, :2, :2]
    assert differences(np.asarray(jit(lambda x: x[key])(x)), np.asarray(x[key])) == []


# Each step is exact on small whole numbers and halves, so no rounding can flip a later comparison.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b % 7,
    lambda a, b: np.maximum(a, b),
    lambda a, b: a < b,
    lambda a, b: a // (b + 1),
    lambda a, b: np.where(a, b, 3),
    lambda a, b: np.concatenate([a, b], -1),
    lambda a, b: np.stack(np.broadcast_arrays(a, b), -1).sum(-1),
    lambda a, b: a @ b.mT % 5,
    lambda a, b: np.einsum("...i,...j->...ij", a, b).max(-2),
    lambda a, b: np.take(a, b.astype(np.int32), -1, mode="wrap").min(-1),
    lambda a: a * 2,
    lambda a: a * 0.5,
    lambda a: 3 - a,
    lambda a: a / 4,
    lambda a: abs(a),
    lambda a: np.floor(a),
    lambda a: a.clip(1, 4),
    lambda a: a.astype(np.float32),
    lambda a: a.astype(np.int16),
    lambda a: a - a.max(-1, keepdims=True),
    lambda a: a.sum(0),
    lambda a: a.sum(-1, keepdims=True) % 9,
    lambda a: a.any(-1),
    lambda a: a.argmax(0),
    lambda a: a.cumsum(-1) % 11,
    lambda a: a.T,
    lambda a: a[::-1],
    lambda a: a[..., 1:] + a[..., :-1],
    lambda a: a[None, ..., ::2],
    lambda a: a.reshape(-1, a.shape[0]),
    lambda a: np.roll(a, 3, -1),
    lambda a: np.pad(a, 1, "edge"),
    lambda a: np.pad(a, (0, 2)),
    lambda a: np.tril(a),
    lambda a: np.repeat(a, 2, 0),
    lambda a: np.lib.stride_tricks.sliding_window_view(a, 3, -1).sum(-1),
]
TYPES = [np.float32, np.float32, np.float64, np.int32, np.int64, np.int8, np.uint8, np.bool_]


def random_program(random):
    """Arguments, and steps that NumPy takes on them."""
    rows, columns = random.integers(1, 20), random.integers(3, 40)
    shapes = [(rows, columns), (columns,), (rows, 1), (2, rows, columns)]
    arguments = [random.integers(0, 5, shapes[random.integers(4)]).astype(random.choice(TYPES)) for _ in range(3)]
    values, program = list(arguments), []
    while len(program) < 8:
        step = STEPS[random.integers(len(STEPS))]
        operands = [-1, -random.integers(1, len(values) + 1)][: len(inspect.signature(step).parameters)]
        try:
            result = step(*(values[operand] for operand in operands))
        except (ValueError, TypeError, IndexError):
            continue
        if result.ndim in (1, 2, 3, 4) and 0 < result.size < 20_000 and np.all(abs(result.astype(float)) < 1000):
            values.append(result)
            program.append((step, operands))
    return arguments, program


def run_programs(programs, arguments):
    results = []
    for program, values in zip(programs, map(list, arguments), strict=True):
        for step, operands in program:
            values.append(step(*(values[operand] for operand in operands)))
        results.append((values[-4], values[-1]))
    return results


def check_programs(seed, count, **options):
    random = np.random.default_rng(seed)
    arguments, programs = zip(*(random_program(random) for _ in range(count)), strict=True)
    compiled = jit(lambda arguments: run_programs(programs, arguments), **options)
    assert differences(compiled(arguments), run_programs(programs, arguments), tolerance=0) == []


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_random_expressions_trace_to_what_numpy_computes(interpreted, seed):
    check_programs(seed, 1)


@pytest.mark.long
def test_random_expressions_compile_to_what_numpy_computes(target):
    check_programs(0, 10, target=target)


def test_fresh_expressions(explore_minutes, target):
    for cases in CASES.values():
        check_cases(cases, target=target, fusion="most")
    deadline = time.monotonic() + 60 * explore_minutes
    while time.monotonic() < deadline:
        print("seed", seed := secrets.randbits(32))
        check_programs(seed, 10, target=target, fusion=("cost", "most")[seed % 2])


def test_a_wrong_result_would_be_noticed():
    x = ARRAYS["x"]
    assert all(differences(wrong, x) for wrong in (x * 1.001, x.astype(float), x[:1], [x]))
