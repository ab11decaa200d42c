"""`verify`, `explain` and `--quantize-weights` on quantised models."""

from pathlib import Path

import numpy as np
import pytest
from command_line import refusal, sketchfuse, written
from kernels import model

from sketchfuse.codegen.tir.scalar import codes as scalar_codes
from sketchfuse.compiler import Context, compile
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.passes.quantised.weights import in_blocks, quantize_weights
from sketchfuse.compiler.planning import Settings, run_passes
from sketchfuse.compiler.workbench.reference import Reference
from sketchfuse.ir import DType, ops
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.printer import external_constants, to_text
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import difference

# With these scales, a quarter of the sums lie halfway between two codes.
TIES = model(
    "a: u8[2000], b: u8[2000]",
    """
    tenth = constant f32[] 0.1
    twentieth = constant f32[] 0.05
    y = quantize_linear(dequantize_linear(a, tenth) + dequantize_linear(b, twentieth), 0.2)
    """,
)
LAYERS = model(
    "ids: i64[5]",
    """
    table = weight f32[50, 200] seeded
    first = weight f32[160, 200] seeded
    second = weight f32[160, 70] seeded
    y = matmul(relu(inner_product(gather(table, ids), first)), second)
    """,
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flipped_roundings_are_no_mismatch():
    said = sketchfuse("verify", written(Path("m.sf"), TIES)).out
    assert "from flipped roundings" in said and "MISMATCH" not in said


def test_a_kernel_that_rounds_wrongly_is_still_found(monkeypatch):
    """It is off by a fiftieth of a step, so that one code in fifty moves."""
    right = scalar_codes.quantise
    monkeypatch.setattr(
        scalar_codes, "quantise", lambda dtype, x, scale, *rest: right(dtype, x + scale * 0.02, scale, *rest)
    )
    body = """
    w = weight f32[64, 64] seeded
    step = constant f32[] 0.03
    zero = constant u8[] 128
    weights = dequantize_linear(quantize_linear(w, step, to=i8), step)
    inner = matmul(dequantize_linear(x, step, zero), weights) * 0.37
    y = matmul(dequantize_linear(quantize_linear(inner, step, zero), step, zero), weights)
    """
    path = written(Path("m.sf"), model("x: u8[40, 64]", body))
    said = sketchfuse("verify", path, "--no-cache", "--fusion", "most", "--reproducer", "bug.sf", status=1).out
    assert "The first kernel that differs" in said and "flipped" not in said


def test_a_code_that_is_near_no_tie_may_not_move():
    graph = parse_sf(model("x: f32[4]", "y = quantize_linear(x, 0.1)"))
    reference = Reference(graph, {"x": np.float32([0.25, 0.7, 1.22, 3])}, 1e-4)
    for codes, is_right in (([2, 7, 12, 30], True), ([3, 7, 12, 30], True), ([2, 7, 13, 30], False)):
        assert reference.accepts({"y": np.uint8(codes)}, 1e-4) == is_right


def test_explain_says_which_products_run_on_integers():
    body = """
    w = weight f32[8, 3] seeded
    s = constant f32[] 0.1
    scales = constant f32[8] [1, 2, 3, 4, 5, 6, 7, 8]
    codes = quantize_linear(w, s, to=i8)
    weights = dequantize_linear(codes, s)
    good = matmul(dequantize_linear(a, s), weights)
    wide = matmul(dequantize_linear(b, s), weights)
    real = matmul(x, weights)
    along = matmul(dequantize_linear(a, s), dequantize_linear(codes, scales, axis=0))
    """
    path = written(Path("m.sf"), model("a: u8[2, 8], b: i16[2, 8], x: f32[2, 8]", body, "good, wide, real, along"))
    products = sketchfuse("explain", path, "--json").json["products"]
    assert {row["nodes"][0]: (row["integers"], row["reason"]) for row in products} == {
        "good": (True, ""),
        "wide": (False, "its first operand has 16-bit codes"),
        "real": (False, "its first operand is not quantised"),
        "along": (False, "the scale of its second operand varies along the sum"),
    }
    assert "--disable integers forbids it" in " ".join(sketchfuse("explain", path, "--disable", "integers").out.split())


@pytest.mark.parametrize(("dtype", "worst", "usual"), [(DType.I8, 1 / 250, 0.0056), (DType.I4, 1 / 7.7, 0.083)])
def test_the_stated_errors_of_quantised_weights(dtype, worst, usual):
    weights = np.random.default_rng(0).standard_normal((320, 2000), np.float32)
    weights[:32, 0], weights[32:64, 1] = 0, 1e-30
    codes, scales = in_blocks(weights, 0, dtype)
    restored = codes.astype(np.float32) * np.repeat(scales.astype(np.float32), 32, 0)
    errors, sizes = (np.abs(array).reshape(10, 32, -1).max(1) for array in (restored - weights, weights))
    assert np.all(errors <= worst * sizes) and difference(restored, weights) < usual


@pytest.mark.parametrize(("scheme", "bits", "error"), [("int8", 8.5, 0.015), ("int4", 4.5, 0.2)])
def test_quantize_weights(scheme, bits, error):
    path, inputs = written(Path("m.sf"), LAYERS), {"ids": np.array([3, 49, 0, -1, 7])}
    package = compile(path, "package", quantize_weights=scheme)
    with load(package) as loaded:
        found = difference(loaded.run(inputs)["y"], interpret(parse_sf(LAYERS), inputs)["y"])
    assert error / 10 < found < error
    # Panels and blocks are filled up, which shows in matrices as small as these.
    assert (package / "model.weights").stat().st_size < 1.4 * bits / 8 * (50 * 200 + 160 * 200 + 160 * 70)
    sketchfuse("verify", path, "--quantize-weights", scheme)


HOSTED = """
block step(h, w) -> next { next = tanh(h @ transpose(w, order=[1, 0])) }
block layer(h) -> y { w = weight f32[128, 128] seeded(scale=0.5); y = h @ w }
block same(h) -> y { y = -h }
model m(x: f32[3, 128], flag: bool[], none_at: i64[0, 128], nothing: f32[0, 128]) -> (y, drawn) {
  w = weight f32[128, 128] seeded(scale=0.5)
  last = loop(scatter(x, none_at, nothing), w, body=step, carried=1, count=3)
  y = branch(flag, last, then=layer, otherwise=same)
  drawn = seed()
}"""


def test_quantize_weights_within_loops_and_branches():
    empty = {"none_at": np.zeros((0, 128), np.int64), "nothing": np.zeros((0, 128), np.float32)}
    inputs = {"x": np.sin(np.arange(384, dtype=np.float32)).reshape(3, 128), "flag": np.array(True), **empty}
    package = compile(written(Path("m.sf"), HOSTED), "package", quantize_weights="int8")
    with load(package) as loaded:
        first, second = loaded.run(inputs), loaded.run(inputs)
    assert 0.002 < difference(first["y"], interpret(parse_sf(HOSTED), inputs)["y"]) < 0.02
    assert first["drawn"] != second["drawn"]
    assert (package / "model.weights").stat().st_size < 1.4 * 2 * 128 * 128


def test_a_scheme_that_is_unknown_or_idle():
    small = written(Path("small.sf"), TIES)
    assert "has no effect" in sketchfuse("explain", small, "--quantize-weights", "int8").err
    assert "int4" in refusal("explain", written(Path("m.sf"), LAYERS), "--quantize-weights", "int3")


def test_the_graph_after_the_passes_parses_back():
    for text in (TIES, LAYERS):
        graph = run_passes(quantize_weights(parse_sf(text), "int4") if text is LAYERS else parse_sf(text), Settings())
        assert to_text(parse_sf(to_text(graph), weights=external_constants(graph))) == to_text(graph)


def test_a_quantised_layer_is_one_sketch():
    generator, context = np.random.default_rng(0), Context(target="cpu")
    codes, weights = generator.integers(0, 256, (5, 20), np.uint8), generator.integers(-128, 128, (20, 7), np.int8)
    step, zero = context.constant("step", np.float32(0.125)), context.constant("zero", np.uint8(100))
    sketch = context.sketch()
    left = sketch.add(ops.DequantizeLinear(), context.tensor("x", "u8", codes.shape), step, zero)
    right = sketch.add(ops.DequantizeLinear(), context.constant("w", weights), step)
    sketch.output("y", sketch.add(ops.QuantizeLinear(), sketch.add(ops.MatMul(), left, right), 8.0, zero))
    expected = np.clip(np.rint((codes - 100.0) @ weights / 512) + 100, 0, 255)
    np.testing.assert_array_equal(sketch.configure().run({"x": codes})["y"], expected)
    # Weights with zero points need the sums of the rows too.
    other = context.sketch()
    operands = context.tensor("a", "u8", codes.shape), context.constant("b", codes.T), zero, zero
    other.output("sums", other.add(ops.MatMulInteger(), *operands))
    np.testing.assert_array_equal(other.configure().run({"a": codes})["sums"], (codes - 100.0) @ (codes.T - 100.0))
