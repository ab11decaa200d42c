"""`verify` tells a faulty kernel from an ill-conditioned model, and from Winograd's algorithm."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from command_line import sketchfuse, written

from sketchfuse.codegen.build import build_code
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.workbench.reference import Reference
from sketchfuse.ir.interpreter import interpret, interpret_in_float64

VARIANCE = "m = mean(x, axes=[1]); v = mean(x * x, axes=[1]) - m * m"
CONVOLUTION = "w = weight f32[64, 64, 3, 3] seeded; c = conv2d(x, w, pad=1)"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(mean, deviation):
    return np.random.default_rng(1).normal(mean, deviation, (37, 200)).astype(np.float32)


def image(value):
    x = np.random.default_rng(1).standard_normal((1, 64, 24, 24), np.float32)
    x[0, 3, 9, 9] = value
    return x


def model(body, x):
    return f"model m(x: f32{list(x.shape)}) -> (y) {{ {body} }}"


def verified(body, x, *options, status):
    np.save("x.npy", x)
    path = written(Path("m.sf"), model(body, x))
    return sketchfuse("verify", path, "--input", "x.npy", "--reproducer", "bug.sf", *options, status=status).out


@pytest.fixture
def faulty(monkeypatch):
    """Kernels take the number 3 for 3.01. They are built in a child process, so the graph here keeps it."""

    def build(plan, *arguments):
        for value in plan.graph.constants:
            if value.data.size == 1 and value.data == 3:
                value.data[...] = 3.01
        return build_code(plan, *arguments)

    monkeypatch.setattr("sketchfuse.compiler.driver.kernels.build_code", build)
    return "--no-cache"


def test_float64_gives_the_variance_that_float32_loses():
    x = rows(1000, 0.1)[:2]
    exact = [[Fraction(float(element)) for element in row] for row in x]
    wanted = [[float(sum(element**2 for element in row) / 200 - (sum(row) / 200) ** 2)] for row in exact]
    graph = parse_sf(model(f"{VARIANCE}; y = v", x))
    np.testing.assert_allclose(interpret_in_float64(graph, {"x": x})["y"], wanted, rtol=1e-6)
    assert not np.allclose(interpret(graph, {"x": x})["y"], wanted, rtol=0.1)


def test_float64_keeps_casts_and_integers_and_widens_within_composites():
    text = """dim N = 1..8
    model m(x: f32[N], h: f32[N]) -> (rest, best, soft) {
      rest = x - cast(cast(x, to=f16), to=f32); best = arg_max(x); soft = softmax(h * h * h)
    }"""
    x, h = np.float32([0.1, 0.7, 0.3]), np.float32([0.2, 0.9, 0.4])
    outputs = interpret_in_float64(parse_sf(text), {"x": x, "h": h})
    np.testing.assert_array_equal(outputs["rest"], x.astype(np.float64) - x.astype(np.float16))
    assert (outputs["best"].dtype, outputs["best"].item()) == (np.int64, 1)
    powers = np.exp(h.astype(np.float64) ** 3)
    np.testing.assert_allclose(outputs["soft"], powers / powers.sum(), rtol=1e-13)


@pytest.mark.long
@pytest.mark.parametrize(
    ("body", "x"),
    [
        (f"{VARIANCE}; y = v", rows(100, 1)),
        (f"{VARIANCE}; y = (x - m) / sqrt(v + 1e-5)", rows(1000, 0.01)),
        (f"{VARIANCE}; y = (x - m) / v", rows(10, 0.003)),
        (f"{VARIANCE}; y = less(v, 0.0001)", rows(1000, 0.01)),
        ("y = reduce(x - mean(x, axes=[1]), kind=sum, axes=[1])", rows(0, 1)),
    ],
    ids=["variance", "nan", "pole", "threshold", "cancelling-sum"],
)
def test_an_ill_conditioned_model_is_called_so(body, x, target):
    out = verified(body, x, "--target", target, status=0)
    assert "ill-conditioned" in out
    assert "against float64" in out
    assert not Path("bug.sf").exists()


def test_expected_outputs_of_an_ill_conditioned_model():
    x = rows(1000, 0.01)
    np.save("right.npy", x.astype(np.float64).var(axis=1, keepdims=True))
    np.save("wrong.npy", np.full((37, 1), 50.0))
    out = verified(f"{VARIANCE}; y = v", x, "--expect", "right.npy", status=1)
    assert ("ill-conditioned" in out, "look at the inputs" in out) == (True, False)
    assert "look at the inputs" in verified(f"{VARIANCE}; y = v", x, "--expect", "wrong.npy", status=1)


@pytest.mark.parametrize("options", [[], ["--fusion", "none"]], ids=["fused", "apart"])
def test_a_fault_far_smaller_than_the_rounding_errors_is_still_found(faulty, options):
    out = verified(f"{VARIANCE}; y = v * 3", rows(1000, 0.01), faulty, *options, status=1)
    assert "The first kernel that differs" in out
    assert "ill-conditioned" not in out
    assert "3.0" in Path("bug.sf").read_text()


def test_ill_conditioned_rows_excuse_no_others():
    x = np.concatenate([rows(1000, 0.01), rows(0, 1)])
    reference = Reference(parse_sf(model(f"{VARIANCE}; y = sqrt(v)", x)), {"x": x}, 1e-4)
    with np.errstate(invalid="ignore"):
        y = np.sqrt(np.cumsum(x * x, 1)[:, -1:] / 200 - np.square(x.mean(1, keepdims=True)))
    assert reference.error({"y": y}) == np.inf
    assert reference.accepts({"y": y}, 1e-4)
    y[-1] *= 1.01
    assert not reference.accepts({"y": y}, 1e-4)


@pytest.mark.parametrize(
    ("tail", "value", "options"),
    [
        ("c", np.nan, []),
        ("tanh(c)", 1e20, []),
        ("tanh(c)", 1e20, ["--fusion", "none"]),
        ("c", np.inf, ["--fusion", "plan.toml"]),
    ],
)
def test_winograd_is_named_when_it_is_the_cause(tail, value, options):
    body, x = f"{CONVOLUTION}; y = {tail}", image(value)
    sketchfuse("explain", written(Path("m.sf"), model(body, x)), "--plan", "plan.toml")
    assert "`--disable winograd`" in verified(body, x, *options, status=1)
    Path("bug.sf").unlink(missing_ok=True)
    verified(body, x, "--disable", "winograd", status=0)


@pytest.mark.parametrize("options", [[], ["--fusion", "none"]], ids=["in-its-epilogue", "after-it"])
def test_winograd_is_not_named_for_another_fault(faulty, options):
    body, x = f"{CONVOLUTION}; y = tanh(c) * 3", image(0)
    assert "winograd" in sketchfuse("explain", written(Path("m.sf"), model(body, x)), *options).out
    out = verified(body, x, faulty, *options, status=1)
    assert "The first kernel that differs" in out
    assert "--disable winograd" not in out
