"""Moves square blocks of pixels into channels, and back."""

from dataclasses import dataclass
from typing import Literal

from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ...types import Shape
from .rearranging import Reorg
from .terms import Term

__all__ = ["DepthToSpace", "SpaceToDepth"]


@dataclass(frozen=True)
class BlockShuffle(Composite):
    block: int
    mode: Literal["DCR", "CRD"] = "DCR"
    """DCR keeps the channels of one pixel together; CRD, the pixels of one channel, as PyTorch's shuffles do."""
    acl_class = AclClass.COMPLEX

    def _extents(self, x: Value) -> Shape:
        require(x.rank == 4, "the source must be [N, C, H, W]")
        require(self.block > 0, "the block must be positive")
        require(self.mode in ("DCR", "CRD"), "mode must be DCR or CRD")
        return x.shape[1:]


class DepthToSpace(BlockShuffle):
    """`[N, C * block * block, H, W]` to `[N, C, H * block, W * block]`."""

    def decompose(self, builder: Builder, x: Value) -> Value:
        (depth, height, width), batch, block = self._extents(x), x.shape[0], self.block
        require(depth % block**2 == 0, f"{depth} channels do not make blocks of {block} by {block}")
        channels, source = depth // block**2, Term(builder, x)
        if self.mode == "DCR":
            moved = source.reshape((batch, block, block, channels, height, width)).transpose((0, 3, 4, 1, 5, 2))
        else:
            moved = source.reshape((batch, channels, block, block, height, width)).transpose((0, 1, 4, 2, 5, 3))
        return moved.reshape((batch, channels, height * block, width * block)).value


class SpaceToDepth(BlockShuffle):
    """`[N, C, H * block, W * block]` to `[N, C * block * block, H, W]`."""

    def decompose(self, builder: Builder, x: Value) -> Value:
        (channels, height, width), batch, block = self._extents(x), x.shape[0], self.block
        require(height % block == width % block == 0, f"blocks of {block} do not divide {height} by {width}")
        if self.mode == "DCR":
            return builder.add(Reorg(block), x)
        split = Term(builder, x).reshape((batch, channels, height // block, block, width // block, block))
        moved = split.transpose((0, 1, 3, 5, 2, 4))
        return moved.reshape((batch, channels * block**2, height // block, width // block)).value
