"""Ranges on the axes that windows move over, shape arithmetic that rounds, and sizes that must agree."""

import numpy as np
import pytest
from onnx_models import assert_same, compiled, expected, inputs_for, parse, random, side_by_side

from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.compiler.passes.decompose import decompose
from sketchfuse.ir import ops
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import PackageError

NUMBERS = {
    **{"w": random(4, 4, 3, 3), "w4": random(4, 2, 4, 4), "two": random(2), "four": random(4), "eight": [8]},
    **{"zeros": [0] * 6, "head": [1, 4], "fixed": [1, 4, 7, 9], "groups": [0, 2, -1], "side": np.float32([11])},
    **{"twice": np.float32([1, 1, 2, 2]), "odd": np.float32([1, 1, 0.7, 1.5]), "third": np.float32([3])},
}
SPACE = "s = Shape <start = 2> (x)  f = Cast <to = 1> (s)"
RESIZED = 'i = Cast <to = 7> (r)  size = Concat <axis = 0> (head, i)  y = Resize <mode = "linear"> (x, , , size)'
COMPILED = {
    "same padding": 'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)',
    "padded average": "y = AveragePool <kernel_shape = [3, 3], strides = [2, 3], pads = [1, 1, 1, 1],"
    " ceil_mode = 1> (x)",
    "antialias": 'y = Resize <mode = "linear", antialias = 1> (x, , , fixed)',
    "to a multiple": """s = Shape <start = 2> (x)  r = Mod(s, eight)  t = Sub(eight, r)  more = Mod(t, eight)
        pads = Concat <axis = 0> (zeros, more)  y = Pad <mode = "edge"> (x, pads)""",
    "shorter side": f"{SPACE}  least = ReduceMin(f)  k = Div(side, least)  g = Mul(f, k)  r = Floor(g)  {RESIZED}",
}
INTERPRETED = {
    "ceil mode": "y = MaxPool <kernel_shape = [3, 2], strides = [2, 3], ceil_mode = 1> (x)",
    "same average": 'y = AveragePool <auto_pad = "SAME_LOWER", kernel_shape = [3, 3], strides = [2, 2]> (x)',
    "same maximum": 'y = MaxPool <auto_pad = "SAME_UPPER", kernel_shape = [3, 3], strides = [2, 2]> (x)',
    "unpooling": "m, at = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)  s = Shape(x)"
    "  y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (m, at, s)",
    "transposed": "y = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w4)",
    "transposed unevenly": "y = ConvTranspose <strides = [2, 3], output_padding = [1, 0]> (x, w)",
    "nearest": "y = Resize(x, , twice)",
    "nearest by fractions": "y = Resize(x, , odd)",
    "cubic": 'y = Resize <mode = "cubic", exclude_outside = 1> (x, , odd)',
    "corners": 'y = Resize <mode = "linear", coordinate_transformation_mode = "align_corners"> (x, , twice)',
    "cubic antialias": 'y = Resize <mode = "cubic", antialias = 1> (x, , , fixed)',
    "scales from the shape": f"""{SPACE}  k = Div(side, f)  ones = Constant <value_floats = [1.0, 1.0]> ()
        scales = Concat <axis = 0> (ones, k)  y = Resize <mode = "linear"> (x, , scales)""",
    "a ceiling": f"{SPACE}  g = Div(f, third)  c = Ceil(g)  r = Mul(c, third)  {RESIZED}",
    "reflected": 'pads = Constant <value_ints = [0, 0, 2, 1, 0, 0, -1, 2]> ()  y = Pad <mode = "reflect"> (x, pads)',
    "pixel shuffle": "y = DepthToSpace <blocksize = 2> (x)",
    "group norm": "g = Reshape(x, groups)  n = InstanceNormalization(g, two, two)  s = Shape(x)  y = Reshape(n, s)",
}
MODELS = {
    name: parse(f"g (float[1, 4, H, W] x) => (y) {{ {body} }}", **NUMBERS)
    for name, body in (COMPILED | INTERPRETED).items()
}
DIMS = {"H": "4..40", "W": "5..45"}
SIZES = [(4, 5), (40, 45), (5, 44), (39, 6), (10, 30), (17, 17)]


def read(model, **dims):
    return read_onnx(model, *Options(dims=dims).bindings)


@pytest.mark.parametrize("name", MODELS)
def test_the_components_serve_every_size(name):
    """Decomposed first: given the sizes, an operator would take its form for fixed ones."""
    graph = read(MODELS[name], **DIMS)
    is_measured = any(isinstance(node.operator, ops.Measure) for node in graph.nodes)
    assert is_measured == (name == "shorter side")
    for height, width in SIZES:
        inputs = inputs_for(MODELS[name], H=height, W=width)
        assert_same(interpret(graph if is_measured else decompose(graph), inputs), expected(MODELS[name], inputs))


def test_compiled(target):
    model = side_by_side({name: MODELS[name] for name in COMPILED})
    with compiled(model, target=target, dims=DIMS) as package:
        for height, width in SIZES:
            inputs = inputs_for(model, H=height, W=width)
            assert_same(package.run(inputs), expected(model, inputs))


SKIP = """g (float[1, 4, H, W] x) => (y, z) {
    small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)  large = Resize(small, , twice)
    [skip] y = Add(x, large)  z = SpaceToDepth <blocksize = 2> (x) }"""


def test_a_step_proves_that_sizes_agree():
    graph = read(parse(SKIP, **NUMBERS), H="4..40:2", W=range(8, 41, 8))
    assert not any(isinstance(node.operator, ops.Refit) for node in graph.nodes)
    assert str(graph.outputs["y"].type) == "f32[1, 4, H, W]"


def test_sizes_that_must_agree_are_checked_in_each_run(target):
    model = parse(SKIP, **NUMBERS)
    with compiled(model, target=target, dims={"H": "2..40", "W": "6..30:4"}) as package:
        for height, width in ((2, 6), (40, 30), (14, 10)):
            inputs = inputs_for(model, H=height, W=width)
            assert_same(package.run(inputs), expected(model, inputs))
        with pytest.raises(
            PackageError, match=r"needs two sizes to agree, but for these inputs they are (7 and 6|6 and 7)"
        ):
            package.run(inputs_for(model, H=7, W=6))
        with pytest.raises(PackageError, match="axis 3 must be from 6 to 30 in steps of 4"):
            package.run(inputs_for(model, H=8, W=8))


def test_a_cache_may_be_empty_and_a_size_follow_from_others(target):
    text = """g (float[2, new, 16] q, float[2, past, 16] cache, bool[total] mask) => (y, keys, largest) {
        keys = Concat <axis = 1> (cache, q)  turned = Transpose <perm = [0, 2, 1]> (keys)  scores = MatMul(q, turned)
        masked = Where(mask, scores, low)  weights = Softmax(masked)  y = MatMul(weights, keys)
        old = Transpose <perm = [0, 2, 1]> (cache)  square = MatMul(old, cache)  largest = ReduceMax(square) }"""
    model = parse(text, low=np.float32(-1e4))
    with compiled(model, target=target, dims={"past": "0..32", "new": "1..8", "total": "past+new"}) as package:
        for past, new in ((0, 1), (0, 8), (32, 1), (5, 3)):
            inputs = inputs_for(model, past=past, new=new, total=past + new)
            assert_same(package.run(inputs), expected(model, inputs))
        with pytest.raises(PackageError, match="axis 0 must be 8 to agree with axis 1 of 'q' and axis 1 of 'cache'"):
            package.run(inputs_for(model, past=5, new=3, total=9))
