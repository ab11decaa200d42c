"""Operators that only move elements."""

from dataclasses import dataclass

from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ...types import DType, static
from ..components.conditional_reads import Gather
from ..components.elementwise import Copy
from ..components.index_maps import Reshape, Transpose
from .composing import Layout, check_layout

__all__ = ["DataFormatVecPermute", "Output", "Reorg"]


class Output(Composite):
    """ACL's store of a result into the caller's tensor. As a value, it is its operand."""

    acl_class = AclClass.SIMPLE

    def decompose(self, builder: Builder, x: Value) -> Value:
        return builder.add(Copy(), x)


@dataclass(frozen=True)
class Reorg(Composite):
    """Moves each `stride` by `stride` block of pixels into channels, in the order of ACL and ONNX's SpaceToDepth."""

    stride: int
    layout: Layout = "NCHW"

    def decompose(self, builder: Builder, x: Value) -> Value:
        check_layout(self.layout)
        require(x.rank == 4, "the source needs four axes")
        require(self.stride > 0, "stride must be positive")
        step = self.stride
        batch, channels, height, width = (x.shape[self.layout.index(letter)] for letter in "NCHW")
        require(height % step == width % step == 0, f"stride {step} does not divide a {height} by {width} image")
        blocks = (height // step, step, width // step, step)
        split = (batch, channels, *blocks) if self.layout == "NCHW" else (batch, *blocks, channels)
        order = (0, 3, 5, 1, 2, 4) if self.layout == "NCHW" else (0, 1, 3, 2, 4, 5)
        extents = {"N": batch, "C": channels * step * step, "H": height // step, "W": width // step}
        moved = builder.add(Transpose(order), builder.add(Reshape(split), x))
        return builder.add(Reshape(tuple(extents[letter] for letter in self.layout)), moved)


@dataclass(frozen=True)
class DataFormatVecPermute(Composite):
    """Reorders a value, or a pair, per axis from format `src` to `dst`. Two rows fewer means the spatial axes."""

    src: str = "NHWC"
    dst: str = "NCHW"

    def decompose(self, builder: Builder, x: Value) -> Value:
        src, dst, letters = self.src, self.dst, len(self.src)
        for name, format in (("src", src), ("dst", dst)):
            require(len(format) in (4, 5), f"{name} must have 4 or 5 letters, but is {format!r}")
            require(len(set(format)) == len(format), f"{name} repeats a letter: {format!r}")
        require(sorted(src) == sorted(dst), f"{dst!r} is not a permutation of {src!r}")
        require(x.dtype in (DType.I32, DType.I64), f"takes i32 or i64, not {x.dtype}")
        require(x.rank in (1, 2), "takes a vector or a matrix")
        rows, *columns = static(x.shape)
        require(rows in (letters, letters - 2), f"the first axis must have {letters} or {letters - 2} elements")
        require(columns in ([], [2]), "the second axis must have 2 elements")
        if rows < letters:
            spatial = "DHW"[-rows:]
            require(set(spatial) <= set(src), f"{rows} rows stand for the axes {spatial}, but {src!r} lacks one")
            src, dst = ("".join(letter for letter in format if letter in spatial) for format in (src, dst))
        return builder.add(Gather(), x, builder.constant([src.index(letter) for letter in dst], DType.I32, "order"))
