"""Work-items that share one job: each takes part of a range, and they combine their results in local memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from sketchfuse.ir import index
from sketchfuse.ir.index import Dimension, Index

from ...tir.code import Code, Expr
from ..configs import FAN_IN


@contextmanager
def guarded(code: Code, position: Index, extent: Dimension) -> Iterator[Index]:
    """Skip the block unless the position is below the extent. Gives the position, known to be so."""
    inside = code.at_most((position + 1, extent))
    with code.when(inside):
        yield position if inside is True else code.in_range(position, extent)


@contextmanager
def shared_loop(code: Code, extent: Dimension, member: Index, members: int, unroll: bool = False) -> Iterator[Index]:
    """One member's share of a range. Neighbouring members take neighbouring positions."""
    with (
        code.loop("share", index.ceiling_divide(extent, members), unroll) as step,
        guarded(code, step * members + member, extent) as position,
    ):
        yield position


def fold(code: Code, count: int, read: Callable[[Index], Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    return reduce(lambda total, part: code.bind(combine(total, part)), map(read, range(count)))


def rounds(members: int) -> Iterator[int]:
    """How many partial results each round leaves, until at most `FAN_IN` of a power of two remain."""
    while members > FAN_IN:
        members //= FAN_IN
        yield members


def remaining(members: int) -> int:
    return min(rounds(members), default=members)
