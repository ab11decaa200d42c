"""A matmul's quantised weights, seen as blocks along its depth that each have one scale and one zero point."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from .. import index, ops
from ..graph import Node, Value
from ..interpreter import evaluate
from ..operator import Operator
from ..ops.components.index_maps import IndexMap, Subscripts
from ..types import Array, DType, broadcast_subscripts, static
from . import placement
from .sketch import Sketch, is_literal

SIZES = (128, 64, 32, 16)
USUAL_SIZE = 32


@dataclass(frozen=True)
class BlockFormat:
    """Codes are unsigned here."""

    bits: int
    size: int
    scale: DType
    zero: int | None
    """The zero point, unless each block has its own."""

    @property
    def code_bytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def bytes(self) -> int:
        """Of one block."""
        return self.code_bytes + self.scale.size + (self.zero is None)

    def __str__(self) -> str:
        return f"{self.size} {self.bits}-bit codes"


@dataclass(frozen=True)
class BlockWeights:
    """Equal for weights that differ only in their contents."""

    format: BlockFormat
    operands: tuple[Value, ...] = field(compare=False)
    """The dequantiser's."""
    index_maps: tuple[Operator, ...]
    """From the dequantiser to the matmul."""
    shape: tuple[int, ...]
    """As the matmul sees them."""

    def arrays(self, *contents: Array) -> tuple[Array, Array, Array]:
        """Given those of the operands, in any type that holds them.

        The codes are `[..., depth, columns]`, and the scales and zero points `[..., blocks, columns]`.
        """
        codes, scales, zeros, *shifts = contents
        lowest = self.operands[0].dtype.limits[0]
        codes, zeros = ((part.astype(np.int16) - lowest).astype(np.uint8) for part in (codes, zeros))
        codes = codes >> (shifts[0] & 7) & 15 if shifts else codes
        scales, firsts = scales.astype(self.format.scale.numpy), (..., slice(None, None, self.format.size), slice(None))
        return self._as_operand(codes), self._as_operand(scales)[firsts], self._as_operand(zeros)[firsts]

    def _as_operand(self, array: Array) -> Array:
        whole = np.broadcast_shapes(*(static(value.shape) for value in self.operands))
        bits = np.broadcast_to(array.view(f"u{array.itemsize}"), whole)
        for index_map in self.index_maps:
            (bits,) = evaluate(index_map, [bits])
        return bits.view(array.dtype)


def block_weights(sketch: Sketch, root: Node) -> BlockWeights | None:
    """The right operand of a matmul, if it is dequantised from constants in a way that blocks can hold."""
    chain: list[Node] = []
    node = sketch.producers.get(root.inputs[1]) if isinstance(root.operator, ops.MatMul) else None
    while node and isinstance(node.operator, IndexMap) and not node.is_symbolic:
        chain.insert(0, node)
        node = sketch.producers.get(node.inputs[0])
    if node and isinstance(node.operator, ops.Dequantize) and all(value.is_constant for value in node.inputs):
        return _in_blocks(node, tuple(chain))
    return None


@lru_cache(maxsize=64)
def _in_blocks(dequantiser: Node, index_maps: tuple[Node, ...]) -> BlockWeights | None:
    codes, scale, zero, *shifts = dequantiser.inputs
    bits = 4 if shifts or codes.dtype.is_nibble else 8 * codes.dtype.size
    *leading, depth, columns = static((dequantiser, *index_maps)[-1].output.shape)

    def is_uniform(size: int) -> bool:
        within = index.variable("within", size)
        step = index.variable("block", index.ceiling_divide(depth, size)) * size + within
        at: Subscripts = (*placement.variables(tuple(leading)), step, index.variable("column", columns))
        for node in reversed(index_maps):
            ((_, at),) = placement.operands_at(node, at)
        places = (place for part in (scale, zero) for place in broadcast_subscripts(at, part.shape))
        return all(index.leaves(within).isdisjoint(index.leaves(place)) for place in places)

    # The last block is filled up, so a size that divides the depth is the best, and otherwise one that is not large.
    ranked = sorted(SIZES, key=lambda size: depth % size != 0 and size > USUAL_SIZE)
    size = next(filter(is_uniform, ranked), None)
    if size is None or bits > 8 or depth < SIZES[-1]:
        return None
    shared = int(np.asarray(zero.data).item()) - codes.dtype.limits[0] if is_literal(zero) else None
    format, operators = BlockFormat(bits, size, scale.dtype, shared), tuple(node.operator for node in index_maps)
    return BlockWeights(format, dequantiser.inputs, operators, (*leading, depth, columns))
