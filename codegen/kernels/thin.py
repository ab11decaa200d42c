"""What every target must know to tile a sketch whose matmuls have few rows. `ir/fusion/thin.py` says why."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.thin import is_thin, with_sums
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import TensorType

from ..schedule import Job, Tensors, TileSchedule
from ..tile.operations import TileProgram
from .panels import is_packed

MOST_SHARERS = 64
"""The rows of one tile. Beyond this, reading an operand once more costs little beside the arithmetic."""


@dataclass(frozen=True)
class ThinSchedule(TileSchedule):
    """A pipeline in which each matmul is a reduction. Its output has one more axis, of extent 1, before the last."""

    name = "thin"
    tile: tuple[int, ...]
    chunk: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        """Its roots must be thin products and reductions."""
        if job.form not in (Form.PRODUCT, Form.COMPOUND) or not job.may_pack:
            return False
        products = [root for root in job.sketch.roots if not isinstance(root.operator, ops.Reduce)]
        # A CPU packs weights in blocks as it does constants.
        are_thin = all(is_thin(root) and not is_packed(job, root) for root in products)
        return bool(products) and are_thin and isinstance(summed(job).regions, Regions)

    @abstractmethod
    def _pipeline(self) -> TileSchedule:
        """The target's config for the sketch with sums in place of its matmuls."""

    def supports(self, job: Job) -> Verdict:
        return self._pipeline().supports(summed(job))

    def estimate(self, job: Job) -> float:
        return self._pipeline().estimate(summed(job))

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return self._pipeline().temporaries(summed(job))

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        return self._pipeline().program(summed(job), tensors)


@lru_cache(maxsize=64)
def summed(job: Job) -> Job:
    return replace(job, sketch=with_sums(job.sketch))


def thin_tiles(job: Job, regions: Regions, block: int) -> Iterator[tuple[int, ...]]:
    """Tiles whose rows all read the same part of the largest input, as heads that share their keys do.

    An axis that lies inside that input's longest is whole, so that a tile reads whole runs of memory. The last axis is
    whole, or cut into blocks.
    """
    extents = list(map(index.largest, regions.regions[-1].stage.domain))
    if not extents:
        yield ()
        return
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
    longest = lengths.index(max(lengths)) if lengths else 0
    inner = {leaf for at in reads for subscript in at[longest + 1 :] for leaf in index.leaves(subscript)}
    sizes, room = [], MOST_SHARERS
    for axis, extent in zip(reversed(regions.axes[:-1]), reversed(extents[:-1]), strict=True):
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
