"""The operators of `com.microsoft` whose weights are codes of a few bits, with a scale for each block."""

from collections.abc import Sequence

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.composites.quantised import (
    check_scale,
)
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, shape_text

from ...shaping import padded
from ..call import Call
from ..refusals import Unsupported
from ..vendor import microsoft_operator
from . import layers
from .quantised import with_bias

INT8_ACCURACY = 4
"""The `accuracy_level` at which MatMulNBits may round its activations to 8 bits."""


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


def _matmul_n_bits(call: Call) -> Term:
    (bits, size), depth, columns = _bits_and_block(call), call["K"], call["N"]
    if call["weight_prepacked"]:
        raise Unsupported("weights that are packed for a GPU are not supported; quantise the model for a CPU")
    require(min(depth, columns) > 0, "K and N must be positive")
    blocks = index.ceiling_divide(depth, size)
    packed = _filled(call.required("B"), (columns, blocks * size * bits // 8), "B")
    codes = _unpacked(packed, bits, 1, depth).transpose((1, 0))
    check_scale(call.required("scales").value, "scales", any_sign=True)
    scales = _filled(call.required("scales"), (columns, blocks), "scales").transpose((1, 0))
    zeros, shifts = call.term(1 << (bits - 1), codes.dtype), None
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
    weights = codes.apply(ops.DequantizeLinear(0, size), scales, zeros)
    operator = ops.MatMul(activation_bits=8 if call["accuracy_level"] == INT8_ACCURACY else None)

    def multiply(rows: Term, matrix: Term) -> Term:
        product = rows.apply(operator, matrix)
        if shifts is None:
            return product
        # A zero point between two codes moves all of its block alike, so it meets only the block's sum.
        count = shifts.shape[0]
        by_block = padded(rows, -1, 0, count * size - depth).reshape((*rows.shape[:-1], count, size))
        sums = by_block.reduce("sum", [-1]).squeeze([-1])
        return product - sums.apply(ops.MatMul(), shifts * scales)

    return with_bias(layers.as_matrices(call.x, weights, multiply), call.operand("bias"))


def _gather_blocks(call: Call) -> Term:
    codes, scales, zeros = call.x, call.required("scales"), call.operand("zero_points")
    (bits, size), axis = _bits_and_block(call), normalise_axis(call["quantize_axis"], codes.rank)
    require(scales.rank == codes.rank, "the scales need the rank of the data")
    check_scale(scales.value, "scales", any_sign=True)
    if codes.dtype == DType.U8:
        last = codes.rank - 1
        require(bits == 8 or axis == last, "codes that share bytes must be quantised along the last axis")
        codes = _unpacked(codes, bits, last, codes.shape[last] * (8 // bits))
        zeros = _unpacked(zeros, bits, last, scales.shape[last]) if zeros else codes.like(1 << (bits - 1))
    table = codes.apply(ops.DequantizeLinear(axis, size), scales, zeros or codes.like(0))
    return table.apply(ops.Gather(call["gather_axis"]), call.required("indices"))


VENDOR_OPERATORS = (
    microsoft_operator(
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
    microsoft_operator(
        "GatherBlockQuantized",
        _gather_blocks,
        "data indices scales [zero_points]",
        bits=4,
        block_size=128,
        gather_axis=0,
        quantize_axis=1,
    ),
)
