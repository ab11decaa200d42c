"""The loops that all CPU schedules are made of: over vectors, and over a task's share of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sketchfuse.ir import index
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.types import DType

from ..schedule import Job
from ..target.cpu import CpuTarget
from ..tir.vectors import lanes

if TYPE_CHECKING:
    from ..tir.code import Code

LINE_BYTES = 64


def cpu(job: Job) -> CpuTarget:
    assert isinstance(job.target, CpuTarget)
    return job.target


def native_lanes(job: Job, dtype: DType = DType.F32) -> int:
    return cpu(job).lanes(dtype)


def shares_of(extent: Dimension, wanted: int) -> int:
    return max(min(wanted, index.largest(extent)), 1)


@contextmanager
def span(code: Code, name: str, start: Index, count: Index, extent: Dimension) -> Iterator[Index]:
    """Count from `start`, within `[0, extent)`."""
    with code.loop(name, count, below=extent) as step:
        yield step if start == 0 else code.in_range(start + step, extent, name)


@contextmanager
def share_loop(code: Code, name: str, extent: Dimension, share: Index, shares: int) -> Iterator[Index]:
    """One of several nearly equal shares of an extent."""
    start, stop = share * extent // shares, (share + 1) * extent // shares
    with span(code, name, start, stop - start, extent) as position:
        yield position


def vectors(
    code: Code,
    extent: Dimension,
    width: int,
    body: Callable[[Index], None],
    share: Index = 0,
    shares: int = 1,
    unroll: bool = False,
) -> None:
    """Call `body` with vectors of positions that cover an extent, or one share of it.

    What is left over is one shorter vector, or single elements if only the run knows how many.
    """
    full, rest = extent // width, extent % width
    if unroll and isinstance(full, int):
        for number in range(full):
            body(number * width + lanes(width))
    elif index.largest(full) > 0:
        with share_loop(code, "vector", full, share, shares) as step:
            body(step * width + lanes(width))
    if rest != 0:
        with code.when(code.at_most((shares - 1, share))):
            if isinstance(rest, int):
                body(full * width + lanes(rest))
            else:
                with span(code, "single", full * width, rest, extent) as position:
                    body(position)


def by_width(code: Code, extent: Dimension, width: int, piece: Index, body: Callable[[Index, Index], None]) -> None:
    """Call `body` with the start and length of one piece of an extent. A short last piece has its own branch."""
    full, rest = extent // width, extent % width
    if full != 0 and (is_full := code.at_most((0, piece), (piece + 1, full))) is not False:
        with code.when(is_full):
            body(code.in_range(piece, full, "piece") * width, width)
    if rest != 0 and (is_last := code.at_most((piece, full), (full, piece))) is not False:
        with code.when(is_last):
            body(full * width, code.in_range(rest, width, "rest"))
