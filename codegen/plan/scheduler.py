"""Chooses a sketch's schedule: the cheapest config that some template supports."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.types import DType

from .. import cpu, opencl
from ..schedule import Job, Schedule
from ..target import Target
from ..target.cpu import CpuTarget

CostModel: TypeAlias = Callable[[Job, Schedule], float]
"""Seconds for one run."""


def built_in_templates(target: Target) -> tuple[type[Schedule], ...]:
    return cpu.TEMPLATES if isinstance(target, CpuTarget) else opencl.TEMPLATES


def own_estimate(job: Job, schedule: Schedule) -> float:
    return schedule.estimate(job)


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    seconds: float


@dataclass(frozen=True, eq=False)
class Scheduler:
    target: Target
    templates: tuple[type[Schedule], ...]
    precision: DType = DType.F32
    fast_math: bool = False
    cost_model: CostModel = own_estimate
    disabled: frozenset[str] = frozenset()
    _chosen: dict[Hashable, Choice | Verdict] = field(default_factory=dict)

    def job(self, sketch: Sketch, may_pack: bool = True) -> Job:
        return Job(sketch, self.target, self.precision, self.fast_math, may_pack, self.disabled)

    def choose(self, job: Job) -> Choice | Verdict:
        """The best choice, or why there is none."""
        key = job.sketch.signature, job.may_pack, tuple(value in job.channels_last for value in job.sketch.inputs)
        if key not in self._chosen:
            ranked = self.rank(job)
            self._chosen[key] = ranked if isinstance(ranked, Verdict) else ranked[0]
        return self._chosen[key]

    def rank(self, job: Job) -> list[Choice] | Verdict:
        """Every config that can be built, the cheapest first, or why there is none."""
        suited = (template for template in self.templates if template.suits(job))
        judged = [self.price(job, schedule) for template in suited for schedule in template.candidates(job)]
        choices = sorted((each for each in judged if isinstance(each, Choice)), key=lambda each: each.seconds)
        refusals = (each for each in judged if isinstance(each, Verdict))
        return choices or next(refusals, Verdict("schedule", "no schedule for this target builds such a sketch"))

    def price(self, job: Job, schedule: Schedule) -> Choice | Verdict:
        if type(schedule) not in self.templates or not schedule.suits(job):
            return Verdict("schedule", f"the template {schedule.name} does not build this kind of sketch here")
        verdict = schedule.supports(job)
        return Choice(schedule, self.cost_model(job, schedule)) if verdict else verdict
