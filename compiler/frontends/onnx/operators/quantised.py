"""Quantised operators: ONNX's own, and those of `com.microsoft` that ONNX Runtime's quantisers write."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.composites.quantised import (
    check_scale,
    check_scales,
    one_number,
    per_column,
    per_row,
    requantised,
)
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, shape_text, static

from ..call import Call, Translation
from ..refusals import Unsupported
from ..tensors import element_type
from ..vendor import VendorOperator
from . import elementwise, layers, reductions

INT8_ACCURACY = 4
"""The `accuracy_level` at which MatMulNBits may round its activations to 8 bits."""


def _checked(operator: Operator, *operands: Term) -> Term:
    check_scales(operator, [operand.value for operand in operands], operands[0].value.is_constant)
    return operands[0].apply(operator, *operands[1:])


def _parameters(call: Call) -> list[Term]:
    """The operands. Exporters may compute scales and zero points from constants, so those are worked out."""
    return [call.x, *map(call.folded, call.operands[1:])]


def _zero(call: Call, name: str, dtype: DType) -> Term:
    given = call.operand(name)
    return call.term(0, dtype) if given is None else call.folded(given)


def _scale(call: Call, name: str) -> Term:
    scale = call.folded(_given(call, name))
    require(scale.dtype.is_float, f"{name} must be floating-point, not {scale.dtype}")
    check_scale(scale.value, name)
    return scale


def _given(call: Call, name: str) -> Term:
    operand = call.operand(name)
    assert operand is not None
    return operand


# ONNX's own operators


def _linear(kind: type[ops.QuantizeLinear | ops.DequantizeLinear], call: Call) -> Term:
    x, scale, *zero = _parameters(call)
    if call["precision"]:
        scale = call.folded(scale.cast(element_type(call["precision"])))
    to = element_type(call["output_dtype"]) if call["output_dtype"] else None
    return _checked(kind(1 if call["axis"] is None else call["axis"], call["block_size"] or 0, to), x, scale, *zero)


def _dynamic(x: Term) -> list[Term]:
    return [Term(x.builder, result) for result in x.builder.add_all(ops.DynamicQuantizeLinear(), x.value)]


def _as_matrices(left: Term, right: Term, multiply: Callable[[Term, Term], Term]) -> Term:
    """As in NumPy, a vector stands for one row or one column."""
    require(left.rank and right.rank, "cannot multiply a scalar")
    rows = left.reshape((1, *left.shape)) if left.rank == 1 else left
    columns = right.reshape((*right.shape, 1)) if right.rank == 1 else right
    return multiply(rows, columns).squeeze(axis for axis, side in ((-2, left), (-1, right)) if side.rank == 1)


def _matmul_integer(call: Call) -> Term:
    left, right = call.operands[:2]
    zeros = _zero(call, "a_zero_point", left.dtype), _zero(call, "b_zero_point", right.dtype)
    return _as_matrices(left, right, lambda a, b: a.apply(ops.MatMulInteger(), b, *zeros))


def _qlinear_matmul(call: Call) -> Term:
    left, scale, zero, right, *others = _parameters(call)
    return _as_matrices(left, right, lambda a, b: _checked(ops.QLinearMatMul(), a, scale, zero, b, *others))


def _window_settings(call: Call) -> tuple[Any, ...]:
    """These operators call their weights `w`, and Conv calls them `W`."""
    window = layers._window(replace(call, positions={"W": call.positions["w"]}))
    pads = window.before + window.after
    if call["auto_pad"].startswith("SAME"):
        # The padding holds the zero point, so it has to be the operator's own, and its widths fixed.
        axes = zip(static(call.x.shape[2:], "the source's spatial shape"), window.span, window.stride, strict=True)
        totals = [max(span - ((extent - 1) % step + 1), 0) for extent, span, step in axes]
        before = [(total + (call["auto_pad"] == "SAME_LOWER")) // 2 for total in totals]
        pads = (*before, *(total - start for total, start in zip(totals, before, strict=True)))
    return window.stride, pads, window.dilation, call["group"]


def _conv_integer(call: Call) -> Term:
    x, weights = call.operands[:2]
    zeros = _zero(call, "x_zero_point", x.dtype), _zero(call, "w_zero_point", weights.dtype)
    return x.apply(ops.ConvInteger(*_window_settings(call)), weights, *zeros)


TRANSLATIONS: dict[str, Translation] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": partial(_linear, ops.DequantizeLinear),
    "DynamicQuantizeLinear": lambda call: _dynamic(call.x),
    "MatMulInteger": _matmul_integer,
    "QLinearConv": lambda call: _checked(ops.QLinearConv(*_window_settings(call)), *_parameters(call)),
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": partial(_linear, ops.QuantizeLinear),
}


# Products of com.microsoft


def _scaled_product(call: Call, left: Term, scale: Term, zero: Term) -> Term:
    right = _given(call, "B")

    def multiply(a: Term, b: Term) -> Term:
        sums = a.apply(ops.MatMulInteger(), b, zero, _zero(call, "b_zero_point", b.dtype))
        factors = per_row(scale, a.shape, "a_scale").widened()
        return sums.cast(DType.F32) * (factors * per_column(_scale(call, "b_scale"), b.shape, "b_scale").widened())

    return _with_bias(_as_matrices(left, right, multiply), call.operand("bias")).cast(scale.dtype)


def _with_bias(product: Term, bias: Term | None) -> Term:
    if bias is None:
        return product
    require(bias.shape == product.shape[-1:], f"the bias must be {shape_text(product.shape[-1:])}")
    return product + bias.cast(product.dtype)


def _matmul_integer_to_float(call: Call) -> Term:
    return _scaled_product(call, call.x, _scale(call, "a_scale"), _zero(call, "a_zero_point", call.x.dtype))


def _gemm(call: Call) -> Term:
    left, right = call.x, _given(call, "B")
    require(left.rank == right.rank == 2, "A and B must be matrices")
    left = layers.swap_last_axes(left) if call["transA"] else left
    right = layers.swap_last_axes(right) if call["transB"] else right
    zeros = _zero(call, "a_zero_point", left.dtype), _zero(call, "b_zero_point", right.dtype)
    sums = left.apply(ops.MatMulInteger(), right, *zeros)
    if addend := call.operand("C"):
        shape, sums = sums.shape, sums + addend
        require(sums.shape == shape, "C must broadcast to the product's shape")
    scale = one_number(_scale(call, "a_scale"), "a_scale") * call["alpha"]
    scale *= per_column(_scale(call, "b_scale"), right.shape, "b_scale")
    if call.operand("y_scale") is None:
        return sums.cast(DType.F32).apply(ops.Mul(), scale)
    zero = one_number(_zero(call, "y_zero_point", left.dtype), "y_zero_point")
    return requantised(sums, scale, one_number(_scale(call, "y_scale"), "y_scale"), zero)


# Weights in blocks


def _unpacked(packed: Term, bits: int, axis: int, count: index.Dimension) -> Term:
    """The first `count` codes along an axis of bytes. A byte's lowest bits hold its first code."""
    require(packed.dtype == DType.U8, f"packed codes must be u8, not {packed.dtype}")
    if bits < 8:
        outer, inner = packed.shape[: axis + 1], packed.shape[axis + 1 :]
        shifts = np.arange(0, 8, bits).reshape(-1, *(1,) * len(inner))
        codes = packed.reshape((*outer, 1, *inner)).apply(ops.ShiftRight(), shifts)
        codes = codes if bits == 4 else codes & codes.like((1 << bits) - 1)
        packed = codes.cast(DType.U4).reshape(replace_at(packed.shape, axis, outer[-1] * len(shifts)))
    return packed.slice(axis, 0, count)


