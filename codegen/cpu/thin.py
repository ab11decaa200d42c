"""Configs for sketches whose matmuls have few rows, such as attention for one query."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.tiling import Tiling

from ..kernels.thin import ThinSchedule, summed, thin_tiles
from ..schedule import Job
from .pipeline import Pipeline, usual_skips, usual_splits

CHUNK = BLOCK = 256
"""Long enough for the prefetcher to get ahead in each operand before the kernel turns to the other."""
SHORT_CHUNK = 64
"""For a stream that must be split finely to give every core a part."""


@dataclass(frozen=True)
class Thin(ThinSchedule):
    splits: int = 1
    skips: bool = False

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        job = summed(job)
        for regions, chunk in ((job.streamed_regions, CHUNK), (job.streamed_regions, SHORT_CHUNK), (job.regions, 0)):
            if isinstance(regions, Regions):
                for sizes in thin_tiles(job, regions, BLOCK):
                    tiling = Tiling(regions, sizes, chunk)
                    for splits in usual_splits(job, tiling):
                        yield cls(sizes, chunk, splits, usual_skips(job, tiling))

    def _pipeline(self) -> Pipeline:
        return Pipeline(self.tile, self.chunk, (), (), splits=self.splits, skips=self.skips)
