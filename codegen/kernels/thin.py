"""What every target must know to tile a sketch whose matmuls have few rows. `ir/fusion/thin.py` says why."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.thin import is_thin, with_sums
from sketchfuse.ir.index import Index

from ..schedule import Job
from .panels import is_packed

MOST_SHARERS = 64
"""The rows of one tile. Beyond this, reading an operand once more costs little beside the arithmetic."""


def has_thin_products(job: Job) -> bool:
    """Whether its roots are those and reductions."""
    products = [root for root in job.sketch.roots if not isinstance(root.operator, ops.Reduce)]
    is_suited = job.form in (Form.PRODUCT, Form.COMPOUND) and job.may_pack
    # A CPU packs weights in blocks as it does constants.
    is_suited = is_suited and not any(is_thin(root) and is_packed(job, root) for root in products)
    return is_suited and bool(products) and all(map(is_thin, products)) and isinstance(summed(job).regions, Regions)


@lru_cache(maxsize=64)
def summed(job: Job) -> Job:
    return replace(job, sketch=with_sums(job.sketch))


def thin_tiles(job: Job, regions: Regions, block: int) -> Iterator[tuple[int, ...]]:
    """Tiles whose rows all read the same part of the largest input, as heads that share their keys do.

    An axis that lies inside that input's longest is whole, so that a tile reads whole runs of memory. The last axis is
    whole, or cut into blocks.
    """
    largest = max(job.sketch.inputs, key=lambda value: index.likely(value.type.elements), default=None)
    reads = [
        at
        for region in regions.regions
        if region.stage.root
        for value, at in placement.pulls(region.stage.sketch, [(region.root.inputs[0], region.operand_at)])
        if value is largest
    ]
    subscripts = [subscript for at in reads for subscript in at]
    lengths = [index.likely(extent) for extent in largest.shape] if largest else []
    inner = {leaf for at in reads if at for own in at[lengths.index(max(lengths)) + 1 :] for leaf in index.leaves(own)}
    extents = list(map(index.largest, regions.regions[-1].stage.domain))
    sizes, room = [], MOST_SHARERS
    for axis, extent in zip(regions.axes[-2::-1], extents[-2::-1], strict=True):
        run = extent if index.leaves(axis) & inner else _shared_run(subscripts, axis, extent)
        run = 1 if index.leaves(axis) & regions.single else run
        sizes.append(run if run <= room else math.gcd(run, room))
        room //= sizes[-1]
    for last in dict.fromkeys((extents[-1], min(block, extents[-1]))):
        yield (*reversed(sizes), last)


def _shared_run(subscripts: list[Index], axis: Index, extent: int) -> int:
    """How many neighbours along an axis have the same subscripts."""
    moving = [atom for subscript in subscripts for term, _ in index.terms(subscript) for atom in term]
    divisors = [
        atom.right if isinstance(atom, index.Quotient) and atom.left == axis and isinstance(atom.right, int) else 1
        for atom in moving
        if index.leaves(index.of(atom)) & index.leaves(axis)
    ]
    return math.gcd(*divisors) if divisors else extent
