"""Operators, ONNX translations and rewrites of one's own."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import sketchfuse, written
from kernels import model
from numpy_cases import ARRAYS, differences

from sketchfuse.compiler import Context, compile, jit
from sketchfuse.compiler.driver import building
from sketchfuse.compiler.plugin import define_operator
from sketchfuse.ir import DType, TensorType, UserError, ValidationError, ops
from sketchfuse.runtime import load

EXAMPLE = Path(__file__).parents[2] / "examples/plugins/operators.py"
X, Y = ARRAYS["x"], ARRAYS["y"][:3]


def shrunk(x, margin):
    return np.sign(x) * np.maximum(abs(x) - np.float32(margin), 0)


DISTANCES = abs(shrunk(X, 0.25)[:, None] - Y).sum(-1)


def run(source, folder, **options):
    with load(compile(source, folder / "package", **options)) as package:
        inputs = {"x": X, "c": Y}
        return package.run({name: inputs[name] for name in package.inputs})["y"], package.manifest


def onnx_model(body):
    header = '<ir_version: 10, opset_import: ["": 20, "com.example": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[5, 7] x, float[3, 7] c) => (float[A, B] y) {{ {body} }}")


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_a_text_calls_them_and_they_fuse(tmp_path, target):
    source = written(
        tmp_path / "m.sf", model("x: f32[5, 7], c: f32[3, 7]", "y = city_block(soft_threshold(x, margin=0.25), c)")
    )
    result, manifest = run(source, tmp_path, plugins=[EXAMPLE], target=target, fusion="most")
    assert differences(result, DISTANCES) == []
    assert len(manifest["variants"][0]["kernels"]) == 1
    with pytest.raises(UserError, match="unknown operator 'city_block'"):
        run(source, tmp_path)


def test_an_onnx_model_calls_them(tmp_path):
    body = "s = com.example.SoftShrink<lambd = 0.25>(x) y = com.example.CityBlock(s, c)"
    assert differences(run(onnx_model(body), tmp_path, plugins=[EXAMPLE])[0], DISTANCES) == []
    for old, new, words in [
        ("lambd", "lamda", "does not fit the plug-in's shrink"),
        ("(s, c)", "(s)", "takes the operands"),
    ]:
        with pytest.raises(UserError, match=words):
            run(onnx_model(body.replace(old, new)), tmp_path, plugins=[EXAMPLE])


def test_a_rewrite_finds_its_pattern_and_no_other(tmp_path):
    body = "m = Constant<value = float {0.25}>() s = Sign(x) a = Abs(x) d = Sub(a, m) r = Relu(d) y = Mul(s, r)"
    other = body.replace("a = Abs(x)", "n = Neg(x) a = Abs(n)")
    for text, is_found in ((body, True), (other, False)):
        onnx.save(onnx_model(text), tmp_path / "m.onnx")
        sketchfuse("import", tmp_path / "m.onnx", "-o", tmp_path / "m.sf", "--plugin", EXAMPLE)
        assert ("soft_threshold(x, margin=0.25)" in (tmp_path / "m.sf").read_text()) == is_found
        assert differences(run(tmp_path / "m.sf", tmp_path, plugins=[EXAMPLE])[0], shrunk(X, 0.25)) == []
    function = jit(lambda x: np.sign(x) * ops.Relu()(abs(x) - 0.25), plugins=[EXAMPLE])
    assert "sign" not in function.explain(X) and differences(function(X), shrunk(X, 0.25)) == []


@define_operator
def blur(x, gain=None, *, taps: tuple[float, ...] = (0.5, 0.5)):
    shape = x.shape[0], x.shape[1] - len(taps) + 1, len(taps)
    windows = np.fromfunction(lambda i, j, k: x[i, j + k], shape, dtype=int, like=x)
    total = (windows * np.array(taps, x.dtype)).sum(-1)
    return total if gain is None else total * gain


def test_one_operator_serves_numpy_jit_and_sketches():
    operator, wanted = blur(taps=[1, -2]), (X[:, :-1] - 2 * X[:, 1:]) * 3
    assert blur().validate(TensorType(DType.F32, (5, 7))).shape == (5, 6)
    assert differences([operator(X, 3), jit(lambda x: operator(x, 3))(X)], [wanted, wanted]) == []
    context = Context()
    sketch = context.sketch()
    sketch.output("y", sketch.add(operator, context.tensor("x", "f32", X.shape)) * 3)
    assert "gather" not in sketch.configure().tile_program()
    assert differences(sketch.configure().run({"x": X})["y"], wanted) == []
    with pytest.raises(ValidationError, match=r"taps takes a list, each a number"):
        blur(taps="wide")(X)


PLUGIN = """
import numpy as np
from sketchfuse.compiler.plugin import define_operator

@define_operator
def scaled(x):
    return x * 2

OPERATORS = [scaled]
REWRITES = [lambda y: y + 1 if isinstance(y.operator, scaled) else None]
"""


def test_the_cache_follows_what_a_plugin_means(tmp_path, monkeypatch):
    source, plugin = written(tmp_path / "m.sf", model("x: f32[5, 7]", "y = scaled(x)")), tmp_path / "plugin.py"
    for text, wanted in [
        (PLUGIN, X * 2 + 1),
        (PLUGIN.replace("* 2", "* 3"), X * 3 + 1),
        (PLUGIN.replace("+ 1", "- 1"), X * 2 - 1),
    ]:
        assert differences(run(source, tmp_path, plugins=[written(plugin, text)])[0], wanted) == []
    monkeypatch.setattr(building, "build_package", None)
    assert differences(run(source, tmp_path, plugins=[written(plugin, PLUGIN)])[0], X * 2 + 1) == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("y + 1", "y[0]", r"replaces 'y', which is f32\[5, 7\], with f32\[7\]"),
        ("y + 1", "y.missing", r"plugin.py:10: AttributeError"),
        ("x * 2", "np.linalg.det(x)", r"plugin.py:7: np.linalg.det cannot be traced"),
        ("x * 2", "None", "must return an array"),
        ("scaled(x):", "scaled(x, *, by):", "'by' of scaled needs an annotation"),
        ("scaled(x):", "scaled(x, *, name=1):", "a name that every operator uses"),
        ("[scaled]", "[scaled()]", "OPERATORS must be a list of operators' classes"),
        ("OPERATORS = [scaled]", "ONNX_OPERATORS = {'Scaled': scaled}", "a domain and a name"),
    ],
)
def test_faults_in_a_plugin(tmp_path, old, new, words):
    source = written(tmp_path / "m.sf", model("x: f32[5, 7]", "y = scaled(x)"))
    with pytest.raises(UserError, match=words):
        run(source, tmp_path, plugins=[written(tmp_path / "plugin.py", PLUGIN.replace(old, new))])
