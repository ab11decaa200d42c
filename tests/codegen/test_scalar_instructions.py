"""What the elementwise functions compile to, on CPUs that the tests cannot all run on."""

import re

import numpy as np
import pytest
from scalar_kernels import case, plan_cases

from sketchfuse.codegen.cpu.architectures import LEVELS
from sketchfuse.codegen.emission import kernel_source
from sketchfuse.compiler import compile
from sketchfuse.ir.ops.components import elementwise as ops
from sketchfuse.ir.types import DType
from sketchfuse.runtime import load

FUNCTIONS = [each for each in map(ops.__dict__.get, ops.__all__) if issubclass(each, ops.Transcendental)]


def assembly(cases, arch, lanes=None, **options):
    lanes = lanes or LEVELS[arch].vector_bytes // 4
    x = np.zeros(lanes, np.float32)
    plan = plan_cases(cases, {"x": x, "y": x}, lanes=lanes, arch=arch, **options)
    return "\n".join(kernel_source(plan, step) for step in plan.steps)


def arithmetic(cases, arch, **options):
    """The mnemonics that compute on floats; zeroing a register does not count."""
    found = re.findall(r"^\t(v\w+ps|f\w+)\t", assembly(cases, arch, **options), re.MULTILINE)
    return [each for each in found if not each.startswith(("vmov", "vxor", "fmov"))]


@pytest.mark.parametrize(("arch", "prefix"), [("x86-64-v3", "v{}ps"), ("x86-64-v4", "v{}ps"), ("aarch64", "f{}")])
def test_a_constant_limit_is_one_instruction(arch, prefix):
    assert arithmetic([case(ops.Maximum(), "x", np.float32(0))], arch) == [prefix.format("max")]
    assert arithmetic([case(ops.Minimum(), np.float32(6), "x")], arch) == [prefix.format("min")]


@pytest.mark.parametrize(
    ("operator", "most"), [(ops.Exp(), 12), (ops.Erf(), 16), (ops.Tanh(), 14), (ops.Sigmoid(), 16)]
)
def test_activations_are_short(operator, most):
    assert 0 < len(arithmetic([case(operator, "x")], "x86-64-v4")) <= most


def test_constant_powers_are_products_and_roots():
    assert arithmetic([case(ops.Pow(), "x", np.float32(3))], "x86-64-v3") == ["vmulps", "vmulps"]
    roots = arithmetic([case(ops.Pow(), "x", np.float32(-0.75))], "x86-64-v3", fast_math=True)
    assert roots == ["vsqrtps", "vsqrtps", "vmulps", "vdivps"]


@pytest.mark.parametrize(("arch", "lanes"), [("x86-64-v2", 4), ("x86-64-v4", 3), ("x86-64-v4", 24), ("aarch64", 4)])
def test_only_rare_branches_call_the_c_library(arch, lanes):
    cases = [
        *(case(each(), "x") for each in (*FUNCTIONS, ops.Floor, ops.Ceil, ops.Round)),
        *(case(each(), "x", "y") for each in (ops.Pow, ops.Mod)),
        *(case(ops.Cast(to), "x") for to in DType),
    ]
    called = re.findall(r"^\t(?:callq|bl)\t(\w+)", assembly(cases, arch, lanes), re.MULTILINE)
    assert set(called) == {"sinf", "cosf", "tanf", "fmodf"}


def test_fast_math_takes_cheaper_forms():
    def fast(each):
        return arithmetic([each], "x86-64-v3", fast_math=True)

    assert fast(case(ops.Maximum(), "x", "y")) == ["vmaxps"]
    assert fast(case(ops.Div(), "x", np.float32(3))) == ["vmulps"]
    for each in (case(ops.Exp(), "x"), case(ops.Erf(), "x"), case(ops.Tanh(), "x"), case(ops.Log(), "x")):
        assert len(fast(each)) < len(arithmetic([each], "x86-64-v3"))


def test_a_divisor_that_cancels_compiles(tmp_path, target):
    (tmp_path / "m.sf").write_text("model m(x: f32[1], n: i32[1]) -> (y, q) {\n y = x / (x - x)\n q = n / (n - n)\n}")
    with load(compile(tmp_path / "m.sf", tmp_path / "m", target=target)) as model:
        outputs = model.run({"x": np.array([-2], np.float32), "n": np.array([5], np.int32)})
    assert (outputs["y"].item(), outputs["q"].item()) == (-np.inf, 0)


def test_a_long_chain_of_diamonds_compiles(tmp_path, target):
    steps = "".join(f" x{number + 1} = x{number} - x{number} * x{number}\n" for number in range(50))
    (tmp_path / "m.sf").write_text(f"model m(x0: f32[37]) -> (x50) {{\n{steps}}}")
    wanted = x = np.linspace(0.1, 0.9, 37, dtype=np.float32)
    for _ in range(50):
        wanted = wanted - wanted * wanted
    with load(compile(tmp_path / "m.sf", tmp_path / "m", target=target)) as model:
        np.testing.assert_allclose(model.run({"x0": x})["x50"], wanted, rtol=1e-5)
