"""Components that sum products of two operands."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ... import index
from ...errors import require
from ...operator import Component
from ...types import Array, DType, TensorType, broadcast_shapes, static
from .reductions import Sliding

__all__ = ["Convolve", "MatMul"]


class Contraction(Component):
    def depth(self, left: TensorType, right: TensorType) -> index.Dimension:
        """How many products each element of the result sums."""
        raise NotImplementedError

    @property
    def fill(self) -> int:
        """What the left operand holds outside its borders."""
        return 0

    def result_dtype(self, left: TensorType, right: TensorType) -> DType:
        require(left.dtype == right.dtype, "the element types differ; cast one operand")
        require(left.dtype.is_number, f"takes numbers; cast {left.dtype} first")
        return left.dtype


@dataclass(frozen=True)
class MatMul(Contraction):
    """`[..., M, K]` times `[..., K, N]`. The leading axes broadcast."""

    activation_bits: Literal[8, 16] | None = None
    """Where the right operand is quantised weights, lets a kernel round the left one to this many bits, in blocks."""
    name = "matmul"

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        dtype = self.result_dtype(left, right)
        require(min(left.rank, right.rank) >= 2, "both operands need at least two axes; reshape a vector")
        require(left.shape[-1] == right.shape[-2], f"{left.shape[-1]} columns do not match {right.shape[-2]} rows")
        return TensorType(
            dtype, (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        )

    def evaluate(self, left: Array, right: Array) -> Array:
        return left @ right

    def depth(self, left: TensorType, right: TensorType) -> index.Dimension:
        return left.shape[-1]


@dataclass(frozen=True)
class Convolve(Contraction):
    """Correlates `[N, C, *space]` with weights `[O, C / groups, *window]`, padding with zeros.

    The last three fields are ACL's direct-convolution settings. They steer the kernel, not the meaning.
    """

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int = 1
    fast_relaxed_math: bool = False
    descriptor: tuple[int, int, int] | None = None
    """The register tile (m0, n0, k0): output pixels, output channels, and input channels per step."""
    export_to_cl_image: bool = False

    def sliding(self, weights: TensorType) -> Sliding:
        size = static(weights.shape[2:], "the window")
        return Sliding(size, self.stride, self.dilation, self.before, self.after)

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        dtype = self.result_dtype(x, weights)
        require(x.rank >= 3 and weights.rank == x.rank, "the source and weights need the same rank, 3 or more")
        channels, outputs, per_group = static((x.shape[1], *weights.shape[:2]), "the channel counts")
        require(
            self.groups > 0 and outputs % self.groups == 0,
            f"{self.groups} groups do not divide {outputs} outputs",
        )
        require(
            channels == per_group * self.groups,
            f"the source has {channels} channels, but the weights take {per_group * self.groups}",
        )
        return TensorType(dtype, (x.shape[0], outputs, *self.sliding(weights).result_shape(x.shape[2:])))

    def evaluate(self, x: Array, weights: Array) -> Array:
        shape = static(self.infer(TensorType.of(x), TensorType.of(weights)).shape)
        outputs, pixels = shape[1] // self.groups, int(np.prod(shape[2:]))
        grouped = weights.reshape(self.groups, outputs, *weights.shape[1:])
        result = np.zeros((shape[0], self.groups, outputs, pixels), x.dtype)
        for tap, seen in self.sliding(TensorType.of(weights)).taps(x, 0):
            columns = seen.reshape(shape[0], self.groups, weights.shape[1], pixels)
            result += np.ascontiguousarray(grouped[(slice(None),) * 3 + tap]) @ columns
        return result.reshape(shape)

    def depth(self, left: TensorType, right: TensorType) -> index.Dimension:
        return index.product(right.shape[1:])
