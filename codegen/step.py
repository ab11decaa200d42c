"""A sketch with its schedule, and the tensors that the schedule adds."""

from dataclasses import dataclass

from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Value

from . import cost
from .schedule import Job, Schedule


@dataclass(frozen=True, eq=False)
class Step:
    """One kernel."""

    name: str
    job: Job
    schedule: Schedule
    estimate: cost.Estimate
    origins: tuple[str, ...]
    packed: tuple[Value, ...] = ()
    temporaries: tuple[Value, ...] = ()

    @property
    def sketch(self) -> Sketch:
        return self.job.sketch

    @property
    def is_packing(self) -> bool:
        """Whether it only packs an operand for another step, and is no part of the model."""
        return not self.job.may_pack

    @property
    def tensors(self) -> tuple[Value, ...]:
        return (*self.sketch.inputs, *self.sketch.outputs, *self.packed, *self.temporaries)
