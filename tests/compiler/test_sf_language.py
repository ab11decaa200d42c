"""What `.sf` text means, and that printed graphs parse back."""

import hashlib
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.sf import parse_sf, read_sf, write_sf
from sketchfuse.compiler.frontends.sf.library import operators
from sketchfuse.ir import DType, TensorType, index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.printer import external_constants, to_text
from sketchfuse.ir.verifier import verify

ROOT = Path(__file__).parents[2]
X = np.array([[-1.5, 0.25, 2.0], [3.0, -0.5, 1.0]], np.float32)


def run(body, before=""):
    graph = parse_sf(f"{before}\nmodel m(x: f32[2, 3]) -> (y) {{\n{body}\n}}")
    verify(graph, "parsing")
    return interpret(graph, {"x": X})["y"]


def contents(graph):
    """Everything about a graph that its text must keep."""
    return (
        graph.name,
        dict(graph.metadata),
        [(value.name, value.type) for value in graph.inputs],
        [
            (node.operator, [v.name for v in node.inputs], [(v.name, v.type) for v in node.outputs])
            for node in graph.nodes
        ],
        [(name, value.name) for name, value in graph.outputs.items()],
        {value.name: (value.type, value.data.tobytes()) for value in graph.constants},
    )


def assert_parses_back(graph):
    assert contents(parse_sf(to_text(graph), weights=external_constants(graph))) == contents(graph)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = 1 - x * 2 + 6 / x", 1 - X * 2 + 6 / X),
        ("y = -x ** 2", -(X**2)),
        ("y = 2 ** -x", 2**-X),
        ("y = x - 1 - 2", X - 3),
        ("y = x % 2 * (7 // 2) / .5", X % 2 * 6),
        ("y = x @ transpose(x, order=(1, 0))", X @ X.T),
        ("y = where(less(x, 0), 0.1 * x, x)", np.where(X < 0, 0.1 * X, X)),
        ("y = reduce(x, kind=sum, axes=1) / x.shape[-1]", X.mean(1, keepdims=True)),
        ("rows, columns = x.shape; y = reshape(x, shape=[columns, rows])", X.reshape(3, 2)),
        ("y = x\nfor i in range(1, 4) { y = y * i }", X * 6),
        ("y = x\nfor a, b in [[2, 1], [3, 5]] {\n y = y * a + b\n}", (X * 2 + 1) * 3 + 5),
        ("c = constant f32[2, 1] [[1], [2]]\nd = constant f32[3] 2\ny = x * c + d", X * [[1], [2]] + 2),
        ("weight = x; model = weight; constant = model + 1; y = constant", X + 1),
        ("max = x; y = reduce(max, kind=max, axes=[0])", X.max(0, keepdims=True)),
        ("y = concat(\n x,  # twice\n x,\n axis=0,\n)", np.concatenate([X, X])),
    ],
)
def test_expressions(body, expected):
    np.testing.assert_allclose(run(body), expected, rtol=1e-6)


def test_blocks_take_defaults_words_and_give_several_results():
    blocks = """
        block both(x, gain=2, offset=gain + 1, f=relu, kind=sum) -> (a, b) {
          a = f(x * gain + offset)
          b = reduce(x, kind=kind, axes=[0])
        }"""
    np.testing.assert_allclose(run("a, b = both(x); y = a + b", blocks), np.maximum(X * 2 + 3, 0) + X.sum(0))
    np.testing.assert_allclose(run("a, b = both(x, 1, f=abs, kind=min); y = a + b", blocks), abs(X + 2) + X.min(0))


def test_weights_and_nodes_are_named_by_their_path():
    graph = parse_sf("""
        block scale(x) -> y { weight = weight f32[3] seeded; y = relu(x * weight) }
        model m(x: f32[3]) -> (layer) {
          layer = scale(x)
          for i in range(1, 3) { layer = scale(layer) }
        }""")
    assert [value.name for value in graph.constants] == ["layer.weight", "layer.1.weight", "layer.2.weight"]
    assert [node.origins for node in graph.nodes[:2]] == [("layer.y.mul",), ("layer.y",)]


@pytest.mark.parametrize(
    ("bindings", "shape"),
    [
        (Bindings(), (2, 4)),
        (Bindings(dimensions={"N": 5}), (5, 10)),
        (Bindings(dimensions={"factor": 3}), (2, 6)),
        (Bindings(shapes={"x": (7, 14)}), (7, 14)),
    ],
)
def test_options_override_dim_lines(bindings, shape):
    graph = parse_sf("dim N = 2\ndim factor = 2\nmodel m(x: f32[N, factor * N]) -> (x) {}", bindings)
    assert graph.inputs[0].shape == shape


