"""A product of bytes that have zero points, as a product of the bytes themselves and two corrections.

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)

With constant weights the first correction folds to a constant. The second vanishes if they are symmetric.
"""

from dataclasses import astuple, replace

import numpy as np

from ...errors import require
from ...types import DType
from ..components.conditional_reads import Pad
from ..components.contractions import Contraction, Convolve
from ..components.elementwise import Xor
from ..components.quantised import BYTES, ByteConvolve, ByteMatMul
from ..components.reductions import window_of
from .terms import Term

SIGN_BIT = 128


def integer_product(operator: Contraction, left: Term, left_zero: Term, right: Term, right_zero: Term) -> Term:
    """The exact sums, in i32. Each zero point broadcasts against its operand, and is constant along the depth."""
    for codes, zero in ((left, left_zero), (right, right_zero)):
        require(codes.dtype in BYTES, f"takes i8 or u8, not {codes.dtype}")
        require(zero.dtype == codes.dtype, f"a zero point must be {codes.dtype} like its tensor, not {zero.dtype}")
    if left.dtype == DType.I8:
        left, left_zero = with_other_sign(left), with_other_sign(left_zero)
    right, right_zero = _signed_weights(right, right_zero)
    if isinstance(operator, Convolve):
        return _convolution(operator, left, left_zero, right, right_zero)
    total = left.apply(ByteMatMul(), right)
    if not is_zero(left_zero):
        centred = right.cast(DType.I32).reduce("sum", [-2])
        if not is_zero(right_zero):
            centred -= right_zero.cast(DType.I32) * right.shape[-2]
        total -= left_zero.cast(DType.I32) * centred
    if not is_zero(right_zero):
        total -= left.cast(DType.I32).reduce("sum", [-1]) * right_zero.cast(DType.I32)
    return total


def with_other_sign(codes: Term) -> Term:
    """i8 as u8 that is 128 higher, or the reverse. Differences between codes stay as they are."""
    other = DType.U8 if codes.dtype == DType.I8 else DType.I8
    if (data := codes.value.data) is not None:
        flipped = np.asarray(data.view(np.uint8) ^ np.uint8(SIGN_BIT)).view(other.numpy)
        return Term(codes.builder, codes.builder.constant(flipped, name=codes.value.name))
    return codes.cast(other).apply(Xor(), -SIGN_BIT if other == DType.I8 else SIGN_BIT)


def is_zero(term: Term) -> bool:
    return term.value.data is not None and not term.value.data.any()


def _signed_weights(right: Term, zero: Term) -> tuple[Term, Term]:
    if right.value.data is not None and zero.value.data is not None and zero.value.data.any():
        centred = right.value.data.astype(np.int16) - zero.value.data
        if np.array_equal(narrow := centred.astype(np.int8), centred):
            weights = Term(right.builder, right.builder.constant(narrow, name=right.value.name))
            return weights, weights.like(0)
    return (right, zero) if right.dtype == DType.I8 else (with_other_sign(right), with_other_sign(zero))


def _convolution(plain: Convolve, x: Term, zero: Term, weights: Term, weights_zero: Term) -> Term:
    operator, zero = ByteConvolve(*astuple(plain)), zero.reshape(())
    if zero.value.data is not None:
        total = x.apply(replace(operator, fill=int(zero.value.data)), weights)
    else:
        none = (0,) * len(plain.before)
        is_padded = (plain.before, plain.after) != (none, none)
        padded = x.apply(Pad((0, 0, *plain.before), (0, 0, *plain.after)), zero) if is_padded else x
        total = padded.apply(replace(operator, before=none, after=none), weights)
    per_channel = (-1, *(1,) * (x.rank - 2))
    if not is_zero(zero):
        sums = weights.cast(DType.I32).reduce("sum", range(1, x.rank))
        total -= zero.cast(DType.I32) * sums.reshape(per_channel)
    if not is_zero(weights_zero):
        sums = _window_sums(plain, x.cast(DType.I32) - zero.cast(DType.I32), weights)
        total -= sums * weights_zero.cast(DType.I32).reshape(per_channel)
    return total


def _window_sums(operator: Convolve, x: Term, weights: Term) -> Term:
    """The convolution with weights that are all 1. Unless there are groups, one output channel stands for all."""
    (batch, _, *space), (outputs, per_group, *_), groups = x.shape, weights.shape, operator.groups
    if groups == 1:
        x = x.reduce("sum", [1])
    elif per_group != 1:
        x = x.reshape((batch, groups, per_group, *space)).reduce("sum", [2]).squeeze([2])
    sums = x.apply(window_of("sum", operator.sliding(weights.value.type).with_batch_and_channels()))
    return sums if groups == 1 else sums.repeat(1, outputs // groups)
