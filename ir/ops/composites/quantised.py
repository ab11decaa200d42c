"""Quantised operators, with the meanings that ONNX gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ... import index
from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite, Operator
from ...types import DType, Shape, normalise_axis, shape_text, static
from ..components.conditional_reads import Pad
from ..components.contractions import MatMul
from ..components.elementwise import Maximum, Minimum
from ..components.index_maps import replace_at
from ..components.quantised import Dequantize, Quantize
from .integer_products import integer_product
from .layers import Convolution
from .terms import Term

__all__ = [
    "ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul",
    "QuantizeLinear",
]  # fmt: skip

SHORTEST_ROW = 32
"""The range of a tensor is found row by row first, where rows are this long, so that its producer can do it."""


def check_scales(operator: Operator, operands: Sequence[Value], of_weights: bool) -> None:
    """Refuse constant scales that no quantiser would write. `of_weights` says that the first operand is fixed."""
    # Quantisers of weights in blocks give a scale the sign of the block's largest weight, and 0 to a block of zeros.
    is_blocked = isinstance(operator, DequantizeLinear) and operator.block_size > 0 and of_weights
    for position, name in getattr(operator, "scales", {}).items():
        check_scale(operands[position], name, any_sign=is_blocked)


def check_scale(scale: Value, name: str, any_sign: bool = False) -> None:
    if scale.data is not None:
        numbers = scale.data.astype(np.float64)
        wrong = numbers[~np.isfinite(numbers) | (numbers <= (-np.inf if any_sign else 0))]
        wanted = "finite" if any_sign else "positive and finite"
        require(not wrong.size, f"{name} must be {wanted}, but holds {wrong[0] if wrong.size else 0:g}")


@dataclass(frozen=True)
class Linear(Composite):
    """The scale is one number; or a vector along `axis`; or has the source's shape, with one entry for each block of
    `block_size` elements along `axis`. The zero point has the scale's shape, and is 0 if it is left out."""

    axis: int = 1
    block_size: int = 0
    acl_class = AclClass.SIMPLE
    scales: ClassVar[Mapping[int, str]] = {1: "the scale"}

    def _apply(self, x: Term, scale: Term, zero: Term, function: Callable[[Term, Term, Term], Term]) -> Term:
        """`function` is given operands that broadcast."""
        require(self.block_size >= 0, "block_size cannot be negative")
        require(
            zero.shape == scale.shape or _is_one_number(zero),
            f"the zero point is {shape_text(zero.shape)}, but the scale is {shape_text(scale.shape)}",
        )

        def on(source: Term, shape: Shape) -> Term:
            return function(source, *(part.reshape(() if _is_one_number(part) else shape) for part in (scale, zero)))

        if _is_one_number(scale) and not (self.block_size and x.rank == scale.rank == 1):
            return on(x, ())
        axis = normalise_axis(self.axis, x.rank)
        if not self.block_size:
            require(
                scale.shape == (x.shape[axis],),
                f"the scale must be one number, or {x.shape[axis]} for axis {axis}, but is {shape_text(scale.shape)}",
            )
            return on(x, (*scale.shape, *(1,) * (x.rank - axis - 1)))
        (extent,) = static([x.shape[axis]], "an axis that is cut into blocks")
        size = max(min(self.block_size, extent), 1)
        count = index.ceiling_divide(extent, size)
        wanted = replace_at(x.shape, axis, count)
        require(
            scale.shape == wanted,
            f"for blocks of {self.block_size} along axis {axis} the scale must be {shape_text(wanted)}, "
            f"but is {shape_text(scale.shape)}",
        )
        if count == 1:
            return on(x, wanted)
        none = (0,) * x.rank
        whole = x.apply(Pad(none, replace_at(none, axis, -extent % size))) if extent % size else x
        outer, inner = x.shape[:axis], x.shape[axis + 1 :]
        blocks = on(whole.reshape((*outer, count, size, *inner)), (*outer, count, 1, *inner))
        return blocks.reshape(whole.shape).slice(axis, 0, extent)


