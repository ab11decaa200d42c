"""A convolution or matmul seen as independent matrix products, which is how every schedule sees it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from .. import index
from ..graph import Node
from ..index import Dimension, Index
from ..ops.components.contractions import Contraction, Convolve
from ..ops.components.index_maps import Subscripts
from ..ops.components.reductions import Sliding
from ..types import DType, Shape, TensorType, broadcast_subscripts


@dataclass(frozen=True)
class Product:
    """`groups` products, each of `rows` x `depth` by `depth` x `columns`.

    A convolution's rows are its pixels, image by image. Its depth runs over the window's taps and, within each,
    the group's channels. A matmul's leading axes count as rows where its right operand does not vary.
    """

    operator: Contraction
    left_type: TensorType
    right_type: TensorType

    @staticmethod
    def of(root: Node) -> Product:
        assert isinstance(root.operator, Contraction)
        return Product(root.operator, root.inputs[0].type, root.inputs[1].type)

    @property
    def dtype(self) -> DType:
        """Of the result."""
        return self.operator.result_dtype(self.left_type, self.right_type)

    @cached_property
    def shape(self) -> Shape:
        return self.operator.infer(self.left_type, self.right_type).shape

    @cached_property
    def sliding(self) -> Sliding | None:
        """A convolution's window; None for a matmul."""
        return self.operator.sliding(self.right_type) if isinstance(self.operator, Convolve) else None

    @cached_property
    def groups(self) -> Dimension:
        if isinstance(self.operator, Convolve):
            return self.operator.groups
        return index.product(self.shape[axis] for axis in self.group_axes)

    @cached_property
    def rows(self) -> Dimension:
        return index.product(self.shape[axis] for axis in self._row_axes)

    @cached_property
    def columns(self) -> Dimension:
        return self.shape[1] // self.groups if self.sliding else self.shape[-1]

    @property
    def channels(self) -> Dimension:
        """The depth of one tap."""
        return self.right_type.shape[1] if self.sliding else self.left_type.shape[-1]

    @property
    def window(self) -> tuple[int, ...]:
        return self.sliding.size if self.sliding else ()

    @property
    def is_padded(self) -> bool:
        return self.sliding is not None and self.sliding.is_padded

    @property
    def fill(self) -> int:
        """What the left operand's padding holds, if it has any."""
        return self.operator.fill if self.is_padded else 0

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def depth(self) -> Dimension:
        return self.taps * self.channels

    @property
    def multiplications(self) -> int:
        return index.likely(self.groups * self.rows * self.columns * self.depth)

    def result(self, group: Index, row: Index, column: Index) -> Subscripts:
        at = self._leading(group, row)
        at[self.column_axis] = group * self.columns + column if self.sliding else column
        return tuple(at)

    def left(self, group: Index, row: Index, tap: Subscripts, channel: Index) -> Subscripts:
        """The left operand's element. A convolution's may lie outside it, in the padding."""
        at = self._leading(group, row)
        if self.sliding is None:
            return (*broadcast_subscripts(at[:-1], self.left_type.shape[:-1]), channel)
        places = (self.sliding.position(axis, at[axis + 2], offset) for axis, offset in enumerate(tap))
        return (at[0], group * self.channels + channel, *places)

    def right(self, group: Index, tap: Subscripts, channel: Index, column: Index) -> Subscripts:
        if self.sliding:
            return (group * self.columns + column, channel, *tap)
        return (*broadcast_subscripts(self._leading(group, 0)[:-2], self.right_type.shape[:-2]), channel, column)

    @property
    def column_axis(self) -> int:
        return 1 if self.sliding else len(self.shape) - 1

    @cached_property
    def group_axes(self) -> tuple[int, ...]:
        if self.sliding:
            return ()
        missing = len(self.shape) - self.right_type.rank
        return tuple(missing + axis for axis, extent in enumerate(self.right_type.shape[:-2]) if extent != 1)

    @cached_property
    def _row_axes(self) -> tuple[int, ...]:
        others = (1,) if self.sliding else (*self.group_axes, len(self.shape) - 1)
        return tuple(axis for axis in range(len(self.shape)) if axis not in others)

    def _leading(self, group: Index, row: Index) -> list[Index]:
        at: list[Index] = [0] * len(self.shape)
        for position, axes in ((group, self.group_axes), (row, self._row_axes)):
            for axis, subscript in zip(axes, index.unravel(position, [self.shape[axis] for axis in axes]), strict=True):
                at[axis] = subscript
        return at