def _bits_and_block(call: Call) -> tuple[int, int]:
    if call["bits"] not in (2, 4, 8):
        raise Unsupported(f"codes of {call['bits']} bits are not supported; use 2, 4 or 8")
    require(call["block_size"] > 0 and call["block_size"] * call["bits"] % 8 == 0, "a block must fill whole bytes")
    return call["bits"], call["block_size"]


def _filled(term: Term, shape: Sequence[int], name: str) -> Term:
    """Older files keep these tensors flat."""
    require(
        term.value.type.elements == index.product(shape),
        f"{name} must be {shape_text(shape)}, but is {shape_text(term.shape)}",
    )
    return term.reshape(shape)


def _in_blocks(codes: Term, scales: Term, zeros: Term, axis: int, size: int) -> Term:
    return codes.apply(ops.DequantizeLinear(axis, size), scales, zeros)


def _matmul_n_bits(call: Call) -> Term:
    (bits, size), depth, columns = _bits_and_block(call), call["K"], call["N"]
    if call["weight_prepacked"]:
        raise Unsupported("weights that are packed for a GPU are not supported; quantise the model for a CPU")
    require(min(depth, columns) > 0, "K and N must be positive")
    blocks = index.ceiling_divide(depth, size)
    packed = _filled(_given(call, "B"), (columns, blocks * size * bits // 8), "B")
    codes = _unpacked(packed, bits, 1, depth).transpose((1, 0))
    check_scale(_given(call, "scales").value, "scales", any_sign=True)
    scales = _filled(_given(call, "scales"), (columns, blocks), "scales").transpose((1, 0))
    zeros, shifts = call.term(1 << bits - 1, codes.dtype), None
    if (given := call.operand("zero_points")) and given.dtype.is_float:
        zeros, shifts = zeros.like(0), _filled(given, (columns, blocks), "zero_points").transpose((1, 0))
    elif given:
        given = _filled(given, (columns, index.ceiling_divide(blocks * bits, 8)), "zero_points")
        zeros = _unpacked(given, bits, 1, blocks).transpose((1, 0))
    if groups := call.operand("g_idx"):
        # Each step of the depth names its block, so each gets a scale of its own.
        chosen, size = groups.reshape((-1,)).slice(0, 0, depth), 1
        scales, zeros = (part.apply(ops.Gather(), chosen) if part.rank else part for part in (scales, zeros))
        shifts = shifts and shifts.apply(ops.Gather(), chosen)
    weights = _in_blocks(codes, scales, zeros, 0, size)
    operator = ops.MatMul(activation_bits=8 if call["accuracy_level"] == INT8_ACCURACY else None)

    def multiply(rows: Term, matrix: Term) -> Term:
        product = rows.apply(operator, matrix)
        if shifts is None:
            return product
        # A zero point between two codes moves all of its block alike, so it meets only the block's sum.
        none, count = (0,) * rows.rank, shifts.shape[0]
        padded = rows.apply(ops.Pad(none, replace_at(none, -1, count * size - depth)))
        sums = padded.reshape((*rows.shape[:-1], count, size)).reduce("sum", [-1]).squeeze([-1])
        return product - sums.apply(ops.MatMul(), shifts * scales)

    return _with_bias(_as_matrices(call.x, weights, multiply), call.operand("bias"))


def _gather_blocks(call: Call) -> Term:
    codes, scales, zeros = call.x, _given(call, "scales"), call.operand("zero_points")
    (bits, size), axis = _bits_and_block(call), normalise_axis(call["quantize_axis"], codes.rank)
    require(scales.rank == codes.rank, "the scales need the rank of the data")
    check_scale(scales.value, "scales", any_sign=True)
    if codes.dtype == DType.U8:
        last = codes.rank - 1
        require(bits == 8 or axis == last, "codes that share bytes must be quantised along the last axis")
        codes = _unpacked(codes, bits, last, codes.shape[last] * (8 // bits))
        zeros = _unpacked(zeros, bits, last, scales.shape[last]) if zeros else codes.like(1 << bits - 1)
    table = _in_blocks(codes, scales, zeros or codes.like(0), axis, size)
    return table.apply(ops.Gather(call["gather_axis"]), _given(call, "indices"))


# The QLinear family: a float operator between dequantising and quantising


def _dequantised(call: Call, position: int) -> Term:
    """The operand at a position, which its scale and zero point follow."""
    codes, scale = (*call.values, None)[position : position + 2]
    require(codes and scale, f"input {position} needs a scale")
    assert codes and scale
    source = Term(call.builder, codes)
    return source.apply(ops.DequantizeLinear(), *_per_tensor(call, position + 1, source.dtype))


def _per_tensor(call: Call, position: int, dtype: DType) -> tuple[Term, Term]:
    """The scale at a position, and the zero point after it."""
    names = {place: name for name, place in call.positions.items()}
    name, zero_name = (names.get(place, f"input {place}") for place in (position, position + 1))
    named = replace(call, positions={name: position, zero_name: position + 1})
    return one_number(_scale(named, name), name), one_number(_zero(named, zero_name, dtype), zero_name)


def _around(translation: Translation, *positions: int) -> Translation:
    """A float operator's translation on the operands at these positions. The result's scale follows the last."""

    def translate(call: Call) -> Term:
        codes = call.values[positions[-1]]
        assert codes is not None
        operands = [*call.values[: positions[0]], *(_dequantised(call, position).value for position in positions)]
        result = _first(translation(replace(call, values=operands, positions={})))
        return result.apply(ops.QuantizeLinear(), *_per_tensor(call, positions[-1] + 3, codes.dtype))

    return translate


def _first(results: Term | Sequence[Term | None]) -> Term:
    first = results if isinstance(results, Term) else results[0]
    assert first is not None
    return first


def _pool(name: str, call: Call) -> Term:
    first = (0, call.x.rank - 1, *range(1, call.x.rank - 1)) if call["channels_last"] else tuple(range(call.x.rank))
    pooled = _first(layers.TRANSLATIONS[name](replace(call, values=[call.x.transpose(first).value])))
    return pooled.transpose(map(first.index, range(pooled.rank)))


def _mean(call: Call) -> Term:
    axes = tuple(call["axes"] or range(call.x.rank))
    return call.x.mean(axes) if call["keepdims"] else call.x.mean(axes).squeeze(axes)


def _softmax(call: Call) -> Term | Sequence[Term | None]:
    return reductions.TRANSLATIONS["Softmax"](replace(call, version=call["opset"]))


def _concat(call: Call) -> Term:
    require(len(call.values) % 3 == 2, "each tensor needs a scale and a zero point")
    first, *others = (_dequantised(call, position) for position in range(2, len(call.values), 3))
    return first.apply(ops.Concat(call["axis"]), *others).apply(ops.QuantizeLinear(), *_per_tensor(call, 0, DType.U8))


def _microsoft(name: str, translate: Translation, inputs: str, **attributes: Any) -> VendorOperator:
    return VendorOperator("com.microsoft", name, translate, inputs.split(), attributes)


_UNARY = "X X_scale [X_zero_point] Y_scale [Y_zero_point]"
_BINARY = "A A_scale [A_zero_point] B B_scale [B_zero_point] C_scale [C_zero_point]"
_FLOAT = elementwise.TRANSLATIONS

VENDOR_OPERATORS = (
    _microsoft("QuantizeLinear", TRANSLATIONS["QuantizeLinear"], "x y_scale [y_zero_point]", axis=1),
    _microsoft("DequantizeLinear", TRANSLATIONS["DequantizeLinear"], "x x_scale [x_zero_point]", axis=1),
    _microsoft(
        "DynamicQuantizeMatMul",
        lambda call: _scaled_product(call, *_dynamic(call.x)),
        "A B b_scale [b_zero_point] [bias]",
    ),
    _microsoft(
        "MatMulIntegerToFloat", _matmul_integer_to_float, "A B a_scale b_scale [a_zero_point] [b_zero_point] [bias]"
    ),
    _microsoft(
        "QGemm",
        _gemm,
        "A a_scale a_zero_point B b_scale [b_zero_point] [C] [y_scale] [y_zero_point]",
        alpha=1.0,
        transA=0,
        transB=0,
    ),
    _microsoft(
        "MatMulNBits",
        _matmul_n_bits,
        "A B scales [zero_points] [g_idx] [bias]",
        K=int,
        N=int,
        bits=4,
        block_size=int,
        accuracy_level=0,
        weight_prepacked=0,
    ),
    _microsoft(
        "GatherBlockQuantized",
        _gather_blocks,
        "data indices scales [zero_points]",
        bits=4,
        block_size=128,
        gather_axis=0,
        quantize_axis=1,
    ),
    _microsoft("QLinearAdd", _around(_FLOAT["Add"], 0, 3), _BINARY),
    _microsoft("QLinearMul", _around(_FLOAT["Mul"], 0, 3), _BINARY),
    _microsoft("QLinearSigmoid", _around(_FLOAT["Sigmoid"], 0), _UNARY),
    _microsoft("QLinearLeakyRelu", _around(_FLOAT["LeakyRelu"], 0), _UNARY, alpha=0.01),
    _microsoft("QLinearSoftmax", _around(_softmax, 0), _UNARY, axis=-1, opset=int),
    _microsoft("QLinearReduceMean", _around(_mean, 0), _UNARY, axes=tuple, keepdims=int),
    _microsoft("QLinearGlobalAveragePool", _around(partial(_pool, "GlobalAveragePool"), 0), _UNARY, channels_last=0),
    _microsoft(
        "QLinearAveragePool",
        _around(partial(_pool, "AveragePool"), 0),
        _UNARY,
        auto_pad="NOTSET",
        ceil_mode=0,
        channels_last=0,
        count_include_pad=0,
        kernel_shape=tuple,
        pads=None,
        strides=None,
    ),
    _microsoft(
        "QLinearWhere",
        _around(_FLOAT["Where"], 1, 4),
        "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point",
    ),
    _microsoft("QLinearConcat", _concat, "Y_scale Y_zero_point inputs...", axis=int),
)
