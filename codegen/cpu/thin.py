"""Configs for sketches whose matmuls have few rows, such as attention for one query."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.tiling import Tiling
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.types import TensorType

from ..kernels.thin import has_thin_products, summed, thin_tiles
from ..schedule import Job, Tensors, TileSchedule
from ..tile.operations import TileProgram
from .pipeline import Pipeline, usual_skips, usual_splits

CHUNK = BLOCK = 256
"""Long enough for the prefetcher to get ahead in each operand before the kernel turns to the other."""
SHORT_CHUNK = 64
"""For a stream that must be split finely to give every core a part."""


@dataclass(frozen=True)
class Thin(TileSchedule):
    """A pipeline in which each matmul is a reduction. Its output has one more axis, of extent 1, before the last."""

    name = "thin"
    tile: tuple[int, ...]
    chunk: int
    splits: int = 1
    skips: bool = False

    @classmethod
    def suits(cls, job: Job) -> bool:
        return has_thin_products(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        job = summed(job)
        for regions, chunk in ((job.streamed_regions, CHUNK), (job.streamed_regions, SHORT_CHUNK), (job.regions, 0)):
            if isinstance(regions, Regions):
                for sizes in thin_tiles(job, regions, BLOCK):
                    tiling = Tiling(regions, sizes, chunk)
                    yield from (cls(sizes, chunk, n, usual_skips(job, tiling)) for n in usual_splits(job, tiling))

    @property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self.tile, self.chunk, (), (), splits=self.splits, skips=self.skips)

    def supports(self, job: Job) -> Verdict:
        return self._pipeline.supports(summed(job))

    def estimate(self, job: Job) -> float:
        return self._pipeline.estimate(summed(job))

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return self._pipeline.temporaries(summed(job))

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        return self._pipeline.program(summed(job), tensors)
