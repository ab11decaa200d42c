"""The ways in which a random graph grows. Each takes the maker and a tensor, and gives a new tensor."""

import math

import numpy as np
from onnx import TensorProto

from sketchfuse.ir import index

EXTENTS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33)
WIDE = (16, 24, 32, 40, 64, 67, 96)
"""Enough channels for the schedules that only large layers get."""
END = 2**63 - 1


class Unsuitable(Exception):
    """The step cannot be applied to this tensor."""


def axis_of(maker, x):
    if not x.rank:
        raise Unsuitable("needs an axis")
    return maker.pick(x.rank - 1, maker.random.randrange(x.rank))


def fixed(x, axis):
    if axis >= x.rank or not isinstance(x.shape[axis], int) or not x.shape[axis]:
        raise Unsuitable("needs a fixed axis")
    return x.shape[axis]


def require_filled(x):
    """Engines disagree on what most operators make of nothing."""
    if any(array.size == 0 for array in x.arrays):
        raise Unsuitable("needs elements")


def require_exact(x):
    require_filled(x)
    if not x.exact or x.largest > 50_000:
        raise Unsuitable("needs values that no rounding can reorder")


def number(maker, value):
    return maker.given(np.float32(value))


def partner(maker, x):
    """Something that broadcasts with `x`: a shared tensor, a smaller operand, or one that enlarges it."""
    shared = [tensor for tensor in maker.tensors if tensor.shape == x.shape]
    if shared and maker.chance(0.5):
        return maker.pick(*shared)
    shape = [maker.pick(1, 1, 3) if extent == 1 else maker.pick(1, extent) for extent in x.shape]
    return maker.operand(shape[maker.pick(0, 0, 1, 2) :])


def unary(maker, x):
    kind = maker.random.randrange(10)
    if kind < 4:
        return maker.add(maker.pick("Relu", "Relu", "Neg", "Abs"), x, exact=True)
    if kind == 4:
        return maker.add("Clip", x, number(maker, -0.5), maker.pick(None, number(maker, 6)), exact=True)
    if kind == 5:
        positive = maker.add("Add", maker.add("Abs", x), number(maker, 0.5))
        return maker.add(maker.pick("Sqrt", "Log", "Reciprocal"), positive)
    return maker.add(maker.pick("Sigmoid", "Tanh", "Gelu", "Erf", "HardSwish", "LeakyRelu", "Elu", "Softsign"), x)


def binary(maker, x):
    operator = maker.pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min")
    return maker.add(operator, *maker.random.sample([x, partner(maker, x)], 2), exact=operator in ("Max", "Min"))


def discrete(maker, x):
    require_filled(x)
    if not x.exact:
        raise Unsuitable("needs an exact tensor")
    kind = maker.pick("where", "position", "integer", "float")
    if kind == "where":
        condition = maker.add(maker.pick("Less", "Equal"), x, maker.operand(x.shape[1:]))
        return maker.add("Where", condition, partner(maker, x), x)
    if kind == "position":
        settings = {"axis": axis_of(maker, x), "keepdims": maker.pick(0, 1), "select_last_index": maker.pick(0, 1)}
        other = maker.add(maker.pick("ArgMax", "ArgMin"), x, **settings)
    elif kind == "integer":
        to, dtype = maker.pick((TensorProto.INT32, np.int32), (TensorProto.INT64, np.int64))
        other = maker.add("Cast", maker.add("Mul", x, number(maker, 8)), to=to)
        other = maker.add(maker.pick("Div", "Mod", "BitwiseXor"), other, maker.given(dtype(-3)))
    else:
        other = maker.add("Cast", x, to=maker.pick(TensorProto.FLOAT16, TensorProto.DOUBLE))
    return maker.add("Cast", transpose(maker, other) if maker.chance(0.5) else other, to=TensorProto.FLOAT)


def positions(maker, x):
    """Each element's place along an axis, or the length of that axis, as data."""
    axis = axis_of(maker, x)
    numbers = maker.add("Gather", maker.add("Shape", x), maker.given(np.int64(axis)))
    if maker.chance(0.7):
        numbers = maker.add("Range", maker.given(np.int64(0)), numbers, maker.given(np.int64(1)))
        numbers = maker.add("Reshape", numbers, maker.integers(-1, *[1] * (x.rank - axis - 1)))
    scaled = maker.add("Mul", maker.add("Cast", numbers, to=TensorProto.FLOAT), maker.operand((), 0.1))
    return maker.add(maker.pick("Add", "Mul"), x, scaled)


def transpose(maker, x):
    axis_of(maker, x)
    return maker.add("Transpose", x, perm=maker.random.sample(range(x.rank), x.rank), exact=True)


