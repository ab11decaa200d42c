"""What `jit` does around the arithmetic: signatures, arguments, errors, packages and models."""

import collections
import dataclasses
import math

import numpy as np
import onnx
import onnx_models
import pytest
from command_line import written
from numpy_cases import ARRAYS, differences

from sketchfuse.compiler import compile, jit
from sketchfuse.compiler.jitting import function as jitting
from sketchfuse.ir import UserError
from sketchfuse.runtime import load

X, V = ARRAYS["x"], ARRAYS["v"]


@pytest.fixture
def builds(monkeypatch):
    """The graphs that were compiled."""
    graphs, build = [], jitting.loaded
    monkeypatch.setattr(jitting, "loaded", lambda new, *rest: graphs.extend(new) or build(new, *rest))
    return graphs


def agrees(compiled, *arguments, **keywords):
    return differences(compiled(*arguments, **keywords), compiled.__wrapped__(*arguments, **keywords)) == []


def rms_norm(x, w):
    """Scales each row."""
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w


def test_it_compiles_once_for_each_signature(builds):
    compiled = jit(rms_norm)
    for x in (X, X * 2, np.asfortranarray(X), X[::-1], X[:2], X, X.astype(np.float64)):
        assert agrees(compiled, x, V)
    assert len(builds) == 3
    assert (compiled.__name__, compiled.__doc__) == ("rms_norm", "Scales each row.")