@dataclass(frozen=True)
class QuantizeLinear(Linear):
    """`round(x / scale) + zero`, saturated. The division is in the scale's type."""

    to: DType | None = None
    """By default the zero point's type, or else u8."""

    def decompose(self, builder: Builder, x: Value, scale: Value, zero: Value | None = None) -> Value:
        to = self.to or (zero.dtype if zero else DType.U8)
        for what, operand in (("source", x), ("scale", scale)):
            is_real = operand.dtype.arithmetic in (DType.F32, DType.I32)
            require(is_real, f"the {what} must be f32, f16, bf16 or i32, not {operand.dtype}")

        def quantise(source: Term, divisor: Term, offset: Term) -> Term:
            if divisor.dtype in (DType.F16, DType.BF16):
                quotient = source.cast(divisor.dtype).widened() / divisor.widened()
                return quotient.cast(divisor.dtype).widened().apply(Quantize(to), 1, offset)
            return source.cast(DType.F32).apply(Quantize(to), divisor.cast(DType.F32), offset)

        return self._apply(Term(builder, x), Term(builder, scale), Term.of(builder, zero or 0, to), quantise).value


@dataclass(frozen=True)
class DequantizeLinear(Linear):
    """`(x - zero) * scale`."""

    to: DType | None = None
    """By default the scale's type."""

    def decompose(self, builder: Builder, x: Value, scale: Value, zero: Value | None = None) -> Value:
        def dequantise(codes: Term, factor: Term, offset: Term) -> Term:
            return codes.apply(Dequantize(self.to or scale.dtype), factor, offset)

        offset = Term.of(builder, zero or 0, x.dtype)
        return self._apply(Term(builder, x), Term(builder, scale), offset, dequantise).value


class DynamicQuantizeLinear(Composite):
    """Quantises to u8 over the tensor's own range, widened to hold 0. Gives the codes, the scale and the zero point."""

    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value) -> tuple[Value, Value, Value]:
        require(x.dtype == DType.F32, f"takes f32, not {x.dtype}")
        source = low = high = Term(builder, x)
        if x.rank > 1 and index.likely(x.shape[-1]) >= SHORTEST_ROW:
            low, high = source.reduce("min", [-1]), source.reduce("max", [-1])
        low = low.reduce("min", range(x.rank)).apply(Minimum(), 0)
        high = high.reduce("max", range(x.rank)).apply(Maximum(), 0)
        scale = high.equals(low).select(1, (high - low) / 255)
        zero = (-low).apply(Quantize(), scale, Term.of(builder, 0, DType.U8)).reshape(())
        scale = scale.reshape(())
        return source.apply(Quantize(), scale, zero).value, scale.value, zero.value


class MatMulInteger(Composite):
    """`(a - a_zero) @ (b - b_zero)` of i8 or u8, in i32. A zero point is one number, or one for each row of `a` or
    column of `b`."""

    name = "matmul_integer"

    def decompose(
        self, builder: Builder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
    ) -> Value:
        require(min(a.rank, b.rank) >= 2, "both operands need at least two axes; reshape a vector")
        left_zero = per_row(Term.of(builder, a_zero or 0, a.dtype), a.shape, "the left zero point")
        right_zero = per_column(Term.of(builder, b_zero or 0, b.dtype), b.shape, "the right zero point")
        return integer_product(MatMul(), Term(builder, a), left_zero, Term(builder, b), right_zero).value


class QLinearMatMul(Composite):
    """`MatMulInteger`, times `a_scale * b_scale / y_scale`, rounded, plus `y_zero`, and saturated."""

    name = "qlinear_matmul"
    scales: ClassVar[Mapping[int, str]] = {1: "a_scale", 4: "b_scale", 6: "y_scale"}

    def decompose(
        self,
        builder: Builder,
        a: Value,
        a_scale: Value,
        a_zero: Value,
        b: Value,
        b_scale: Value,
        b_zero: Value,
        y_scale: Value,
        y_zero: Value,
    ) -> Value:
        sums = Term(builder, builder.add(MatMulInteger(), a, b, a_zero, b_zero))
        scale = per_row(_real(builder, a_scale), a.shape, "a_scale")
        scale *= per_column(_real(builder, b_scale), b.shape, "b_scale")
        zero = per_row(Term(builder, y_zero), sums.shape, "y_zero")
        return requantised(sums, scale, per_row(_real(builder, y_scale), sums.shape, "y_scale"), zero).value