def reshape(maker, x):
    """With a shape that is computed in the graph, as exporters write it."""
    require_filled(x)
    start = axis_of(maker, x)
    merged = index.product(x.shape[start : start + 2])
    part = maker.pick(*(part for part in (1, 2, 3, 4, 8, 11) if merged % part == 0))
    middle = maker.integers(*maker.pick((-1,), (part, -1), (-1, part)))
    shape = maker.add(
        "Concat", maker.add("Shape", x, end=start), middle, maker.add("Shape", x, start=start + 2), axis=0
    )
    return maker.add("Reshape", x, shape, exact=True)


def shuffle(maker, x):
    """Several rounds of splitting an axis, turning it and joining it again."""
    require_filled(x)
    axis = axis_of(maker, x)
    extent, whole = fixed(x, axis), maker.add("Shape", x)
    order = [*range(axis), axis + 1, axis, *range(axis + 2, x.rank + 1)]
    for _ in range(maker.pick(1, 2, 6)):
        groups = maker.pick(*(count for count in range(1, 12) if extent % count == 0))
        parts = maker.add("Shape", x, end=axis), maker.integers(groups, -1), maker.add("Shape", x, start=axis + 1)
        grouped = maker.add("Reshape", x, maker.add("Concat", *parts, axis=0))
        x = maker.add("Reshape", maker.add("Transpose", grouped, perm=order), whole)
        x = maker.add("Add", x, number(maker, 1)) if maker.chance(0.5) else x
    return x


def cut(maker, x):
    axis, step = axis_of(maker, x), maker.pick(1, 1, 1, 2, 2, 3, -1, -2)
    if maker.chance(0.2):
        return maker.pick(*maker.add_all("Split", x, axis=axis, num_outputs=2, results=2, exact=True))
    start, end = maker.pick(0, 0, 1, 2, -3), maker.pick(END, END, -1, 5)
    if step < 0:
        start, end = -1 - start, -END if end == END else -1 - end
    return maker.add("Slice", x, *map(maker.integers, (start, end, axis, step)), exact=True)


def concat(maker, x):
    axis = axis_of(maker, x)

    def others(tensor):
        return tensor.rank, tensor.shape[:axis], tensor.shape[axis + 1 :]

    matching = [tensor for tensor in maker.tensors if others(tensor) == others(x)]
    operands = [x, *maker.random.choices(matching, k=maker.pick(1, 2))]
    return maker.add("Concat", *maker.random.sample(operands, len(operands)), axis=axis, exact=True)


def pad(maker, x):
    require_filled(x)
    axis_of(maker, x)
    mode = maker.pick("constant", "constant", "reflect", "edge", "wrap")
    # ONNX Runtime reflects and wraps only once.
    most = [
        2 if mode in ("constant", "edge") else min(array.shape[axis] for array in x.arrays) - 1
        for axis in range(x.rank)
    ]
    pads = maker.integers(*(min(maker.pick(0, 0, 1, 2), limit) for limit in most * 2))
    fill = maker.operand(()) if mode == "constant" and maker.chance(0.5) else None
    return maker.add("Pad", x, pads, fill, mode=mode, exact=True)


def gather(maker, x):
    require_filled(x)
    axis, whole = axis_of(maker, x), maker.chance(0.5)
    extent = min(array.shape[axis] for array in x.arrays)
    shape = maker.pick((), (3,), (2, 5)) if whole else [fixed(x, other) for other in range(x.rank)]
    places = np.asarray(maker.generator().integers(-extent, extent, shape), maker.pick(np.int32, np.int64))
    places = maker.given(places, as_input=maker.chance(0.5))
    return maker.add("Gather" if whole else "GatherElements", x, places, axis=axis, exact=True)


def reduce(maker, x):
    axes = maker.integers(*{axis_of(maker, x) for _ in range(maker.pick(1, 1, 2, 3))})
    kind = maker.pick("Sum", "Sum", "Mean", "Mean", "Max", "Min", "L2", "SumSquare")
    if kind != "Sum":
        require_filled(x)
    if maker.chance(0.3):
        return maker.add("Sub", x, maker.add(f"Reduce{kind}", x, axes))
    return maker.add(f"Reduce{kind}", x, axes, keepdims=maker.pick(0, 1), exact=kind in ("Max", "Min"))


def along_rows(maker, x):
    require_filled(x)
    axis, kind = axis_of(maker, x), maker.pick("softmax", "softmax", "scan", "layer", "instance", "batch")
    if kind == "softmax":
        return maker.add(maker.pick("Softmax", "LogSoftmax"), x, axis=axis)
    if kind == "scan":
        return maker.add("CumSum", x, maker.given(np.int64(axis)), exclusive=maker.pick(0, 1), reverse=maker.pick(0, 1))
    if kind == "layer":
        return maker.add("LayerNormalization", x, maker.operand(x.shape[axis:]), axis=axis, epsilon=0.01)
    gain, shift, mean = (maker.operand((fixed(x, 1),)) for _ in range(3))
    if kind == "instance":
        return maker.add("InstanceNormalization", x, gain, shift, epsilon=0.01)
    variance = maker.given(maker.generator().uniform(0.1, 4, mean.shape).astype(np.float32))
    return maker.add("BatchNormalization", x, gain, shift, mean, variance)