def test_a_bounded_dimension_is_a_number_too():
    graph = parse_sf("dim N = 1..8\nmodel m(x: f32[N, 3]) -> (y) { y = reduce(x, kind=sum, axes=0) / N }")
    np.testing.assert_allclose(interpret(graph, {"x": X})["y"], X.mean(0, keepdims=True))
    assert_parses_back(graph)


def test_seeded_values_never_change():
    def values(declaration):
        return parse_sf(f"model m() -> (w) {{ w = weight {declaration} }}").constants[0].data

    plain = values("f32[64, 24] seeded")
    assert hashlib.sha256(plain.tobytes()).hexdigest()[:16] == "9d64f5449fe123a5"
    assert plain.std() == pytest.approx((2 / 24) ** 0.5, rel=0.05)
    np.testing.assert_allclose(values("f32[64, 24] seeded(scale=2, mean=5)"), 2 * plain + 5, rtol=1e-6)
    assert not np.array_equal(values("f32[64, 24] seeded(seed=1)"), plain)


WEIGHTED = "model m(x: f32[2, 3]) -> (y) {\n\tw = weight f32[2, 3] seeded  # größe\n\ty = x * w\n}"


@pytest.mark.parametrize(
    "stored", [X, X.astype(np.float64), X.astype(">f4"), np.asfortranarray(X), X.astype(ml_dtypes.bfloat16)]
)
def test_weights_files_as_people_save_them(tmp_path, stored):
    (tmp_path / "né t.SF").write_bytes(b"\xef\xbb\xbf" + WEIGHTED.replace("\n", "\r\n").encode())
    if stored.dtype == ml_dtypes.bfloat16:
        safetensors.numpy.save_file({"w": stored}, weights := tmp_path / "w.SAFETENSORS")
    else:
        np.savez(weights := tmp_path / "w.npz", w=stored, unused=X)
    graph = read_sf(tmp_path / "né t.SF", Bindings(), weights)
    np.testing.assert_array_equal(interpret(graph, {"x": X})["y"], X * X, strict=True)


def test_a_written_model_finds_its_weights(tmp_path):
    graph = read_sf(ROOT / "examples/demo.sf")
    assert [path.name for path in write_sf(graph, tmp_path / "a b.sf")] == ["a b.sf", "a b.safetensors"]
    assert contents(read_sf(tmp_path / "a b.sf")) == contents(graph)
    assert len(list(tmp_path.iterdir())) == 2


NAMES = st.text() | st.sampled_from(["for", "nan", "weight", "x.shape", "a.", "N", "relu", "range", "a\n", "min"])


@given(st.lists(NAMES, min_size=7, max_size=7))
def test_any_names_parse_back(names):
    builder = Builder()
    size = index.symbol(names[0], 1, 9)
    x = builder.input(names[1], TensorType(DType.F32, (size, 4)))
    scaled = builder.add_all(ops.Mul(), x, builder.constant(np.ones(4, np.float32), name=names[2]), names=names[3:4])[0]
    flat = builder.add(ops.Pad((20,), (0,)), builder.add(ops.Reshape((4 * size,)), scaled))
    part = builder.add(ops.Slice(0, size // 2, index.minimum(size, 3)), flat)
    assert_parses_back(builder.finish({names[4]: part, names[5]: x}, names[6], {names[0]: names[1]}))


@given(st.sampled_from(DType), st.sampled_from([(), (0,), (3,), (2, 2), (17,)]), st.integers(0, 1000))
def test_any_constant_parses_back_exactly(dtype, shape, seed):
    bits = np.random.default_rng(seed).integers(
        0, {"bool": 2, "i4": 16, "u4": 16}.get(dtype, 256), (*shape, dtype.size), np.uint8
    )
    data = bits.view(dtype.numpy).reshape(shape)
    if dtype.is_float:
        data[np.isnan(data)] = np.nan
        data.reshape(-1)[1:3] = [-np.inf, -0.0][: max(data.size - 1, 0)]
    builder = Builder()
    assert_parses_back(builder.finish({"y": builder.constant(data)}))


def documented_models():
    pages = sorted((ROOT / "docs").glob("*.md"))
    return [text for page in pages for text in re.findall(r"```sf\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]


@pytest.mark.parametrize("text", documented_models(), ids=lambda text: re.search(r"model (\w+)", text)[1])
def test_documented_models_run_and_parse_back(text):
    graph = parse_sf(text)
    verify(graph, "parsing")
    assert_parses_back(graph)
    inputs = {each.name: np.ones([index.largest(n) for n in each.shape], each.dtype.numpy) for each in graph.inputs}
    assert all(np.isfinite(array).all() for array in interpret(graph, inputs).values())


def test_every_operator_is_documented():
    page = (ROOT / "docs/operators.md").read_text("utf-8")
    assert [name for name in operators() if not re.search(rf"`{name}[`(]", page)] == []
