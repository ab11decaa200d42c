"""Chooses a sketch's schedule: the cheapest config that some template supports."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, replace
from typing import TypeAlias

from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.types import DType

from .. import cpu, opencl
from ..schedule import Job, Schedule
from ..target import Target
from ..target.cpu import CpuTarget
from .forms import Forms, bytes_apart, demands_on, weights_of

SECONDS_FOR_A_BYTE_APART = 1e-6
"""So much that no merge is worth a second copy of a weight."""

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
    penalty: float = 0
    """In seconds too, for needing weights in another form than the scheduler was given."""

    @property
    def price(self) -> float:
        return self.seconds + self.penalty


@dataclass(frozen=True, eq=False)
class Scheduler:
    target: Target
    templates: tuple[type[Schedule], ...]
    precision: DType = DType.F32
    fast_math: bool = False
    cost_model: CostModel = own_estimate
    disabled: frozenset[str] = frozenset()
    forms: Forms = field(default_factory=dict)
    _chosen: dict[Hashable, Choice | Verdict] = field(default_factory=dict)

    def job(self, sketch: Sketch, may_pack: bool = True) -> Job:
        return Job(sketch, self.target, self.precision, self.fast_math, may_pack, self.disabled)

    def choose(self, job: Job) -> Choice | Verdict:
        """The best choice, or why there is none."""
        layouts = tuple(value in job.channels_last for value in job.sketch.inputs)
        key = job.sketch.signature, job.may_pack, layouts, demands_on(job, self.forms)
        if key not in self._chosen:
            ranked = self.rank(job)
            self._chosen[key] = ranked if isinstance(ranked, Verdict) else self._keeping_to_forms(job, ranked)
        return self._chosen[key]

    def _keeping_to_forms(self, job: Job, ranked: list[Choice]) -> Choice:
        if not self.forms or not bytes_apart(job, ranked[0].schedule, self.forms):
            return ranked[0]
        found = []
        for choice in ranked:
            found.append(self._penalised(job, choice))
            if not found[-1].penalty:
                break
        # A template offers only the configs that suit this job best, and none of those may read the form.
        for example in dict.fromkeys(self.forms[key].example for key in weights_of(job).values() if key in self.forms):
            own = next((choice.schedule for choice in ranked if type(choice.schedule) is type(example)), example)
            if mixed := self._between(job, example, own):
                found.append(mixed)
        return min(found, key=lambda choice: choice.price)

    def _between(self, job: Job, start: Schedule, goal: Schedule) -> Choice | None:
        """`start`, with each setting of `goal` that makes it cheaper; None if none of those can be built."""
        changes = [{setting.name: getattr(goal, setting.name)} for setting in fields(start)]
        best: Choice | None = None
        for change in ({}, *changes):
            choice = self.price(job, replace(best.schedule if best else start, **change))
            if isinstance(choice, Choice):
                choice = self._penalised(job, choice)
                if best is None or choice.price < best.price:
                    best = choice
        return best

    def _penalised(self, job: Job, choice: Choice) -> Choice:
        return replace(choice, penalty=bytes_apart(job, choice.schedule, self.forms) * SECONDS_FOR_A_BYTE_APART)

    def rank(self, job: Job) -> list[Choice] | Verdict:
        """Every config that can be built, the cheapest first, or why there is none."""
        suited = (template for template in self.templates if template.suits(job))
        judged = [self.price(job, schedule) for template in suited for schedule in template.candidates(job)]
        choices = sorted((choice for choice in judged if isinstance(choice, Choice)), key=lambda choice: choice.seconds)
        refusals = (verdict for verdict in judged if isinstance(verdict, Verdict))
        return choices or next(refusals, Verdict("schedule", "no schedule for this target builds such a sketch"))

    def price(self, job: Job, schedule: Schedule) -> Choice | Verdict:
        if type(schedule) not in self.templates or not schedule.suits(job):
            return Verdict("schedule", f"the template {schedule.name} does not build this kind of sketch here")
        verdict = schedule.supports(job)
        return Choice(schedule, self.cost_model(job, schedule)) if verdict else verdict
