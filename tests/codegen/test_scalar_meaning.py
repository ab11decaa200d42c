"""Every elementwise component on every type that it takes, against the interpreter, on awkward values."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
from c_tools import qemu_aarch64
from scalar_kernels import case, program_of, run_cases

from sketchfuse.codegen.package import write_package
from sketchfuse.compiler import compile
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.ops.components import elementwise as ops
from sketchfuse.ir.types import DType
from sketchfuse.runtime import load

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPONENTS = [getattr(ops, name) for name in ops.__all__ if name not in ("Cast", "Where")]
FLOATS = [
    0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.5, -0.5, 2, -2, 3, -3, 2.5, 1e-40, -1e-40, 1e-7, 6e-5, 10, 255.5,
    88.7, 89.2, -100, 65504, 65519, 65520, 1e10, 3e38, -3e38,
    # Ties for f16 and bf16, and numbers that rounding through f32 would turn into ties.
    1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40,
]  # fmt: skip
EXPONENTS = (-2, -1, 0, 1, 2, 3, 4, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1.5, 1.7)
APPROXIMATE_ULP = 8


def awkward_values(dtype):
    random = np.random.default_rng(0)
    if dtype == DType.BOOL:
        return random.integers(0, 2, 7).astype(bool)
    if dtype.is_float:
        return np.concatenate([FLOATS, 3 * random.standard_normal(12)]).astype(dtype.numpy)
    if dtype.is_nibble:
        return np.arange(16).astype(dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    small = np.array([0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 65, -1, -2, -3]).astype(dtype.numpy)
    ends = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max], dtype.numpy)
    return np.concatenate([small, ends, random.integers(limits.min, limits.max, 11, dtype.numpy)])


def every_pair(dtype):
    values = awkward_values(dtype)
    left, right = np.repeat(values, len(values)), np.tile(values, len(values))
    return {"left": left, "right": right, "condition": np.arange(len(left)) % 3 == 0}


def cases_on_inputs(dtype):
    taken = [each for each in COMPONENTS if dtype in each.accepts]
    return [
        *(case(each(), "left") if issubclass(each, ops.Unary) else case(each(), "left", "right") for each in taken),
        *(case(ops.Cast(to), "left") for to in DType),
        case(ops.Where(), "condition", "left", "right"),
    ]


def cases_on_constants(dtype):
    number = dtype.numpy.type
    if dtype.is_float:
        constants, exponents = (0, 1.2345678901234567, -np.inf, np.nan), EXPONENTS
    else:
        constants, exponents = (0, np.iinfo(dtype.numpy).min or 7, np.iinfo(dtype.numpy).max), (0, 1, 5)
    binary = (ops.Add, ops.Mul, ops.Div, ops.Maximum, ops.Minimum, ops.Less)
    return [
        *(case(each(), "left", number(constant)) for each in binary for constant in constants),
        *(case(each(), number(constant), "left") for each in (ops.Sub, ops.Maximum) for constant in constants),
        *(case(ops.Where(), "condition", "left", number(constant)) for constant in constants),
        *(case(ops.Pow(), "left", number(exponent)) for exponent in exponents),
    ]


def agreement(operator, operand, got, wanted):
    dtype = DType.of(wanted.dtype)
    if not dtype.is_float:
        if isinstance(operator, ops.Cast) and dtype != DType.BOOL and DType.of(operand.dtype).is_float:
            (low, high), number = dtype.limits, operand.astype(np.float64)
            return (got == wanted) | ~((number > low - 1) & (number < high + 1))
        return got == wanted
    limits = ml_dtypes.finfo(dtype.numpy)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    same = got == wanted
    if isinstance(operator, ops.Transcendental | ops.Pow) and not isinstance(operator, ops.Sqrt):
        ulp = float(limits.eps) * np.maximum(np.abs(wanted), float(limits.tiny))
        same |= np.isfinite(wanted) & (np.abs(got - wanted) <= (APPROXIMATE_ULP if dtype.size > 2 else 1) * ulp)
    if not isinstance(operator, ops.Maximum | ops.Minimum):
        same &= np.signbit(got) == np.signbit(wanted)
    return same | (np.isnan(got) & np.isnan(wanted))


def check(cases, inputs, **options):
    faults = []
    for each, got in zip(cases, run_cases(cases, inputs, **options), strict=True):
        operands = each.arrays(inputs)
        (wanted,) = evaluate(each.operator, operands)
        assert got.dtype == wanted.dtype
        for at in np.flatnonzero(~agreement(each.operator, operands[0], got, wanted))[:1]:
            faults.append(f"{each}: {[array[at] for array in operands]} gave {got[at]}, not {wanted[at]}")
    assert not faults, "\n".join(faults)


@pytest.mark.long
@pytest.mark.parametrize("dtype", DType)
def test_components_mean_what_the_interpreter_says(dtype, target):
    check(cases_on_inputs(dtype), every_pair(dtype), target=target)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.I32, DType.U64])
def test_constants_are_exact_and_are_not_folded_away(dtype, target):
    check(cases_on_constants(dtype), every_pair(dtype), target=target)


@pytest.mark.parametrize(("dtype", "lanes"), [(DType.F32, 1), (DType.F32, 13), (DType.F16, 3), (DType.I32, 1)])
def test_any_lane_count_works_without_fused_multiply_add_or_f16c(dtype, lanes):
    check(cases_on_inputs(dtype), every_pair(dtype), arch="x86-64-v2", lanes=lanes)


@pytest.mark.parametrize("options", [{"arch": "native"}, {"arch": "x86-64-v2"}, {"target": "opencl"}], ids=str)
def test_every_16_bit_float_and_every_tie_between_two_converts(options, request):
    if "target" in options:
        request.getfixturevalue("opencl")
    bits = np.arange(1 << 16, dtype=np.uint16)
    f16, bf16 = bits.view(np.float16), bits.view(ml_dtypes.bfloat16)
    inputs = {
        "f16": f16,
        "bf16": bf16,
        "f16_ties": (f16.astype(np.float32) + np.roll(f16, 1).astype(np.float32)) / 2,
        "bf16_ties": (bits.astype(np.uint32) << 16 | 0x8000).view(np.float32),
    }
    sources = {DType.F32: ("f16", "bf16"), DType.F16: ("f16_ties", "bf16_ties"), DType.BF16: ("bf16_ties", "f16")}
    check([case(ops.Cast(to), name) for to, names in sources.items() for name in names], inputs, **options)


def test_any_byte_but_zero_is_true(target):
    flags = np.array([0, 1, 2, 128, 255], np.uint8).view(bool)
    negated, numbers = run_cases([case(ops.Not(), "x"), case(ops.Cast(DType.I32), "x")], {"x": flags}, target=target)
    assert negated.view(np.uint8).tolist() == [1, 0, 0, 0, 0]
    assert numbers.tolist() == [0, 1, 1, 1, 1]


def test_a_lower_precision_saturates_but_keeps_infinities(tmp_path, opencl):
    (tmp_path / "m.sf").write_text("model m(x: f32[6]) -> (y) {\n y = (x * 1000) - 4\n}")
    package = compile(tmp_path / "m.sf", tmp_path / "m", target="opencl", precision="f16", fusion="none")
    with load(package) as model:
        y = model.run({"x": np.array([1, 100, -100, np.inf, -np.inf, np.nan], np.float32)})["y"]
    np.testing.assert_array_equal(y, [996, 65500, -65508, np.inf, -np.inf, np.nan])


def test_arm_computes_the_same(tmp_path):
    # The runner compares by norm, in which a huge number would hide all others.
    values = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.3, -0.7, 1.9, -2.5, 3], np.float32)
    inputs = {"left": np.repeat(values, len(values)), "right": np.tile(values, len(values))}
    cases = [
        each
        for each in cases_on_inputs(DType.F32)
        if not isinstance(each.operator, ops.Cast | ops.Where) or each.operator == ops.Cast(DType.F16)
    ]
    write_package(program_of(cases, inputs, arch="aarch64"), tmp_path / "package", runner=True)
    expected = {f"result{at}": evaluate(each.operator, each.arrays(inputs))[0] for at, each in enumerate(cases)}
    command = [*qemu_aarch64(), tmp_path / "package" / "model-runner"]
    for option, arrays in (("--input", inputs), ("--expect", expected)):
        for name, array in arrays.items():
            np.save(tmp_path / name, array)
            command += [option, f"{name}={tmp_path / name}.npy"]
    result = subprocess.run([*command, "--tolerance", "3e-7", "--runs", "1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(", ok") == len(cases)
