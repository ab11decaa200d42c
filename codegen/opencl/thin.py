"""Configs for sketches whose matmuls have few rows, such as attention for one query."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.tiling import Tiling

from ..kernels.thin import ThinSchedule, summed, thin_tiles
from ..kernels.tilings import split_counts
from ..schedule import Job
from .limits import profile, usual_group_size
from .pipeline import Pipeline

CHUNK = BLOCK = 64
GROUPS_FOR_A_UNIT = 4


@dataclass(frozen=True)
class Thin(ThinSchedule):
    items: int
    splits: int = 1

    @classmethod
    def suits(cls, job: Job) -> bool:
        # It would be a launch of its own, in the middle of a stretch.
        return not profile(job).is_in_stretch and super().suits(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        job, groups = summed(job), GROUPS_FOR_A_UNIT * profile(job).compute_units
        for regions, chunk in ((job.streamed_regions, CHUNK), (job.regions, 0)):
            if isinstance(regions, Regions):
                for sizes in thin_tiles(job, regions, BLOCK):
                    for splits in split_counts(job, Tiling(regions, sizes, chunk), groups):
                        yield cls(sizes, chunk, usual_group_size(job), splits)

    def _pipeline(self) -> Pipeline:
        return Pipeline(self.tile, self.chunk, self.items, (), (), (), splits=self.splits)
