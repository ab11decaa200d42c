"""Components that make their elements from subscripts and sizes alone."""

from dataclasses import dataclass

import numpy as np

from ...index import Dimension, Index
from ...operator import AclClass, Component
from ...types import (
    Array,
    DType,
    TensorType,
    static,
)
from .index_maps import Subscripts, require_extents

__all__ = ["Extent", "Iota"]


class Generator(Component):
    """An i64 tensor that needs no operand."""

    acl_class = AclClass.SIMPLE

    def element(self, at: Subscripts) -> Index:
        raise NotImplementedError


@dataclass(frozen=True)
class Iota(Generator):
    """0, 1, ... `count - 1`."""

    count: Dimension

    def infer(self) -> TensorType:
        require_extents([self.count])
        return TensorType(DType.I64, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(static([self.count])[0])

    def element(self, at: Subscripts) -> Index:
        return at[0]


@dataclass(frozen=True)
class Extent(Generator):
    """The size that a bounded dimension has in this run, as a scalar."""

    of: Dimension

    def infer(self) -> TensorType:
        return TensorType(DType.I64, ())

    def evaluate(self) -> Array:
        return np.array(self.of)

    def element(self, at: Subscripts) -> Index:
        return self.of
