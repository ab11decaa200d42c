"""The ways in which fusing compilers go wrong: one model for each kind, with an output for each trap.

Nearly every such fault is a rewrite that skipped a precondition. The right values are ONNX Runtime's, with its
optimiser off, or NumPy's where that has no kernel or differs by design.
"""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx_models import assemble, assert_same, expected, inputs_for, parse, random

from sketchfuse.compiler import compile
from sketchfuse.runtime import PackageError, load

WEIGHTS = {
    "w": random(5, 5, 3, 3) / 6,
    "point": random(5, 5, 1, 1),
    "per_channel": random(5, 1, 1),
    "bias": random(5),
    "full": random(1, 5, 5, 5),
    "matrix": random(5, 5),
    "column": random(5, 1),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "nought": np.float32(0),
    "ring": [0, 0, 1, 1, 0, 0, 1, 1],
    **{name: [value] for name, value in {"i0": 0, "i1": 1, "i2": 2, "i3": 3, "back": -1, "far": -99}.items()},
}

MODELS = {
    "someone_else_reads_it": """(float[1, 5, 5, 5] x) => (c, scaled, other, twice, again, x, bias) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w)
        scaled = Mul(c, per_channel)
        d = Conv <pads = [1, 1, 1, 1]> (scaled, w)
        e = Mul(d, two)
        r = Relu(e)
        p = MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (d)
        other = Add(r, p)
        twice = Identity(other)
        again = Identity(other)
    }""",
    "broadcast": """(float[1, 5, 5, 5] x, float[3, 1, 1, 1] z, float[1, 1, 5, 5] m) => (a, b, c, d, e) {
        c1 = Conv(x, point)  a = Add(c1, z)
        c2 = Conv(x, point, bias)  b = Mul(c2, full)
        c3 = Conv <pads = [1, 1, 1, 1]> (x, w)  by_width = Mul(c3, bias)  c = Add(by_width, m)
        p = MatMul(x, matrix)  d = Mul(p, column)
        c4 = Conv <strides = [5, 5]> (x, point)  e = Mul(c4, full)
    }""",
    "padding": """(float[1, 5, 5, 5] x) => (a, b, c, d, e, f) {
        low = Sub(x, two)  zeros = Pad(low, ring)
        a = MaxPool <kernel_shape = [2, 2]> (zeros)
        p = Pad(x, ring)  b = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (p)
        s = Sigmoid(x)  c = Conv <pads = [1, 1, 1, 1]> (s, w)
        filled = Pad(x, ring, two)  d = Conv(filled, w)
        mirrored = Pad <mode = "reflect"> (x, ring)  e = Conv(mirrored, w)
        q = Pad(x, ring)  shifted = Add(q, per_channel)  f = Conv(shifted, w)
    }""",
    "look_alikes": """(float[5, 5, 5] x) => (a, b, c, d, e, f) {
        mean = ReduceMean <keepdims = 0> (x, back)  a = Sub(x, mean)
        peak = ReduceMax(x, i1)  less = Sub(x, peak)  power = Exp(less)  sum = ReduceSum(power, i2)  b = Div(power, sum)
        t = Transpose <perm = [1, 2, 0]> (x)  c = Transpose <perm = [1, 2, 0]> (t)
        keys = Transpose <perm = [2, 1, 0]> (x)  scores = MatMul(x, keys)  shares = Softmax <axis = 1> (scores)
        d = MatMul(shares, x)
        product = MatMul(x, matrix)  e = Sub(bias, product)
        size = Abs(x)  root = Pow(size, half)  f = Pow(two, root)
    }""",
    "opset_meaning": """(float[2, 3, 4] x, int64[3] at) => (a, b, c, d, e) {
        a = Clip(x, , half)
        b = Slice(x, back, far, back, back)
        shape = Concat <axis = 0> (i0, back)  c = Reshape(x, shape)
        wrapped = Mod(at, i3)  negative = Sub(wrapped, i3)  d = Gather <axis = -2> (x, negative)
        e = ReduceSum(x)
    }""",
    "window_shapes": """(float[1, 5, 8, 7] x) => (a, b, c, d, e) <float[4] scales = {1, 1, 1.7, 0.6}> {
        a = MaxPool <kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1> (x)
        b = AveragePool <kernel_shape = [3, 3], strides = [2, 3], pads = [1, 0, 1, 2], ceil_mode = 1,
                         count_include_pad = 1> (x)
        c = Conv <dilations = [2, 1], strides = [1, 2], pads = [0, 2, 3, 1]> (x, w)
        d = Resize <mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"> (x, , scales)
        e = ConvTranspose <strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0]> (x, w)
    }""",
    "tails": """(float[1, 5, 1, 19] x, float s, float[0, 5] none) => (a, b, c, d, e, f) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        part = Slice(a, i1, back, i3)  b = Mul(part, s)
        c = Tanh(s)
        d = MatMul(none, matrix)
        e = ReduceSum(none, i0)
        joined = Concat <axis = 0> (none, matrix, e)  f = Add(joined, s)
    }""",
    "memory": """(float[1, 5, 5, 5] x) => (a, b, c) {
        first = Conv(x, point)  view = Slice(first, i1, i3, i1)
        t1 = Conv <pads = [1, 1, 1, 1]> (first, w)
        t2 = Conv <pads = [1, 1, 1, 1]> (t1, w)
        t3 = Conv <pads = [1, 1, 1, 1]> (t2, w)
        a = Concat <axis = 1> (t3, view, x, t3)
        turned = Transpose <perm = [0, 1, 3, 2]> (t2)  b = Add(t2, turned)
        c = Relu(x)
    }""",
}