def matmul(maker, x):
    require_filled(x)
    axis_of(maker, x)
    depth, columns = x.shape[-1], maker.pick(*maker.widths, 50)
    scale, work = index.largest(depth) ** -0.5, x.largest * columns
    batch = maker.pick((), (), x.shape[:-2])
    if x.rank >= 2 and maker.chance(0.2):
        left = maker.operand((*batch, columns, x.shape[-2]), index.largest(x.shape[-2]) ** -0.5)
        return maker.add("MatMul", left, x, multiplications=work)
    if x.rank == 2 and maker.chance(0.3):
        operands = maker.operand((columns, depth), scale), maker.operand((columns,))
        return maker.add("Gemm", x, *operands, transB=1, alpha=maker.pick(1.0, 0.5), multiplications=work)
    return maker.add("MatMul", x, maker.operand((*batch, depth, columns), scale), multiplications=work)


def attend(maker, x):
    require_filled(x)
    if x.rank < 2 or x.largest * index.largest(x.shape[-2]) > 64 * maker.most_elements:
        raise Unsuitable("needs a few rows")
    if x.largest // x.arrays[-1].shape[-1] * index.largest(x.shape[-2]) > maker.most_elements:
        raise Unsuitable("too large")
    keys, values = (maker.pick(x, *(tensor for tensor in maker.tensors if tensor.shape == x.shape)) for _ in "kv")
    turned = maker.add("Transpose", keys, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = maker.add("Mul", maker.add("MatMul", x, turned), maker.operand((), 1 / index.largest(x.shape[-1])))
    if maker.chance(0.3):
        scores = maker.add("Add", scores, partner(maker, scores))
    return maker.add("MatMul", maker.add("Softmax", scores), values) if maker.chance(0.8) else scores


def window(maker, x):
    require_filled(x)
    if not 3 <= x.rank <= 5:
        raise Unsuitable("needs one to three spatial axes")
    fixed(x, 1)
    space = [min(array.shape[axis] for array in x.arrays) for axis in range(2, x.rank)]
    if maker.chance(0.5):
        size, stride = maker.pick(1, 3), maker.pick(1, 1, 2)
        sizes, strides, dilations = [size] * len(space), [stride] * len(space), [1] * len(space)
        pads = [size // 2] * 2 * len(space)
    else:
        sizes = [maker.pick(1, 2, 3, 5) for _ in space]
        strides, dilations = ([maker.pick(1, 1, most) for _ in space] for most in (maker.pick(2, 3), 2))
        pads = [maker.random.randrange(size) for size in sizes * 2]
    for axis, extent in enumerate(space):
        if (sizes[axis] - 1) * dilations[axis] >= extent + sum(pads[axis :: len(space)]):
            raise Unsuitable("the window does not fit")
    return {"kernel_shape": sizes, "strides": strides, "pads": pads, "dilations": dilations}


def convolve(maker, x):
    settings, channels = window(maker, x), fixed(x, 1)
    groups = maker.pick(1, 1, channels, maker.pick(*(count for count in range(1, 9) if channels % count == 0)))
    columns, sizes = maker.pick(*maker.widths) if groups == 1 else maker.pick(1, 1, 2, 5), settings["kernel_shape"]
    scale, work = (channels // groups * math.prod(sizes)) ** -0.5, x.largest * columns * math.prod(sizes)
    bias = maker.operand((groups * columns,)) if maker.chance(0.5) else None
    if maker.chance(0.15):
        operator, weights = "ConvTranspose", maker.operand((channels, columns, *sizes), scale)
    else:
        operator, weights = "Conv", maker.operand((groups * columns, channels // groups, *sizes), scale)
    return maker.add(operator, x, weights, bias, group=groups, multiplications=work, **settings)


def pool(maker, x):
    settings, kind = window(maker, x), maker.pick("max", "max", "average", "global", "lrn", "resize")
    if kind == "global":
        return maker.add(maker.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    if kind == "lrn":
        return maker.add("LRN", x, size=3, alpha=0.5)
    if kind == "resize":
        scales = maker.given(np.float32([1, 1, *[maker.pick(2, 2, 1.5, 0.5)] * (x.rank - 2)]))
        return maker.add("Resize", x, None, scales, mode=maker.pick("nearest", "linear"))
    del settings["dilations"]
    if kind == "max":
        return maker.add("MaxPool", x, ceil_mode=maker.pick(0, 1), exact=True, **settings)
    return maker.add("AveragePool", x, count_include_pad=maker.pick(0, 1), **settings)


STEPS = (*(unary, binary, convolve) * 3, *(matmul, concat, pool, reduce, along_rows, cut) * 2)
STEPS += (discrete, positions, transpose, reshape, shuffle, pad, gather, attend)
