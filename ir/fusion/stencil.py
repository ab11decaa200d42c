"""A window or a depthwise convolution seen as one thing: a window that slides over every axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .. import index, ops
from ..graph import Node, Value
from ..ops.components.reductions import Sliding


def is_stencil(root: Node) -> bool:
    is_depthwise = isinstance(root.operator, ops.Convolve) and root.inputs[1].shape[1] == 1
    return is_depthwise or isinstance(root.operator, ops.Window)


@dataclass(frozen=True)
class Stencil:
    root: Node
    sliding: Sliding
    multiplier: int = 1
    """Output channels for each input channel."""

    @staticmethod
    def of(root: Node) -> Stencil:
        if isinstance(root.operator, ops.Window):
            return Stencil(root, root.operator.sliding)
        assert isinstance(root.operator, ops.Convolve) and is_stencil(root)
        sliding = root.operator.sliding(root.inputs[1].type).with_batch_and_channels()
        return Stencil(root, sliding, index.largest(root.output.shape[1]) // root.operator.groups)

    @property
    def operand(self) -> Value:
        return self.root.inputs[0]

    @property
    def has_weights(self) -> bool:
        return len(self.root.inputs) > 1

    @property
    def summed_taps(self) -> int:
        """How many terms each output adds up."""
        is_sum = not isinstance(self.root.operator, ops.Window) or self.root.operator.kind == "sum"
        return math.prod(self.sliding.size) if is_sum else 0

    @property
    def moving(self) -> list[int]:
        return [axis for axis in range(self.operand.rank) if self.sliding.moves(axis)]

    def position(self, axis: int, output: index.Index, tap: index.Index) -> index.Index:
        if axis == 1 and self.multiplier > 1:
            return output // self.multiplier
        return self.sliding.position(axis, output, tap)