def compiled(model, inputs, target, folder, **options):
    """The outputs of a second run, which must also leave the inputs alone."""
    onnx.save(model, folder / "model.onnx")
    given = {name: array.copy() for name, array in inputs.items()}
    with load(compile(folder / "model.onnx", folder / "package", target=target, **options)) as package:
        package.run({name: np.ones_like(array) for name, array in inputs.items()})
        outputs = package.run(given)
    assert_same(given, inputs, tolerance=0)
    return outputs


@pytest.mark.long
@pytest.mark.parametrize("kind", MODELS)
def test_hazard(kind, target, tmp_path):
    model = parse(f"g {MODELS[kind]}", **WEIGHTS)
    inputs = inputs_for(model)
    assert_same(compiled(model, inputs, target, tmp_path), expected(model, inputs))


def test_lossy_steps(target, tmp_path):
    model = parse(
        """g (float[6] x, float[6] plain) => (whole, narrow, byte, times_zero, minus_itself, relu, clip, low, peak) {
            i = Cast <to = 6> (plain)  whole = Cast <to = 1> (i)
            h = Cast <to = 10> (plain)  narrow = Cast <to = 1> (h)
            u = Cast <to = 2> (i)  byte = Cast <to = 6> (u)
            times_zero = Mul(x, nought)
            minus_itself = Sub(x, x)
            relu = Relu(x)
            clip = Clip(x, nought, two)
            low = Min(plain, x)
            peak = ReduceMax(x)
        }""",
        **WEIGHTS,
    )
    x, plain = np.float32([1, np.nan, np.inf, -np.inf, -3, 0]), np.float32([1.7, -1.7, 300.1, 2049, 1e-9, 70000])
    with np.errstate(all="ignore"):
        casts = np.trunc(plain), plain.astype(np.float16).astype(np.float32), plain.astype(np.int32) % 256
        wanted = (*casts, x * 0, x - x, np.maximum(x, 0), x.clip(0, 2), np.minimum(plain, x), x.max(keepdims=True))
    outputs = compiled(model, {"x": x, "plain": plain}, target, tmp_path)
    assert_same(outputs, dict(zip((output.name for output in model.graph.output), wanted, strict=True)), tolerance=0)


def test_an_element_is_one_number_wherever_it_is_computed(target, tmp_path):
    """The rows are too long to hold, so each reduction computes their products again."""
    model = parse(
        """g (float[3, 100003] x, float[3, 100003] huge, uint8[3, 100003] codes) => (gap, peaks, shares, step) {
            m = Mul(x, third)  top = ReduceMax(m, i1)  below = Sub(m, top)  gap = Sign(below)
            p = Mul(x, x)  n = Sub(third, p)  low = ReduceMin(n, i1)  is_low = Equal(n, low)
            peaks = Cast <to = 1> (is_low)
            scores = Mul(huge, third)  shares = Softmax(scores)
            d = DequantizeLinear(codes, third)  most = ReduceMax(d, i1)  under = Sub(d, most)  step = Sign(under)
        }""",
        opset=18,
        third=np.float32(1 / 3),
        i1=[1],
    )
    x = random(3, 100003)
    inputs = {"x": x, "huge": x * np.float32(1e12), "codes": np.clip(x * 20 + 100, 0, 251).astype(np.uint8)}
    assert_same(compiled(model, inputs, target, tmp_path), expected(model, inputs), tolerance=0)


@pytest.mark.parametrize("options", [{}, {"disable": "reductions"}], ids=str)
def test_a_maximum_is_found_again_where_tensors_are_stored_as_halves(options, opencl, tmp_path):
    model = parse(
        """g (float[50, 70] x) => (across, down, joined) {
            across = ArgMax <axis = 1> (x)  down = ArgMin <axis = 0> (x)
            a = Neg(x)  b = Abs(x)  both = Concat <axis = 0> (a, b)  turned = Transpose(both)
            joined = ArgMax <axis = 0> (turned)
        }"""
    )
    inputs = inputs_for(model)
    outputs = compiled(model, inputs, "opencl", tmp_path, precision="f16", **options)
    assert_same(outputs, expected(model, inputs), tolerance=0)


