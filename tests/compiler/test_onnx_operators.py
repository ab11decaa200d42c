"""Each operator's translation against ONNX Runtime, where ONNX's node cases are thin: old opsets and odd settings."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnx_models import assemble, assert_imports_right, assert_same, expected, interpreted, one_node, parse, random

from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.compiler.passes.decompose import decompose
from sketchfuse.ir import DType, TensorType, ValidationError, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.interpreter import evaluate, interpret

X = random(2, 3, 4, 5)
IMAGE = random(1, 8, 4, 6)


def f32(*values):
    return np.array(values, np.float32)


def ints(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


VERSIONED = [
    *(one_node(name, X, opset=opset, axis=1) for name in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 11, 13)),
    *(one_node("Softmax", X, opset=opset) for opset in (9, 13)),
    one_node("Clip", X, opset=7, min=-0.5),
    one_node("Clip", X, None, np.float32(0.5), opset=11),
    one_node("Clip", X, np.float32(1), np.float32(-1), opset=13),
    one_node("Pad", X, opset=7, pads=[0, 1, 0, 2, 0, 0, -1, 1], value=1.5),
    one_node("Pad", X, [0, 0, 2, -1, 0, 0, 1, 2], opset=11, mode="reflect"),
    one_node("Pad", X, [1, 2], None, [-1], opset=19, mode="wrap"),
    one_node("Slice", X, opset=9, starts=[1, -3], ends=[9, -1], axes=[1, 3]),
    one_node("Split", X, opset=7, outputs=2, axis=3, split=[1, 4]),
    one_node("Split", X, opset=11, outputs=2, axis=-2),
    one_node("Split", X, opset=18, outputs=3, axis=3, num_outputs=3),
    one_node("Squeeze", X[:1, :, :1], opset=7),
    one_node("Squeeze", X[:1, :, :1], opset=11, axes=[-2]),
    one_node("Unsqueeze", X, opset=11, axes=[-1, 0]),
    one_node("Reshape", X, [0, -1, 0], opset=7),
    one_node("Reshape", X[:0], [3, 0], opset=14, allowzero=1),
    one_node("Flatten", X, opset=9, axis=4),
    *(one_node(f"Reduce{kind}", X, opset=11, axes=[1, -1], keepdims=0) for kind in ("Sum", "L2", "Mean", "LogSumExp")),
    one_node("ReduceSum", X, opset=13, noop_with_empty_axes=1),
    one_node("ReduceMean", (X * 9).astype(np.int32), opset=13, axes=[2]),
    one_node("Upsample", X, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    one_node("Upsample", X, f32(1, 1, 2, 2.5), opset=9, mode="linear"),
    one_node("Resize", X, f32(1, 1, 0.6, 0.7), opset=10),
    one_node("Resize", X, f32(1, 1, 1.7, 0.7), opset=10),
    one_node("Resize", X, f32(1, 1, 1.7, 0.7), opset=10, mode="linear"),
    one_node("Resize", X, f32(), f32(), [2, 3, 7, 3], opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn"),
    one_node(
        "Resize",
        X,
        f32(0, 0, 0.3, 0.1, 1, 1, 1.2, 0.8),
        None,
        [2, 3, 5, 4],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    ),
    one_node("Gemm", X[0, 0], random(6, 4), random(6), opset=7, transA=1, transB=1, alpha=0.5, beta=2.0),
    one_node("BatchNormalization", X, *(np.abs(random(3, 4, 5, seed=n)) for n in range(4)), opset=7, spatial=0),
    one_node("BatchNormalization", X[:, :, 0, 0], *(np.abs(random(3, seed=n)) for n in range(4)), opset=9),
    one_node("GroupNormalization", IMAGE, random(8), random(8, seed=1), opset=21, num_groups=2),
    one_node("DepthToSpace", IMAGE, opset=7, blocksize=2),
    one_node("SpaceToDepth", IMAGE, opset=7, blocksize=2),
    one_node("Dropout", X, opset=7),
    one_node("PRelu", X, random(3, 1, 1), opset=7),
    one_node("ArgMax", X.round(), opset=7, axis=2),
    one_node("ArgMin", X.round(), opset=12, axis=-1, select_last_index=1, keepdims=0),
    one_node("Gather", X, np.int64(-1), opset=11, axis=2),
    one_node("GatherND", X, [[[-1, 2]], [[0, -4]]], opset=12, batch_dims=1),
    one_node("CumSum", X, np.int32(-2), opset=11, exclusive=1, reverse=1),
    one_node("Mish", X * 30),
    one_node("Softplus", X * 100, opset=7),
    one_node("Shrink", X, opset=9, lambd=0.3, bias=0.1),
    one_node("MeanVarianceNormalization", X, opset=13),
    one_node("MeanVarianceNormalization", X, opset=18, axes=[2, 3]),
    one_node("AffineGrid", random(1, 2, 3), [1, 1, 3, 4], opset=20),
    one_node("AffineGrid", random(1, 3, 4), [1, 1, 1, 3, 2], opset=20),
    one_node("AffineGrid", random(2, 2, 3), [2, 1, 3, 4], opset=20, align_corners=1),
]


@pytest.mark.parametrize(
    ("model", "inputs"),
    VERSIONED,
    ids=[f"{model.graph.node[0].op_type}-{model.opset_import[0].version}" for model, _ in VERSIONED],
)
def test_each_version_has_its_own_meaning(model, inputs):
    assert_imports_right(model, inputs)


@pytest.mark.parametrize(
    "case",
    [
        one_node("Slice", X[:0], [-1], [-9], [0], [-1]),
        one_node("Pad", X, np.int64([]), None, np.int64([])),
        one_node("Pad", X[:0], [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
        one_node("Hardmax", X[:, :0], axis=1),
        one_node("LRN", X[:, :0], size=3),
        one_node("RotaryEmbedding", random(0, 3, 8), random(0, 3, 2), random(0, 3, 2), opset=23, num_heads=2),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_empty_operands(case):
    assert_imports_right(*case)


def test_mean_variance_norm_survives_a_large_mean_and_no_variance():
    x = np.float32([[1e4, 1e4 + 1], [3, 3]])
    assert_same(interpreted(*one_node("MeanVarianceNormalization", x, axes=[1])), {"y0": np.float32([[-1, 1], [0, 0]])})


def test_group_norm_scaled_groups_before_opset_21():
    scale, bias = random(2), random(2, seed=1)
    old = one_node("GroupNormalization", IMAGE, scale, bias, opset=18, num_groups=2)
    new = one_node("GroupNormalization", IMAGE, scale.repeat(4), bias.repeat(4), opset=21, num_groups=2)
    assert_same(interpreted(*old), interpreted(*new))


@st.composite
def windows(draw):
    """A spatial shape, and the attributes of a window that fits in it."""
    rank = draw(st.integers(1, 3))
    size, dilations = draw(ints(1, 3, rank)), draw(ints(1, 2, rank))
    space = [(k - 1) * gap + more for k, gap, more in zip(size, dilations, draw(ints(1, 5, rank)), strict=True)]
    pads = [draw(st.integers(0, k - 1)) for k in size * 2]
    return space, {"kernel_shape": size, "strides": draw(ints(1, 3, rank)), "dilations": dilations, "pads": pads}


@given(windows(), st.integers(1, 3), st.sampled_from(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
def test_convolution(window, groups, auto_pad):
    space, attributes = window
    if auto_pad != "NOTSET":
        del attributes["pads"]
    x, weights = random(2, 2 * groups, *space), random(3 * groups, 2, *attributes["kernel_shape"])
    model, inputs = one_node("Conv", x, weights, random(3 * groups), group=groups, auto_pad=auto_pad, **attributes)
    # ONNX Runtime refuses automatic padding with dilation.
    assert_same(interpreted(model, inputs), {"y0": ReferenceEvaluator(model).run(None, inputs)[0]})


@given(windows(), st.integers(1, 3), st.sampled_from(["NOTSET", "SAME_UPPER", "SAME_LOWER", "shape"]), st.data())
def test_transposed_convolution(window, groups, padding, data):
    space, attributes = window
    size, strides, dilations = (attributes[name] for name in ("kernel_shape", "strides", "dilations"))
    spans = [(k - 1) * gap + 1 for k, gap in zip(size, dilations, strict=True)]
    if padding == "NOTSET":
        attributes["output_padding"] = [data.draw(st.integers(0, step - 1)) for step in strides]
    else:
        del attributes["pads"]
    if padding == "shape":
        full = [(extent - 1) * step + span for extent, step, span in zip(space, strides, spans, strict=True)]
        attributes["output_shape"] = [
            max(length + data.draw(st.integers(-2, step - 1)), (extent - 1) * step + 1)
            for length, step, extent in zip(full, strides, space, strict=True)
        ]
    elif padding != "NOTSET":
        assume(all(span >= step for span, step in zip(spans, strides, strict=True)))
        attributes["auto_pad"] = padding
    x, weights = random(2, 2 * groups, *space), random(2 * groups, 3, *size)
    model, inputs = one_node("ConvTranspose", x, weights, random(3 * groups), group=groups, **attributes)
    assert_imports_right(model, inputs)
    # The pass sees the weights, and so may choose another form than the interpreter.
    assert_same(interpret(decompose(read_onnx(model)), inputs), expected(model, inputs))


def test_transposed_convolution_multiplies_no_inserted_zeros():
    builder = Builder()
    x, weights = builder.input("x", TensorType(DType.F32, (1, 8, 10, 10))), builder.constant(random(8, 5, 2, 2))
    builder.expand(ops.ConvTranspose(stride=2), x, weights)
    (node,) = (each for each in builder.nodes if isinstance(each.operator, ops.Convolve))
    assert (node.inputs[0], node.inputs[1].shape) == (x, (20, 8, 1, 1))


def test_transposed_convolution_is_one_convolution_when_its_weights_can_be_worked_out():
    model = parse(
        "g (float[1, 8, 5, 5] x) => (y) { w = Cast <to = 1> (h)  y = ConvTranspose <strides = [2, 2]> (x, w) }",
        h=random(8, 5, 4, 4, dtype=np.float16),
    )
    roots = [node for node in decompose(read_onnx(model)).nodes if isinstance(node.operator, ops.Convolve | ops.Gather)]
    assert [node.inputs[1].shape for node in roots] == [(20, 8, 2, 2)]


@given(windows(), st.booleans(), st.booleans())
def test_max_pool_and_its_indices(window, ceil_mode, storage_order):
    space, attributes = window
    x = (random(2, 2, *space) * 2).round()
    attributes |= {"ceil_mode": int(ceil_mode), "storage_order": int(storage_order)}
    assert_imports_right(*one_node("MaxPool", x, opset=22, outputs=2, **attributes))


@given(windows(), st.booleans(), st.booleans())
def test_average_pool(window, ceil_mode, count_include_pad):
    space, attributes = window
    if ceil_mode and count_include_pad:
        del attributes["dilations"]
    attributes |= {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    assert_imports_right(*one_node("AveragePool", random(2, 2, *space), opset=22, **attributes))


@given(
    ints(1, 12, 2),
    ints(1, 30, 2) | st.lists(st.sampled_from([0.5, 0.6, 0.7, 1.0, 4 / 3, 1.5, 2.0, 2.3, 3.0]), min_size=2, max_size=2),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
)
def test_resize(space, wanted, mode, coordinates, rounding):
    if isinstance(wanted[0], int):
        operands = (None, None, [1, 2, *wanted])
    else:
        operands = (None, f32(1, 1, *wanted))
        # ONNX Runtime copies a source whose shape does not change, whatever the scales.
        sizes = [int(extent * scale) for extent, scale in zip(space, wanted, strict=True)]
        assume(all(0 < new != old or scale == 1 for new, old, scale in zip(sizes, space, wanted, strict=True)))
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    assert_imports_right(*one_node("Resize", random(1, 2, *space), *operands, opset=19, **settings))


def test_whole_number_nearest_resize_needs_no_table():
    builder = Builder()
    builder.expand(ops.Resize(scale=2), builder.input("x", TensorType.of(X)))
    assert {type(node.operator) for node in builder.nodes} == {ops.Reshape, ops.Broadcast}


def test_resize_takes_channels_last():
    (first,) = evaluate(ops.Resize(size=(7, 3), mode="linear"), [X])
    (last,) = evaluate(ops.Resize(size=(7, 3), mode="linear", layout="NHWC"), [X.transpose(0, 2, 3, 1)])
    np.testing.assert_array_equal(last, first.transpose(0, 2, 3, 1))


ENDS = st.integers(-8, 8) | st.sampled_from([2**63 - 1, -(2**63)])


@given(st.integers(0, 6), ENDS, ENDS, st.sampled_from([1, 2, 5, -1, -3, 2**63 - 1]))
def test_slice(extent, start, end, step):
    assume(step > 0 or start >= -extent)
    x = random(2, extent)
    assert_same(interpreted(*one_node("Slice", x, [start], [end], [-1], [step])), {"y0": x[:, start:end:step]})


@given(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3), st.data())
def test_einsum(terms, data):
    extents = dict(zip("abcD", data.draw(ints(1, 3, 4)), strict=True))
    dots = data.draw(st.sampled_from(["", "..."]))
    leading = [data.draw(st.sampled_from([(), (2,), (1,), (3, 2)])) if dots else () for _ in terms]
    inputs = {f"x{n}": random(*leading[n], *(extents[label] for label in term), seed=n) for n, term in enumerate(terms)}
    equation = ",".join(dots + term for term in terms)
    if data.draw(st.booleans()):
        labels = data.draw(st.permutations(sorted(set("".join(terms)))))
        equation += f"->{dots}{''.join(labels[: data.draw(st.integers(0, 4))])}"
    model = assemble([onnx.helper.make_node("Einsum", inputs, ["y"], equation=equation)], inputs, ["y"])
    assert_same(interpreted(model, inputs), {"y": np.asarray(np.einsum(equation, *inputs.values()))})


def test_plain_attention_is_a_product_a_softmax_and_a_product():
    model, _ = one_node("Attention", X, X, X, opset=23)
    assert [node.operator.name for node in read_onnx(model).nodes] == [
        "transpose",
        "matmul",
        "mul",
        "softmax",
        "matmul",
    ]


def test_norms_of_16_bit_floats_do_not_overflow():
    x = (X * 1000).astype(np.float16)
    (half,), (single,) = (evaluate(ops.LayerNorm(), [each]) for each in (x, x.astype(np.float32)))
    np.testing.assert_array_equal(half, single.astype(np.float16))


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        (ops.Resize(), [(1, 1, 2, 2)], "give a size or a scale"),
        (ops.Resize(size=(1, 2, 3)), [(1, 1, 2, 2)], "size needs one value, or 2"),
        (ops.Resize(scale=2, mode="area"), [(1, 1, 2, 2)], "mode must be one of nearest, linear, cubic"),
        (ops.ConvTranspose(), [(1, 3, 2, 2), (4, 1, 1, 1)], "the source has 3 channels, but the weights take 4"),
        (ops.BatchNorm(), [(1, 3, 2), (3,), (3,), (3,), (2,)], "one value for each of 3 channels"),
        (ops.LayerNorm(), [(4,), (2, 4)], "must broadcast to the source's shape"),
        (ops.Einsum("ij,jk->il"), [(2, 3), (3, 4)], "a subscript that no operand has"),
        (ops.DepthToSpace(2), [(1, 6, 2, 2)], "6 channels do not make blocks of 2 by 2"),
    ],
)
def test_operators_say_what_they_refuse(operator, shapes, message):
    with pytest.raises(ValidationError, match=message):
        operator.validate(*(TensorType(DType.F32, shape) for shape in shapes))
