"""Panels of quantised weights, as `cpu/lowering/blocks.py` reads them."""

import math
from dataclasses import dataclass

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.block_weights import BlockWeights
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.operator import Component
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import Array, DType, TensorType

from ..tile.microkernel import WORD_BITS, WORD_BYTES


@dataclass(frozen=True)
class BlockPanels(Component):
    """Packs a dequantiser's operands as `[groups, panels, blocks, bytes]`. No kernel can, so it is always folded.

    A block has its words of codes, then its scales, then any zero points. A word holds neighbouring codes of one
    column. One shift and one mask give the inner micro-kernel's next operand, which has `depth` of them.
    """

    weights: BlockWeights
    columns: int
    depth: int

    def infer(self, *operands: TensorType) -> TensorType:
        *leading, depth, breadth = self.weights.shape
        format = self.weights.format
        counts = ceiling_divide(breadth, self.columns), ceiling_divide(depth, format.size)
        return TensorType(DType.U8, (math.prod(leading), *counts, self.columns * format.bytes))

    def evaluate(self, *operands: Array) -> Array:
        format, depth = self.weights.format, self.depth
        codes, scales, zeros = (part.reshape(-1, *part.shape[-2:]) for part in self.weights.arrays(*operands))
        groups, blocks, breadth = scales.shape
        codes = np.pad(codes, ((0, 0), (0, blocks * format.size - codes.shape[1]), (0, 0)))
        parts = WORD_BITS // format.bits // depth
        fields = codes.reshape(groups, -1, parts, depth, breadth)
        words = np.zeros((groups, fields.shape[1], breadth), np.uint32)
        for part, slot in np.ndindex(parts, depth):
            shift = slot * WORD_BITS // depth + part * format.bits
            words |= fields[:, :, part, slot].astype(np.uint32) << np.uint32(shift)
        pieces = (words, scales.view(f"u{scales.itemsize}"), *([zeros] if format.zero is None else []))
        as_bytes = [in_panels(piece, self.columns).view(np.uint8) for piece in pieces]
        return np.concatenate([piece.reshape(*piece.shape[:2], blocks, -1) for piece in as_bytes], -1)

    def weights_in(self, builder: Builder, panels: Value, dtype: DType) -> Value:
        """The `[depth, columns]` matrix that such panels stand for. Only its codes are read from them."""
        format, (depth, breadth) = self.weights.format, self.weights.shape
        _, count, blocks, _ = panels.shape
        words, slot_bytes = format.code_bytes // WORD_BYTES, WORD_BYTES // self.depth
        codes = Term(builder, panels).slice(3, 0, format.code_bytes * self.columns)
        # Along the depth come the word, the byte within a slot, the nibble, and then the slot.
        codes = codes.reshape((count, blocks, words, self.columns, self.depth, slot_bytes, 1))
        codes = codes.transpose((1, 2, 5, 6, 4, 0, 3)).reshape((blocks, words, slot_bytes, 1, self.depth, -1))
        _, scales, zeros = self.weights.arrays(*(np.asarray(value.data) for value in self.weights.operands))
        scale, zero = (
            builder.constant(np.ascontiguousarray(part[:, None, None, None, None])) for part in (scales, zeros)
        )
        zero = zero if format.zero is None else builder.constant(format.zero, DType.U8)
        shifts = [builder.constant([[[0]], [[4]]], DType.U8, "shifts")] if format.bits < 8 else []
        dequantise = (ops.DequantizeNibbles if shifts else ops.Dequantize)(dtype)
        weights = Term(builder, builder.add(dequantise, codes.slice(5, 0, breadth).value, scale, zero, *shifts))
        return weights.reshape((blocks * format.size, breadth)).slice(0, 0, depth).value


def in_panels(matrices: Array, columns: int) -> Array:
    """From `[groups, depth, all columns]` to `[groups, panels, depth, columns]`."""
    padded = np.pad(matrices, ((0, 0), (0, 0), (0, -matrices.shape[-1] % columns)))
    return np.ascontiguousarray(padded.reshape(*padded.shape[:2], -1, columns).swapaxes(1, 2))
