"""The error bounds of docs/numbers.md, against float64 NumPy."""

import functools

import numpy as np
import pytest
from scalar_kernels import case, run_cases

from sketchfuse.ir.ops.components import elementwise as ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# In ulp: on a CPU, on a CPU with fast math, and as the OpenCL specification allows.
BOUNDS = {
    case(ops.Exp(), "x"): (3, 64, 3),
    case(ops.Sinh(), "x"): (3, 64, 4),
    case(ops.Cosh(), "x"): (3, 64, 4),
    case(ops.Expm1(), "x"): (2, 8, 3),
    case(ops.Log(), "x"): (2, 32, 3),
    case(ops.Log1p(), "x"): (2, 32, 2),
    case(ops.Asinh(), "x"): (3, 32, 4),
    case(ops.Acosh(), "x"): (3, 32, 4),
    case(ops.Atanh(), "x"): (3, 32, 5),
    case(ops.Sigmoid(), "x"): (4, 64, 8),
    case(ops.Erf(), "x"): (7, 96, 16),
    case(ops.Tanh(), "x"): (7, 256, 5),
    case(ops.Sin(), "x"): (2, 2, 4),
    case(ops.Cos(), "x"): (2, 2, 4),
    case(ops.Tan(), "x"): (4, 4, 5),
    case(ops.Asin(), "x"): (3, 3, 4),
    case(ops.Acos(), "x"): (3, 3, 4),
    case(ops.Atan(), "x"): (3, 3, 5),
    case(ops.Fmod(), "x", "divisor"): (0, 0, 0),
    case(ops.Pow(), "x", "exponent"): (1, 4096, 16),
    **{case(ops.Pow(), "x", np.float32(exponent)): (4, 4, 16) for exponent in (-2, 3, 4, -0.75, -0.5, 0.75, 1.5)},
}


@functools.cache
def samples():
    random = np.random.default_rng(0)
    every_size = random.integers(0, 1 << 32, 100_000, np.uint32).view(np.float32)
    near_zeros_of_sine = np.pi / 2 * random.integers(1, 1 << 20, 10_000)
    parts = [every_size, near_zeros_of_sine, random.uniform(-10, 10, 80_000), random.uniform(-105, 90, 10_001)]
    x = np.concatenate(parts).astype(np.float32)
    # Exponents that put the power anywhere from underflow to overflow.
    exponent = (random.uniform(-110, 90, len(x)) / np.log(np.abs(x))).astype(np.float32)
    return {"x": x, "exponent": exponent, "divisor": random.permutation(x)}


@functools.cache
def true_result(each):
    return each.operator.evaluate(*(array.astype(np.float64) for array in each.arrays(samples())))


def errors_in_ulp(got, true):
    nearest = true.astype(np.float32)
    ulp = np.spacing(np.minimum(np.abs(nearest), np.float32(3e38)))
    right = (np.isinf(nearest) & (got == nearest)) | (np.isnan(nearest) & np.isnan(got))
    return np.where(right, 0, np.nan_to_num(np.abs(got - true) / ulp, nan=np.inf))


def check_bounds(column, **options):
    faults = []
    for each, got in zip(BOUNDS, run_cases(list(BOUNDS), samples(), **options), strict=True):
        errors = errors_in_ulp(got, true_result(each))
        if options.get("fast_math") and isinstance(each.operator, ops.Sigmoid):
            errors[(samples()["x"] < -88.7) & (got == 0)] = 0
        if errors.max() > BOUNDS[each][column]:
            faults.append(f"{each}: {errors.max():.3g} ulp at {samples()['x'][errors.argmax()]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("arch", ["native", "x86-64-v2"])
def test_polynomials_keep_their_bounds(arch):
    check_bounds(0, arch=arch)


def test_fast_polynomials_keep_their_bounds():
    check_bounds(1, fast_math=True)


def test_built_in_functions_keep_their_bounds(opencl):
    check_bounds(2, target="opencl")


@pytest.mark.parametrize("fast_math", [False, True])
def test_erf_and_tanh_end_at_exactly_one(fast_math):
    x = np.concatenate([np.linspace(-12, 12, 100_001), [-np.inf, -1e30, 1e30, np.inf]]).astype(np.float32)
    for got in run_cases([case(ops.Erf(), "x"), case(ops.Tanh(), "x")], {"x": x}, fast_math=fast_math):
        assert np.abs(got).max() == 1
        assert np.array_equal(got[np.abs(x) > 9], np.sign(x[np.abs(x) > 9]))


def test_powers_that_float32_holds_are_exact():
    pairs = [(base, exponent) for base in range(-20, 21) for exponent in range(24) if abs(base**exponent) < 1 << 24]
    base, exponent = np.array(pairs, np.float32).T.copy()
    (got,) = run_cases([case(ops.Pow(), "base", "exponent")], {"base": base, "exponent": exponent})
    assert got.tolist() == [base**exponent for base, exponent in pairs]


def test_fast_math_still_takes_a_mask_of_infinities(target):
    x = np.array([-np.inf, -1e30, 0, np.inf], np.float32)
    cases = [case(ops.Exp(), "x"), case(ops.Sigmoid(), "x"), case(ops.Maximum(), "x", np.float32(-np.inf))]
    exp, sigmoid, maximum = run_cases(cases, {"x": x}, target=target, fast_math=True)
    np.testing.assert_allclose(exp, [0, 0, 1, np.inf], rtol=1e-5)
    np.testing.assert_allclose(sigmoid, [0, 0, 0.5, 1], rtol=1e-5)
    np.testing.assert_array_equal(maximum, x)
