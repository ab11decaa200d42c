"""`--shape`, `--dim`, `--constant` and `--outputs`."""

import json

import numpy as np
import onnx
import pytest
from command_line import sketchfuse, written
from onnx_models import assert_same, parse, random

from sketchfuse.compiler.driver.api import read_graphs
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir import UserError
from sketchfuse.ir.interpreter import interpret

OPEN = parse("g (float[?, 3, ?] x, float[rows] b) => (y, z) { y = Neg(x)  z = Neg(b) }")
SWITCHED = parse(
    """g (float[2, 3] x, int64 rate, bool[1] flag, float[3] gains, string[1] label) => (y, words) {
        [scale] scaled = Mul(x, gains)  fast = Equal(rate, high)  both = And(fast, flag)
        t = If (both) <then_branch = a () => (p) { p = Neg(scaled) }, else_branch = b () => (q) { q = my.Odd(scaled) }>
        y = Abs(t)  [naming] words = StringConcat(label, label) }""",
    20,
    high=16000,
)


def read(model, **options):
    return read_onnx(model, *Options(**options).bindings)


@pytest.mark.parametrize(
    ("shape", "dims", "types"),
    [
        ("Nx3xmax_len", {"N": "1..4", "max_len": 7, "rows": 2}, "f32[N, 3, 7] f32[2]"),
        (("N", 3, "N"), {"N": range(32, 961, 32), "rows": "N // 32 + 1"}, "f32[N, 3, N] f32[(N // 32) + 1]"),
        ("2,3,L", {"L": "2 * k", "k": "0..5", "rows": "min(L, 4)"}, "f32[2, 3, 2 * k] f32[min(2 * k, 4)]"),
        ("1x3xrows", {"rows": "5..22:8"}, "f32[1, 3, rows] f32[rows]"),
    ],
)
def test_names_steps_and_formulas(shape, dims, types):
    assert " ".join(str(value.type) for value in read(OPEN, shapes={"x": shape}, dims=dims).inputs) == types


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": {"x": "Nx3x4"}}, "with a --dim for each name"),
        ({"dims": {"rows": "1..9:0"}}, "a range is LOW..HIGH or LOW..HIGH:STEP"),
        ({"dims": {"rows": "a+1"}}, "no --dim gives 'a'"),
        ({"dims": {"rows": "a+1", "a": "rows"}}, "depends on itself"),
        ({"dims": {"rows": "a-2", "a": "1..5"}}, "must be from 0 to"),
        ({"dims": {"rows": "a/2", "a": 4}}, "is not whole numbers"),
        ({"dims": {"rows": "a+b", "a": "1..5", "b": "1..5"}, "shapes": {"x": "1x3x1"}}, "no run could tell it"),
        ({"constants": {"c": 1}}, "--constant: the model has no input 'c'"),
        ({"constants": {"b": "yes"}}, "is not a number"),
        ({"outputs": "y,zz"}, "--outputs: the model has no tensor 'zz'; did you mean 'z'?"),
        ({"data_bound": 0}, "--data-bound"),
    ],
)
def test_what_is_refused(options, cause):
    with pytest.raises(UserError) as caught:
        read(OPEN, **options)
    assert cause in str(caught.value)


def test_an_axis_that_is_named_by_a_formula_follows_it():
    model = parse("g (float[past] a, float[new] b, float[T] m) => (y) { c = Concat <axis = 0> (a, b) y = Mul(c, m) }")
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past + new"
    (graph,) = read_graphs(model, Options(dims={"past": "0..9", "new": 2}))
    assert str(graph.inputs[2].type) == "f32[past + 2]"


def test_a_refusal_lists_all_and_suggests_the_way_round():
    with pytest.raises(UserError) as caught:
        read(SWITCHED)
    _, *refusals, constants, outputs = str(caught.value).splitlines()
    assert [line.split()[0] for line in refusals] == ["Input", "my.Odd", "StringConcat"]
    assert constants.endswith("--constant rate=VALUE --constant flag=VALUE")
    assert "--outputs " in outputs


def test_constants_and_outputs(tmp_path):
    np.save(tmp_path / "gains.npy", [1.0, 2.0, 3.0])
    for gains in (str(tmp_path / "gains.npy"), "1,2,3", [1, 2, 3]):
        graph = read(SWITCHED, constants={"rate": "16000", "flag": "true", "gains": gains}, outputs=["t,scaled"])
        x = random(2, 3)
        assert [value.name for value in graph.inputs] == ["x"]
        assert_same(interpret(graph, {"x": x}), {"t": -x * np.float32([1, 2, 3]), "scaled": x * np.float32([1, 2, 3])})
    for constants, cause in (({"rate": 0.5}, "cannot hold 0.5"), ({"gains": [1, 2]}, r"so it cannot be \[2\]")):
        with pytest.raises(UserError, match=cause):
            read(SWITCHED, constants=constants, outputs="t")


def test_they_apply_to_text_too(tmp_path):
    path = written(tmp_path / "m.sf", "model m(x: f32[3], k: f32[], b: f32[3]) -> (y) { t = x * k; y = t + b }")
    options = Options(constants={"k": 2}, outputs="t")
    assert_same(interpret(*read_graphs(path, options), {"x": random(3)}), {"t": 2 * random(3)})


def test_an_input_stays_if_only_its_size_is_needed(tmp_path):
    text = "dim N = 1..8\nmodel m(x: f32[N], k: f32[], b: f32[3]) -> (y, z) { y = b / N; z = x * k }"
    (graph,) = read_graphs(written(tmp_path / "m.sf", text), Options(outputs="y"))
    assert [value.name for value in graph.inputs] == ["x", "b"]
    assert_same(interpret(graph, {"x": random(4), "b": random(3)}), {"y": random(3) / 4})


def test_from_the_command_line(tmp_path):
    model = parse("g (float[?, 3] x, float[total] b, float k) => (y, z) { t = Mul(x, k)  y = Neg(t)  z = NonZero(b) }")
    onnx.save(model, tmp_path / "m.onnx")
    flags = ["--shape", "x=Nx3", "--dim", "N=2..10:4", "--dim", "total=N+1", "--constant", "k=2", "--outputs", "t,z"]
    sketchfuse("compile", tmp_path / "m.onnx", "-o", tmp_path / "package", *flags)
    (variant,) = json.loads((tmp_path / "package/manifest.json").read_text())["variants"]
    assert (variant["symbols"], variant["computed_symbols"]) == ({"N": [2, 10, 4]}, {"size": [0, 11]})
    for sizes, rows in (([], 6), (["--dim", "N=10"], 10), (["--shape", "x=2x3"], 2)):
        sketchfuse("run", tmp_path / "package", "-o", tmp_path / "out.npz", *sizes)
        assert [array.shape for array in np.load(tmp_path / "out.npz").values()] == [(rows, 3), (1, rows + 1)]
    sketchfuse("verify", tmp_path / "m.onnx", *flags)
    sketchfuse("explain", tmp_path / "m.onnx", *flags, "--plan", tmp_path / "p.toml", "--dump-ir", tmp_path / "dumps")
    sketchfuse("explain", tmp_path / "m.onnx", *flags, "--fusion", tmp_path / "p.toml", "--html", tmp_path / "p.html")