def test_one_package_serves_a_range_of_sizes(builds):
    @jit(shapes={"x": "Nx7"}, dims={"N": range(2, 50)})
    def function(x, w):
        n = x.shape[0]
        assert n > 1 and x.shape == (n, 7) and isinstance(n, int)
        ramp = np.arange(n, like=x, dtype=x.dtype)[:, None]
        return rms_norm(x, w).sum(0) / n**0.5, (x + ramp)[1:].reshape(-1)[: n // 2], x[-1], n * 2

    for rows in (2, 49, 13):
        assert agrees(function, np.resize(X, (rows, 7)), V)
    assert len(builds) == 1
    with pytest.raises(UserError, match=r"function: input 'x'.*50"):
        function(np.resize(X, (50, 7)), V)
    with pytest.raises(UserError, match="cannot branch"):
        jit(lambda x: x if x.shape[0] > 9 else -x, shapes={"x": "Nx7"}, dims={"N": range(2, 50)})(X)


def test_numbers_that_change_become_inputs(builds):
    @jit
    def step(x, rate, turn):
        assert isinstance(rate, float)
        return x - rate / (1 - 0.9**turn) * x

    assert all(agrees(step, X, 0.1 / turn, turn) for turn in range(1, 9))
    assert len(builds) == 2


def test_numbers_whose_values_are_needed_stay_constant(builds):
    compiled = jit(lambda x, axis, scale: x.sum(axis) * math.copysign(1, scale))
    assert all(agrees(compiled, X, axis, scale) for axis, scale in [(0, 0.0), (1, 0.0), (0, -0.0), (0, 0.0)])
    assert len(builds) == 3
    shifted = jit(lambda u, step: u + step)
    assert agrees(shifted, ARRAYS["u"], 1) and agrees(shifted, ARRAYS["u"], 2)
    with pytest.raises(OverflowError):
        shifted(ARRAYS["u"], 300)


def test_containers_and_other_arguments():
    Pair = collections.namedtuple("Pair", "low high")

    @jit
    def function(layers, mode, *, scale=None, flip=False):
        x = layers[0]["x"] * layers[1].high
        return {"pair": Pair(x.min(), -x if flip else x), "mode": mode, "same": layers[1].low, "none": scale}

    layers = [{"x": X}, Pair(V, 2)]
    assert agrees(function, layers, "a") and agrees(function, layers, mode="b", flip=True)
    assert function(layers, "a")["same"] is V


def test_methods_and_nesting(builds):
    inner = jit(lambda x: x + 1)

    class Layer:
        def __init__(self, weights):
            self.weights = weights

        @jit
        def forward(self, x):
            return inner(x) * self.weights

    for weights in (V, -V):
        np.testing.assert_array_equal(Layer(weights).forward(X), (X + 1) * weights)
    assert len(builds) == 2


def test_arguments_change_in_place_as_in_numpy():
    def update(state, gradient):
        state["velocity"] *= 0.9
        state["velocity"] += gradient
        state["weights"][1:] -= state["velocity"][1:]

    compiled, ours, theirs = jit(update), *({"weights": X.copy(), "velocity": X.T.copy().T} for _ in range(2))
    for _ in range(2):
        assert compiled(ours, X) is update(theirs, X)
    assert differences(ours, theirs) == []
    with pytest.raises(UserError, match=r"changes 'state\.velocity' in place, but it shares memory with 'gradient'"):
        compiled(ours, ours["velocity"])
    with pytest.raises(UserError, match="read-only"):
        compiled({**ours, "weights": np.broadcast_to(V, X.shape)}, X)
    assert differences(ours, theirs) == []


def test_arrays_that_it_closes_over_are_copied():
    weights = V.copy()
    compiled = jit(lambda x: x * weights)
    before = compiled(X)
    weights += 1
    np.testing.assert_array_equal(compiled(X), before)


def accumulating(x):
    total = np.zeros(7, np.float32)
    total += x[0]


def changing_a_reshape(x):
    y = x * 2
    y.reshape(-1)[0] = 1
    return y + 1


@pytest.mark.parametrize(
    ("function", "line", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, 0, "cannot branch on <traced bool"),
        (lambda x: np.linalg.svd(x), 0, "np.linalg.svd cannot be traced"),
        (lambda x: np.nextafter(x, 1), 0, "nextafter cannot be traced"),
        (lambda x: np.pad(x, 1, "mean"), 0, "in the mode 'mean'"),
        (lambda x: np.take(x, [0], out=x), 0, "np.take cannot be traced with these arguments"),
        (lambda x: x[x > 0], 0, "depends on data; use np.where"),
        (lambda x: math.exp(x[0, 0]), 0, "cannot become a Python number"),
        (lambda x: np.asarray(x), 0, "plain array"),
        (lambda x: V[x.argmax(1)], 0, "like="),
        (lambda x: x + x.T, 0, "do not broadcast"),
        (lambda x: x[5], 0, "index 5 is out of range"),
        (lambda x: x.view(np.int32), 0, "'view' cannot be traced"),
        (lambda x: x * 1j, 0, "complex128 are not supported"),
        (accumulating, 2, "cannot be stored in a plain array"),
        (changing_a_reshape, 3, "may share memory"),
    ],
)
def test_errors_point_at_the_line(function, line, words):
    with pytest.raises(UserError, match=rf"^.*test_jit\.py:{function.__code__.co_firstlineno + line}: .*{words}"):
        jit(function)(X)


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jit(lambda x: Box(x))(X), "returns a Box"),
        (lambda: jit(lambda box: box.content)(Box(X)), "argument 'box' is a Box"),
        (lambda: jit(lambda xs: xs.append(xs[0]))([X]), "changes a list or a dict"),
        (lambda: jit(lambda x: x + 1)(np.ma.array(X)), "MaskedArray"),
        (lambda: jit(lambda x: x)(X.astype(complex)), "argument 'x': elements of type complex128"),
        (lambda: jit(lambda x: x.reshape(-1).fill(0))(X), "NumPy might change 'x' too"),
        (lambda: jit(lambda x, i: x[i, i])(X, np.array([6])), "out of range"),
        (lambda: jit(rms_norm, traget="cpu"), "did you mean 'target'"),
        (lambda: jit(rms_norm, device="gpu"), "device is for the target opencl"),
        (lambda: jit(3), "a model is"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(UserError, match=words):
        call()


def test_it_explains_itself_and_ships(tmp_path):
    compiled = jit(rms_norm, name="norm")
    text = compiled.explain(X, V)
    assert text.startswith("rms_norm: 1 kernel") and f"rms_norm:{rms_norm.__code__.co_firstlineno + 2}" in text
    with load(compiled.save(tmp_path / "package", X, w=V)) as model:
        assert differences(model.run({"x": X, "w": V}), {"output": rms_norm(X, V)}) == []
    assert (tmp_path / "package/libnorm.so").exists()
    with load(jit(lambda x: {"twice": x * 2, "given": x}).save(tmp_path / "package", X)) as model:
        assert differences(model.run({"x": X}), {"twice": X * 2, "given": X}) == []


@pytest.fixture
def network(tmp_path):
    text = "g (float[N, 7] x, float gain) => (float[N, 3] y, float[N, 3] p) { p = MatMul(x, w) y = Mul(p, gain) }"
    onnx.save(onnx_models.parse(text, w=ARRAYS["w"]), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_a_model_fuses_into_a_function(network, target):
    net = jit(network, target=target)
    product = X @ ARRAYS["w"]
    assert differences(net(X, gain=2.0), (product * 2, product)) == []

    @jit(target=target, fusion="most")
    def pipeline(pixels):
        return np.tanh(net(pixels.astype(np.float32) / 255, 3)[0])

    assert differences(pipeline(ARRAYS["u"]), np.tanh(ARRAYS["u"].astype(np.float32) / 255 @ ARRAYS["w"] * 3)) == []
    assert "1 kernel" in pipeline.explain(ARRAYS["u"])
    with pytest.raises(UserError, match=r"test_jit.py:\d+: input 'x' takes f32\[5, 7\], but got f64\[5, 7\]"):
        jit(lambda x: net(x, 1))(X.astype(float))
    with pytest.raises(UserError, match="input 'gain' is missing"):
        net(X)


def test_each_call_of_a_model_measures_its_own_sizes():
    model = onnx_models.parse("""
        g (float[N] x, bool keep) => (float[M] y) {
            zero = Constant<value = float {0}>()
            positive = Greater(x, zero)
            y = If (keep) <
                then_branch = kept () => (float[M] a) { a = Compress(x, positive) },
                else_branch = whole () => (float[M] b) { b = Neg(x) }
            >
        }
    """)
    positives = jit(model, constants={"keep": True})

    @jit(shapes={"x": "N"}, dims={"N": range(2, 9)})
    def function(x, keep):
        return positives(x), positives(-x[: x.shape[0] // 2]), jit(model)(x, keep)

    for keep in (True, False):
        wanted = V[V > 0], -V[:3][V[:3] < 0], V[V > 0] if keep else -V
        assert differences(function(V, np.bool_(keep)), wanted) == []


def test_a_model_is_a_block_of_a_text(network, tmp_path):
    text = """
        block net = "net.onnx"
        dim N = 1..9
        model twice(x: f32[N, 7]) -> (y) {
          one = constant f32[] 1
          a, _ = net(x - 1, gain=one)
          _, b = net(x, one)
          y = a + b
        }
    """
    with load(compile(written(tmp_path / "m.sf", text), tmp_path / "package")) as model:
        assert differences(model.run({"x": X})["y"], (X - 1) @ ARRAYS["w"] + X @ ARRAYS["w"]) == []
    for old, new, words in [
        ('"net.onnx"', '"../net.onnx"', "m.sf:2:.*beside this one"),
        ('"net.onnx"', '"other.onnx"', "m.sf:6:.*cannot read"),
        ("gain=", "gian=", "m.sf:6:.*no input 'gian'"),
        ("[N, 7]", "[N, 8]", r"m.sf:6:.*\[N, 7\] in the model"),
    ]:
        with pytest.raises(UserError, match=words):
            compile(written(tmp_path / "m.sf", text.replace(old, new)), tmp_path / "package")


def test_compile_takes_a_model_in_memory(network, tmp_path):
    proto = onnx.load(network)
    for model in (proto, proto.SerializeToString(), memoryview(proto.SerializeToString())):
        with load(compile(model, tmp_path / "package", dims={"N": 5})) as loaded:
            assert differences(loaded.run({"x": X, "gain": np.float32(1)})["y"], X @ ARRAYS["w"]) == []
    for wrong, words in [(b"<html>", "as bytes, is a web page"), (None, "not NoneType"), (rms_norm, r"use jit\(")]:
        with pytest.raises(UserError, match=words):
            compile(wrong, tmp_path / "package")
    with pytest.raises(UserError, match="path of a folder"):
        compile(proto, None)
