"""The register tiles that a CPU has room for, and what a product takes with each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.index import ceiling_divide

from ..schedule import within
from ..target.cpu import CpuTarget
from ..tile.microkernel import MicroKernel

UNROLL = 4
"""The usual steps of depth in one iteration of the inner loop."""
MOST_ROWS = 12
"""Each row of a register tile may need a register for its address."""
SHORTEST_STEP = 4.4
"""Cycles from one multiply-add to the next on the same accumulator, with some slack."""
THIN_COPY_CYCLES = 1.25
"""For copying an element of the right operand into a panel, where there are too few rows to hide the wait for it."""


class TileShape(NamedTuple):
    rows: int
    columns: int

    def with_at_most(self, rows: int) -> "TileShape":
        return TileShape(min(self.rows, rows), self.columns)


def check_register_tile(rule: str, rows: int, columns: int, width: int) -> Verdict:
    if columns > width and columns % width:
        return Verdict(rule, f"columns must be under {width} or a multiple of it, not {columns}")
    return within(rule, rows=(rows, 32), columns=(columns, 256))


def tile_shapes(target: CpuTarget, width: int) -> list[TileShape]:
    """The tallest few of each width that fit the registers, beside the columns' vectors and one broadcast value."""
    shapes = []
    for vectors in (2, 3, 4, 1):
        # NEON has no broadcasting load worth the name: LLVM keeps each row's value in a register of its own.
        per_row = vectors + (target.architecture == "aarch64")
        most = min((target.registers - vectors - 1) // per_row, MOST_ROWS)
        heights = range(most, 0, -1)[: 3 if vectors > 1 else 4]
        shapes += [TileShape(rows, vectors * width) for rows in heights]
    return shapes


def fitting_tiles(target: CpuTarget, width: int, kernel: MicroKernel) -> list[TileShape]:
    """Those that leave a micro-kernel the registers that it needs."""
    if kernel.rounds_left:
        # Words of codes wait beside their unpacked parts, and each block's sums join those of the blocks before.
        return tile_shapes(replace(target, registers=target.registers * 2 // 3 + 1), width)
    spare = kernel.instruction.spare_registers if kernel.instruction else 0

    def fits(tile: TileShape) -> bool:
        down, across = tile.rows // kernel.rows, tile.columns * kernel.rows // width
        return tile.rows % kernel.rows == 0 and (down + 1) * across + 1 + spare <= target.registers

    return list(filter(fits, tile_shapes(target, width)))


def best_of_each_width(ranked: Sequence[TileShape]) -> list[TileShape]:
    """Width also decides how panels fit the cache and divide among threads, so no width is ruled out by its speed."""
    widths = dict.fromkeys(tile.columns for tile in ranked)
    return [next(tile for tile in ranked if tile.columns == width) for width in widths]


def product_cycles(rows: int, columns: int, depth: int, tile: TileShape, width: int) -> float:
    """What a product takes with all its operands in the cache, leftover tiles included."""
    cycles = 0.0
    for height, down in ((tile.rows, rows // tile.rows), (rows % tile.rows, 1)):
        for breadth, across in ((tile.columns, columns // tile.columns), (columns % tile.columns, 1)):
            if height and breadth:
                vectors = ceiling_divide(breadth, width)
                # Two multiply-adds and two loads a cycle, which never overlap perfectly.
                step = max(height * vectors / 2, (height + vectors) / 2, SHORTEST_STEP)
                # With AVX-512, a broadcast that is used once is part of its multiply-add.
                loads = vectors if vectors == 1 and width == 16 else height + vectors
                cycles += down * across * (depth * (step + loads / 16) + height * vectors + 12)
    return cycles


@lru_cache(maxsize=4096)
def spilling(target: CpuTarget, width: int, kernel: MicroKernel, tile: TileShape) -> float:
    """How many times slower a register tile is for not fitting the registers. No template offers such a tile itself."""
    heights = (fitting.rows for fitting in fitting_tiles(target, width, kernel) if fitting.columns >= tile.columns)
    return max(tile.rows / max(heights, default=1), 1)
