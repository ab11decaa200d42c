"""Configs for sketches whose matmuls have few rows, such as attention for one query."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.tiling import Tiling
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.types import TensorType

from ..kernels.thin import has_thin_products, summed, thin_tiles
from ..kernels.tilings import split_counts
from ..schedule import Job, Tensors, TileSchedule
from ..tile.operations import TileProgram
from .limits import profile, usual_group_size
from .pipeline import Pipeline

CHUNK = BLOCK = 64
GROUPS_FOR_A_UNIT = 4


@dataclass(frozen=True)
class Thin(TileSchedule):
    """A pipeline in which each matmul is a reduction. Its output has one more axis, of extent 1, before the last."""

    name = "thin"
    tile: tuple[int, ...]
    chunk: int
    items: int
    splits: int = 1

    @classmethod
    def suits(cls, job: Job) -> bool:
        # It would be a launch of its own, in the middle of a stretch.
        return not profile(job).is_in_stretch and has_thin_products(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        job, groups = summed(job), GROUPS_FOR_A_UNIT * profile(job).compute_units
        for regions, chunk in ((job.streamed_regions, CHUNK), (job.regions, 0)):
            if isinstance(regions, Regions):
                for sizes in thin_tiles(job, regions, BLOCK):
                    for splits in split_counts(job, Tiling(regions, sizes, chunk), groups):
                        yield cls(sizes, chunk, usual_group_size(job), splits)

    @property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self.tile, self.chunk, self.items, (), (), (), splits=self.splits)

    def supports(self, job: Job) -> Verdict:
        return self._pipeline.supports(summed(job))

    def estimate(self, job: Job) -> float:
        return self._pipeline.estimate(summed(job))

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return self._pipeline.temporaries(summed(job))

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        return self._pipeline.program(summed(job), tensors)
