"""Quantised operators: ONNX's own, and the integer products of `com.microsoft`."""

from functools import partial
from typing import Any

from sketchfuse.ir import ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.quantised import (
    check_scale,
    check_scales,
    one_number,
    per_column,
    per_row,
    requantised,
)
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, shape_text, static

from ..call import Call, Translation
from ..tensors import element_type
from ..vendor import microsoft_operator
from . import layers


def _checked(operator: Operator, *operands: Term) -> Term:
    check_scales(operator, [operand.value for operand in operands], operands[0].value.is_constant)
    return operands[0].apply(operator, *operands[1:])


def _parameters(call: Call) -> list[Term]:
    """The operands. Exporters may compute scales and zero points from constants, so those are worked out."""
    return [call.x, *map(call.folded, call.operands[1:])]


def zero_point_of(call: Call, name: str, dtype: DType) -> Term:
    given = call.operand(name)
    return call.term(0, dtype) if given is None else call.folded(given)


def scale_of(call: Call, name: str) -> Term:
    scale = call.folded(call.required(name))
    require(scale.dtype.is_float, f"{name} must be floating-point, not {scale.dtype}")
    check_scale(scale.value, name)
    return scale


def _linear(kind: type[ops.QuantizeLinear | ops.DequantizeLinear], call: Call) -> Term:
    x, scale, *zero = _parameters(call)
    if call["precision"]:
        scale = call.folded(scale.cast(element_type(call["precision"])))
    to = element_type(call["output_dtype"]) if call["output_dtype"] else None
    return _checked(kind(1 if call["axis"] is None else call["axis"], call["block_size"] or 0, to), x, scale, *zero)


def _dynamic(x: Term) -> list[Term]:
    return [Term(x.builder, result) for result in x.builder.add_all(ops.DynamicQuantizeLinear(), x.value)]


def _matmul_integer(call: Call) -> Term:
    left, right = call.operands[:2]
    zeros = zero_point_of(call, "a_zero_point", left.dtype), zero_point_of(call, "b_zero_point", right.dtype)
    return layers.as_matrices(left, right, lambda a, b: a.apply(ops.MatMulInteger(), b, *zeros))


def _qlinear_matmul(call: Call) -> Term:
    left, scale, zero, right, *others = _parameters(call)
    return layers.as_matrices(left, right, lambda a, b: _checked(ops.QLinearMatMul(), a, scale, zero, b, *others))


def _window_settings(call: Call) -> tuple[Any, ...]:
    """The stride, padding, dilation and groups of a convolution."""
    window = layers.window_of(call, call.required("w"))
    pads = window.before + window.after
    if call["auto_pad"].startswith("SAME"):
        # The padding holds the zero point, so it has to be the operator's own, and its widths fixed.
        pads = static(layers.same_padding(call, static(call.x.shape[2:], "the source's spatial shape"), window))
    return window.stride, pads, window.dilation, call["group"]


def _conv_integer(call: Call) -> Term:
    x, weights = call.operands[:2]
    zeros = zero_point_of(call, "x_zero_point", x.dtype), zero_point_of(call, "w_zero_point", weights.dtype)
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
    right = call.required("B")

    def multiply(a: Term, b: Term) -> Term:
        sums = a.apply(ops.MatMulInteger(), b, zero, zero_point_of(call, "b_zero_point", b.dtype))
        factors = per_row(scale, a.shape, "a_scale").widened()
        return sums.cast(DType.F32) * (factors * per_column(scale_of(call, "b_scale"), b.shape, "b_scale").widened())

    return with_bias(layers.as_matrices(left, right, multiply), call.operand("bias")).cast(scale.dtype)


def with_bias(product: Term, bias: Term | None) -> Term:
    if bias is None:
        return product
    require(bias.shape == product.shape[-1:], f"the bias must be {shape_text(product.shape[-1:])}")
    return product + bias.cast(product.dtype)


def _matmul_integer_to_float(call: Call) -> Term:
    return _scaled_product(call, call.x, scale_of(call, "a_scale"), zero_point_of(call, "a_zero_point", call.x.dtype))


def _gemm(call: Call) -> Term:
    left, right = call.x, call.required("B")
    require(left.rank == right.rank == 2, "A and B must be matrices")
    left = layers.swap_last_axes(left) if call["transA"] else left
    right = layers.swap_last_axes(right) if call["transB"] else right
    zeros = zero_point_of(call, "a_zero_point", left.dtype), zero_point_of(call, "b_zero_point", right.dtype)
    sums = left.apply(ops.MatMulInteger(), right, *zeros)
    if addend := call.operand("C"):
        shape, sums = sums.shape, sums + addend
        require(sums.shape == shape, "C must broadcast to the product's shape")
    scale = one_number(scale_of(call, "a_scale"), "a_scale") * call["alpha"]
    scale *= per_column(scale_of(call, "b_scale"), right.shape, "b_scale")
    if call.operand("y_scale") is None:
        return sums.cast(DType.F32).apply(ops.Mul(), scale)
    zero = one_number(zero_point_of(call, "y_zero_point", left.dtype), "y_zero_point")
    return requantised(sums, scale, one_number(scale_of(call, "y_scale"), "y_scale"), zero)


VENDOR_OPERATORS = (
    microsoft_operator("QuantizeLinear", TRANSLATIONS["QuantizeLinear"], "x y_scale [y_zero_point]", axis=1),
    microsoft_operator("DequantizeLinear", TRANSLATIONS["DequantizeLinear"], "x x_scale [x_zero_point]", axis=1),
    microsoft_operator(
        "DynamicQuantizeMatMul",
        lambda call: _scaled_product(call, *_dynamic(call.x)),
        "A B b_scale [b_zero_point] [bias]",
    ),
    microsoft_operator(
        "MatMulIntegerToFloat", _matmul_integer_to_float, "A B a_scale b_scale [a_zero_point] [b_zero_point] [bias]"
    ),
    microsoft_operator(
        "QGemm",
        _gemm,
        "A a_scale a_zero_point B b_scale [b_zero_point] [C] [y_scale] [y_zero_point]",
        alpha=1.0,
        transA=0,
        transB=0,
    ),
)