@dataclass(frozen=True)
class ConvInteger(Convolution):
    """`Conv` of `x - x_zero` with `weights - weights_zero`, of i8 or u8, in i32. The weights may have a zero point for
    each output channel."""

    groups: int = 1

    def decompose(
        self, builder: Builder, x: Value, weights: Value, x_zero: Value | None = None, weights_zero: Value | None = None
    ) -> Value:
        require(x.rank >= 3 and weights.rank == x.rank, "the source and weights need the same rank, 3 or more")
        zero = one_number(Term.of(builder, x_zero or 0, x.dtype), "the source's zero point")
        offsets = Term.of(builder, weights_zero or 0, weights.dtype)
        offsets = _per_channel(offsets, weights.shape[0], x.rank - 1, "the weights' zero point")
        operator = self._component(x.rank - 2, self.groups)
        return integer_product(operator, Term(builder, x), zero, Term(builder, weights), offsets).value


@dataclass(frozen=True)
class QLinearConv(Convolution):
    """`ConvInteger` plus an i32 bias, times `x_scale * weights_scale / y_scale`, rounded, plus `y_zero`, saturated."""

    groups: int = 1
    name = "qlinear_conv"
    scales: ClassVar[Mapping[int, str]] = {1: "x_scale", 4: "w_scale", 6: "y_scale"}

    def decompose(
        self,
        builder: Builder,
        x: Value,
        x_scale: Value,
        x_zero: Value,
        weights: Value,
        weights_scale: Value,
        weights_zero: Value,
        y_scale: Value,
        y_zero: Value,
        bias: Value | None = None,
    ) -> Value:
        integer = ConvInteger(self.stride, self.pad, self.dilation, self.groups)
        sums = Term(builder, builder.add(integer, x, weights, x_zero, weights_zero))
        outputs, space = weights.shape[0], x.rank - 2
        if bias is not None:
            require((bias.dtype, bias.shape) == (DType.I32, (outputs,)), f"the bias must be i32[{outputs}]")
            sums += Term(builder, bias).reshape((outputs, *(1,) * space))
        scale = one_number(_real(builder, x_scale), "x_scale")
        scale *= _per_channel(_real(builder, weights_scale), outputs, space, "w_scale")
        divisor, zero = one_number(_real(builder, y_scale), "y_scale"), one_number(Term(builder, y_zero), "y_zero")
        return requantised(sums, scale, divisor, zero).value


def requantised(sums: Term, scale: Term, result_scale: Term, result_zero: Term) -> Term:
    """With one multiplication for each element, as engines do it."""
    return (sums.cast(DType.F32) * (scale / result_scale)).apply(Quantize(result_zero.dtype), 1, result_zero)


def one_number(term: Term, name: str) -> Term:
    require(_is_one_number(term), f"{name} must be one number, but is {shape_text(term.shape)}")
    return _reshaped(term, ())


def per_row(term: Term, matrix: Shape, name: str) -> Term:
    """A scale or zero point of a left operand, in a shape that broadcasts against it."""
    return _across(_reshaped(term, (*term.shape, 1)) if term.rank == 1 else term, matrix, -1, name, "row")


def per_column(term: Term, matrix: Shape, name: str) -> Term:
    return _across(term, matrix, -2, name, "column")


def _across(term: Term, matrix: Shape, depth_axis: int, name: str, what: str) -> Term:
    if term.value.type.elements == 1:
        return _reshaped(term, ())
    wanted = replace_at(matrix, depth_axis, 1)
    pairs = zip(reversed(term.shape), reversed(wanted), strict=False)
    require(
        term.rank <= len(wanted) and all(given in (1, extent) for given, extent in pairs),
        f"{name} must be one number, or one for each {what} of {shape_text(matrix)}, but is {shape_text(term.shape)}",
    )
    return term


def _per_channel(term: Term, channels: index.Dimension, trailing: int, name: str) -> Term:
    if _is_one_number(term):
        return _reshaped(term, ())
    require(
        term.shape == (channels,),
        f"{name} must be one number, or {channels} for the output channels, but is {shape_text(term.shape)}",
    )
    return _reshaped(term, (channels, *(1,) * trailing))


def _reshaped(term: Term, shape: Shape) -> Term:
    """A constant stays one, so that a zero point can be seen to be 0."""
    if term.value.data is None or shape == term.shape:
        return term.reshape(shape)
    return Term(term.builder, term.builder.constant(term.value.data.reshape(static(shape)), name=term.value.name))


def _is_one_number(term: Term) -> bool:
    return term.shape in ((), (1,))


def _real(builder: Builder, scale: Value) -> Term:
    require(scale.dtype.arithmetic == DType.F32, f"a scale must be f32, f16 or bf16, not {scale.dtype}")
    return Term(builder, scale).widened()
