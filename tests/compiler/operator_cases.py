"""Random uses of ACL's operators and the five reference operators, each with an answer from elsewhere.

The answers come from ONNX Runtime with its optimiser off, or from the published formula written as loops.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from sketchfuse.ir import DType, ops


@dataclass
class Case:
    operator: object
    operands: list
    expected: list


def onnx_runtime(kind, *operands, **attributes):
    names = ["" if operand is None else f"x{position}" for position, operand in enumerate(operands)]
    arrays = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    node = helper.make_node(kind, names, ["y"], **attributes)
    graph = helper.make_graph([node], "case", inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, arrays)[0]


def sizes(rng, count, low, high):
    return tuple(rng.integers(low, high + 1, count).tolist())


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def choose(rng, *choices):
    return choices[rng.integers(len(choices))]


def arranged(layout, *arrays):
    return [np.moveaxis(array, 1, -1).copy() if layout == "NHWC" and array.ndim > 1 else array for array in arrays]


def convolution(rng, axes, groups, per_group):
    settings = {"stride": sizes(rng, axes, 1, 2), "pad": sizes(rng, 2 * axes, 0, 2), "dilation": sizes(rng, axes, 1, 2)}
    outputs = groups * int(rng.integers(1, 3 if per_group == 1 else 20))
    x = floats(rng, rng.integers(1, 3), groups * per_group, *sizes(rng, axes, 5, 11))
    operands = [x, floats(rng, outputs, per_group, *sizes(rng, axes, 1, 3)), floats(rng, outputs)][: choose(rng, 2, 3)]
    return (
        settings,
        operands,
        onnx_runtime("Conv", *operands, group=groups, **{f"{k}s": v for k, v in settings.items()}),
    )


def conv(rng):
    groups = choose(rng, 1, 2)
    settings, operands, y = convolution(rng, choose(rng, 1, 3), groups, 3)
    return Case(ops.Conv(groups=groups, **settings), operands, [y])


def conv2d(rng):
    groups, layout = choose(rng, 1, 1, 3), choose(rng, "NCHW", "NHWC")
    settings, operands, y = convolution(rng, 2, groups, int(rng.integers(2, 19)))
    return Case(ops.Conv2d(groups=groups, layout=layout, **settings), arranged(layout, *operands), arranged(layout, y))


def depthwise_conv2d(rng):
    layout = choose(rng, "NCHW", "NHWC")
    settings, operands, y = convolution(rng, 2, int(rng.integers(1, 21)), 1)
    operands = arranged(layout, *operands)
    if layout == "NHWC" and choose(rng, False, True):
        operands[1] = operands[1].swapaxes(0, 3).copy()
    return Case(ops.DepthwiseConv2d(layout=layout, **settings), operands, arranged(layout, y))


def pool2d(rng):
    layout, kind, ceil = choose(rng, "NCHW", "NHWC"), choose(rng, "max", "average"), choose(rng, False, True)
    x = floats(rng, 2, rng.integers(1, 20), *sizes(rng, 2, 5, 12))
    size, stride, pad = sizes(rng, 2, 2, 3), sizes(rng, 2, 1, 3), sizes(rng, 4, 0, 1)
    dilation, include = choose(rng, (1, 1), (2, 1)), kind == "average" and choose(rng, False, True)
    attributes = {"kernel_shape": size, "strides": stride, "pads": pad, "dilations": dilation, "ceil_mode": int(ceil)}
    y = onnx_runtime(f"{kind.title()}Pool", x, **attributes, **({"count_include_pad": 1} if include else {}))
    operator = ops.Pool2d(kind, size, stride, pad, dilation, ceil, include, layout)
    return Case(operator, arranged(layout, x), arranged(layout, y))


def global_pool(rng):
    kind, x = choose(rng, "max", "average"), floats(rng, *sizes(rng, choose(rng, 3, 4, 5), 1, 7))
    return Case(ops.Pool(kind), [x], [onnx_runtime(f"Global{kind.title()}Pool", x)])


def resize(rng):
    layout, mode = choose(rng, "NCHW", "NHWC"), choose(rng, "nearest", "linear")
    x, size = floats(rng, *sizes(rng, 4, 2, 7)), sizes(rng, 2, 2, 13)
    coordinates = "asymmetric" if mode == "nearest" else "half_pixel"
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    y = onnx_runtime("Resize", x, None, None, np.array([*x.shape[:2], *size]), **attributes)
    operator = ops.Resize(size, mode=mode, coordinates=coordinates, rounding="floor", layout=layout)
    return Case(operator, arranged(layout, x), arranged(layout, y))


def matmul(rng):
    batch, (rows, depth, columns) = sizes(rng, choose(rng, 0, 1), 1, 3), sizes(rng, 3, 1, 37)
    operands = [floats(rng, *batch, rows, depth), floats(rng, *choose(rng, (), batch), depth, columns)]
    return Case(ops.MatMul(), operands, [onnx_runtime("MatMul", *operands)])


def arithmetic(rng):
    kind, shape = choose(rng, "Add", "Sub", "Mul"), sizes(rng, choose(rng, 1, 2, 4), 1, 9)
    operands = [floats(rng, *(choose(rng, extent, extent, 1) for extent in shape)) for _ in range(2)]
    return Case(getattr(ops, kind)(), operands, [onnx_runtime(kind, *operands)])


def activation(rng):
    x, kind = 4 * floats(rng, *sizes(rng, 3, 1, 9)), choose(rng, "Sigmoid", "Tanh", "Relu")
    return Case(getattr(ops, kind)(), [x], [onnx_runtime(kind, x)])


def clamp(rng):
    x = (4 * floats(rng, *sizes(rng, 2, 1, 19))).astype(choose(rng, np.float32, np.int32))
    return Case(ops.Clamp(-1, 3), [x], [onnx_runtime("Clip", x, np.array(-1, x.dtype), np.array(3, x.dtype))])


def cast(rng):
    x, to = 20 * floats(rng, *sizes(rng, 2, 1, 19)), choose(rng, DType.F16, DType.I32, DType.I8)
    return Case(ops.Cast(to), [x], [onnx_runtime("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(to.numpy))])


def reshape(rng):
    x = floats(rng, *sizes(rng, 3, 1, 9))
    return Case(ops.Reshape((x.shape[2], -1)), [x], [onnx_runtime("Reshape", x, np.array([x.shape[2], -1]))])


def softmax(rng):
    x, axis = 30 * floats(rng, *sizes(rng, 3, 1, 21)), choose(rng, -1, -1, 0, 1)
    return Case(ops.Softmax(axis), [x], [onnx_runtime("Softmax", x, axis=axis)])


def lrn_by_onnx_runtime(rng):
    x, size = 5 * floats(rng, *sizes(rng, 4, 1, 9)), choose(rng, 1, 3, 5)
    return Case(ops.Lrn(size, 0.02, 0.75, 2.0), [x], [onnx_runtime("LRN", x, size=size, alpha=0.02, bias=2.0)])


def lrn(rng):
    mode, layout, size = choose(rng, "across", "within"), choose(rng, "NCHW", "NHWC"), int(rng.integers(1, 7))
    x, beta = 3 * floats(rng, 2, *sizes(rng, choose(rng, 2, 3), 1, 6)), choose(rng, 0.75, 0.6)
    axes = [1] if mode == "across" else range(2, x.ndim)
    scale = np.empty_like(x)
    for at in np.ndindex(x.shape):
        window = [slice(max(n - (size - 1) // 2, 0), n + size // 2 + 1) if a in axes else n for a, n in enumerate(at)]
        scale[at] = 1.5 + 0.1 / size ** len(axes) * np.sum(x[tuple(window)] ** 2)
    workspace = choose(rng, False, True)
    results = arranged(layout, x * scale**-beta, scale)[: 1 + workspace]
    return Case(ops.Lrn(size, 0.1, beta, 1.5, mode, layout, workspace), arranged(layout, x), results)


def inner_product(rng):
    features, outputs = sizes(rng, choose(rng, 1, 2, 3, 4), 1, 6), int(rng.integers(1, 40))
    x, weights, bias = floats(rng, rng.integers(1, 6), *features), floats(rng, outputs, *features), floats(rng, outputs)
    y = np.array([[np.vdot(row, column) for column in weights] for row in x])
    return choose(
        rng, Case(ops.InnerProduct(), [x, weights], [y]), Case(ops.InnerProduct(), [x, weights, bias], [y + bias])
    )


def reorg(rng):
    stride, layout, dtype = int(rng.integers(1, 5)), choose(rng, "NCHW", "NHWC"), choose(rng, *DType)
    shape = (*sizes(rng, 2, 1, 5), *(stride * extent for extent in sizes(rng, 2, 1, 4)))
    x = rng.integers(0, 2 if dtype == DType.BOOL else 100, shape).astype(np.float32)
    pair = arranged(
        layout, x.astype(dtype.numpy), onnx_runtime("SpaceToDepth", x, blocksize=stride).astype(dtype.numpy)
    )
    return Case(ops.Reorg(stride, layout), pair[:1], pair[1:])


def data_format_vec_permute(rng):
    letters = list(choose(rng, "NHWC", "NDHWC"))
    src, dst = ("".join(rng.permutation(letters)) for _ in range(2))
    absent, pair, dtype = choose(rng, "", "NC"), choose(rng, (), (2,)), choose(rng, np.int32, np.int64)
    rows = {letter: rng.integers(0, np.iinfo(dtype).max, pair, dtype) for letter in letters if letter not in absent}
    x, y = (np.array([rows[letter] for letter in order if letter in rows]) for order in (src, dst))
    return Case(ops.DataFormatVecPermute(src, dst), [x], [y])


MAKERS = [
    conv, conv2d, depthwise_conv2d, pool2d, global_pool, matmul, arithmetic, activation, clamp, cast, reshape, softmax,
    resize, lrn_by_onnx_runtime, lrn, inner_product, reorg, data_format_vec_permute,
]  # fmt: skip


def assert_agrees(actual, expected, message=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), message
    if expected.dtype == np.float32:
        scale = np.abs(expected).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * scale, err_msg=message)
    else:
        np.testing.assert_array_equal(actual, expected, message)