def test_integers(target, tmp_path):
    model = parse("""g (int64[5] a, int64[5] b) => (quotient, mod, fmod, halved, sum, peak, square)
        <int64 two = {2}> {
        quotient = Div(a, b)  mod = Mod(a, b)  fmod = Mod <fmod = 1> (a, b)  halved = Div(a, two)
        sum = ReduceSum(a)  peak = ReduceMax(a)  square = Pow(b, two)
    }""")
    a, b = np.int64([7, -7, 7, -7, 2**62 + 1]), np.int64([2, 2, -2, -2, 2**30 + 1])
    quotient, halved = np.int64([3, -3, -3, 3, (2**62 + 1) // (2**30 + 1)]), np.int64([3, -3, 3, -3, 2**61])
    wanted = (quotient, a % b, np.fmod(a, b), halved, a[-1:], a[-1:], b * b)
    outputs = compiled(model, {"a": a, "b": b}, target, tmp_path)
    assert_same(outputs, dict(zip((output.name for output in model.graph.output), wanted, strict=True)))


def test_positions_and_padding_within_a_range(target, tmp_path):
    model = parse(
        """g (float[N, 5] x, float[3, N] z, float fill) => (y, scaled)
        <int64 zero = {0}, int64 one = {1}, int64[4] above = {2, 0, 0, 0}> {
            shape = Shape(x)  count = Gather(shape, zero)  places = Range(zero, count, one)
            rows = Unsqueeze(places, i1)  real = Cast <to = 1> (rows)  y = Mul(real, bias)
            padded = Pad(z, above, fill)  scaled = Mul(column, padded)
        }""",
        **WEIGHTS,
    )
    onnx.save(model, tmp_path / "model.onnx")
    with load(compile(tmp_path / "model.onnx", tmp_path / "package", target=target, dims={"N": "1..64"})) as package:
        inputs = inputs_for(model, N=19)
        assert_same(package.run(inputs), expected(model, inputs))


def test_limits(target, tmp_path):
    """More operands than a kernel can take, a chain deeper than Python's stack, and diamonds that double if inlined."""
    inputs = {f"x{n}": random(5, seed=n) for n in range(140)}
    nodes = [make_node("Sum", inputs, ["sum"]), make_node("Abs", ["x0"], ["d0"]), make_node("Abs", ["x1"], ["c0"])]
    for n in range(40):
        nodes += [make_node("Neg", [f"d{n}"], [f"e{n}"]), make_node("Max", [f"d{n}", f"e{n}"], [f"d{n + 1}"])]
    nodes += [make_node("Sub", ["x2", f"c{n}"], [f"c{n + 1}"]) for n in range(1100)]
    model = assemble(nodes, inputs, ["sum", "d40", "c1100"])
    assert_same(compiled(model, inputs, target, tmp_path), expected(model, inputs))


def test_names(target, tmp_path):
    names = ["input:0", "a.b", "a:b", "a_b", "int", "__kernel", 'q"\\', "*/ x /*", "</script>", "入力", "a\nb", "%s??/"]
    inputs = {name: random(3, seed=n) for n, name in enumerate(names)}
    nodes = [make_node("Sub", [name, names[n - 1]], [f"{name}'"], name) for n, name in enumerate(names)]
    model = assemble(nodes, inputs, [node.output[0] for node in nodes])
    onnx.helper.set_model_props(model, {name: name for name in names})
    assert_same(compiled(model, inputs, target, tmp_path), expected(model, inputs))
    with load(tmp_path / "package") as package:
        assert package.manifest["metadata"] == {name: name for name in names}


def test_an_index_out_of_range_is_an_error(target, tmp_path):
    model = parse("""g (float[4, 3] x, int64[2] rows, int32[1, 3] elements, int64[1, 2] pairs) => (a, b, c) {
        a = Gather(x, rows)  b = GatherElements(x, elements)  c = GatherND(x, pairs)
    }""")
    good = {
        "x": random(4, 3),
        "rows": np.int64([-4, 3]),
        "elements": np.int32([[0, -1, 3]]),
        "pairs": np.int64([[1, 2]]),
    }
    assert_same(compiled(model, good, target, tmp_path), expected(model, good))
    bad = [
        ("rows", [0, 4]),
        ("rows", [-5, 0]),
        ("rows", [0, 2**32]),
        ("elements", [[0, 2**30, 0]]),
        ("pairs", [[0, 3]]),
    ]
    with load(tmp_path / "package") as package:
        for name, indices in bad:
            with pytest.raises(PackageError, match="out of range"):
                package.run(good | {name: np.array(indices, good[name].dtype)})
        assert_same(package.run(good), expected(model, good))
