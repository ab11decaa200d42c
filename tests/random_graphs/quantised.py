"""Steps on quantised tensors.

Only exact tensors are quantised, and every scale is a power of two. Sums of codes are then exact in float32 too, so
every engine must give the very same codes, however it orders its arithmetic.
"""

import math

import numpy as np
from onnx import TensorProto

from . import steps
from .steps import Unsuitable, axis_of, fixed, number, require_exact, require_filled


def random_codes(maker, shape, dtype):
    limits = np.iinfo(dtype)
    return maker.given(maker.generator().integers(limits.min, limits.max, shape, dtype, endpoint=True))


def coding(maker, scale, dtype=None):
    """The scale and the zero point of a whole tensor."""
    dtype = dtype or maker.pick(np.uint8, np.uint8, np.int8)
    middle = 128 if dtype is np.uint8 else 0
    return number(maker, scale), maker.given(dtype(middle + maker.pick(0, 0, -128, -7, 31)))


def quantise(maker, x, scale, dtype=None):
    """The codes, and then the operands that give them their meaning."""
    operands = coding(maker, scale, dtype)
    return maker.add("QuantizeLinear", x, *operands, exact=True), *operands


def dequantise(maker, *operands, **attributes):
    return maker.add("DequantizeLinear", *operands, exact=True, **attributes)


def weights(maker, shape, columns_axis, depth):
    """Dequantised, and about as large as keeps a product near its other operand."""
    scale = 2.0 ** -round(6 + math.log2(depth) / 2)
    if maker.chance(0.4):
        dtype = maker.pick(np.int8, np.uint8)
        return dequantise(maker, random_codes(maker, shape, dtype), *coding(maker, scale, dtype))
    scales = scale * maker.generator().choice([0.5, 1, 2], shape[columns_axis])
    return dequantise(maker, random_codes(maker, shape, np.int8), maker.given(np.float32(scales)), axis=columns_axis)


def rearrange_codes(maker, x):
    """A step that only selects, between a quantiser and its inverse."""
    require_exact(x)
    codes, *operands = quantise(maker, x, maker.pick(1 / 32, 1 / 8, 1 / 4))
    step = maker.pick(steps.transpose, steps.reshape, steps.cut, steps.gather)
    if maker.chance(0.5):
        return dequantise(maker, step(maker, codes), *operands)
    moved = step(maker, dequantise(maker, codes, *operands))
    return dequantise(maker, maker.add("QuantizeLinear", moved, *operands, exact=True), *operands)


def _matmul(maker, x):
    depth, columns = fixed(x, x.rank - 1), maker.pick(*maker.widths, 50)
    return maker.add("MatMul", x, weights(maker, (depth, columns), 1, depth), multiplications=x.largest * columns)


def _convolve(maker, x):
    settings, channels = steps.window(maker, x), fixed(x, 1)
    groups = maker.pick(1, 1, channels)
    shape = (maker.pick(*maker.widths) if groups == 1 else channels, channels // groups, *settings["kernel_shape"])
    work = x.largest * math.prod(shape) // channels
    filters = weights(maker, shape, 0, math.prod(shape[1:]))
    return maker.add("Conv", x, filters, group=groups, multiplications=work, **settings)


def quantised_layer(maker, x):
    """A product in QDQ form, and often the quantiser of the next."""
    require_exact(x)
    axis_of(maker, x)
    source = dequantise(maker, *quantise(maker, x, maker.pick(1 / 32, 1 / 8)))
    result = (_convolve if x.rank >= 3 and maker.chance(0.7) else _matmul)(maker, source)
    if maker.chance(0.3):
        return result
    result = maker.add("Relu", result) if maker.chance(0.5) else result
    codes, *operands = quantise(maker, result, 1 / 8)
    return dequantise(maker, maker.settle(codes), *operands)


def integer_matmul(maker, x):
    """Both operands are unsigned, since ONNX Runtime's mixed signs saturate on CPUs without VNNI."""
    require_exact(x)
    axis_of(maker, x)
    shape = fixed(x, x.rank - 1), maker.pick(*maker.widths)
    codes, _, zero = quantise(maker, x, 1 / 8, np.uint8)
    right = random_codes(maker, shape, np.uint8), zero, coding(maker, 1, np.uint8)[1]
    sums = maker.add("MatMulInteger", codes, *right, multiplications=x.largest * shape[1])
    return maker.add("Mul", maker.add("Cast", sums, to=TensorProto.FLOAT), number(maker, 0.002))


def weights_in_blocks(maker, x):
    require_filled(x)
    axis_of(maker, x)
    depth, columns, block = fixed(x, x.rank - 1), maker.pick(*maker.widths, 130, 160), maker.pick(16, 32, 32, 64)
    if maker.chance(0.5):  # Only matrices of some size get a kernel that rounds its activations.
        wider = maker.pick(128, 160, 200)
        x = maker.add("MatMul", x, maker.operand((depth, wider), depth**-0.5), multiplications=x.largest * wider)
        depth = wider
    if depth > 4096:
        raise Unsuitable("too large")
    blocks = math.ceil(depth / block)
    operands = [
        random_codes(maker, (columns, blocks, block // 2), np.uint8),
        maker.given(np.float32(maker.generator().uniform(-0.3, 0.3, columns * blocks) * depth**-0.5)),
        random_codes(maker, columns * math.ceil(blocks / 2), np.uint8) if maker.chance(0.5) else None,
    ]
    settings = {"K": depth, "N": columns, "bits": 4, "block_size": block, "domain": "com.microsoft"}
    return maker.add("MatMulNBits", x, *operands, multiplications=x.largest * columns, **settings)


STEPS = (rearrange_codes, *(quantised_layer,) * 3, integer_matmul, weights_in_blocks)
