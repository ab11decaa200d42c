"""What there is to choose for one variant of a model: its sketches, and its close fusion choices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.plan.scheduler import Choice, Scheduler
from sketchfuse.codegen.schedule import Job
from sketchfuse.codegen.step import Step
from sketchfuse.codegen.target import Target
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.printer import type_text

from ..fusion.grouping import Grouping
from ..overrides.imposed import components_of
from ..overrides.tuned import takes_fusion_choices, tuned
from ..overrides.tuning_keys import FUSION, SKETCH, Site, digest, site_of
from ..overrides.tuning_log import Changes, Config, Option
from ..planning import Settings, fuse, plan_graph, plan_groups, scheduler_of
from . import candidates


class Kernel(NamedTuple):
    site: Site
    step: Step
    names: tuple[str, ...]
    """Its own, and those of the kernels that pack its operands on each run."""
    components: frozenset[str]


def kernels_of(plan: Plan) -> list[Kernel]:
    kernels, names = [], []
    for step in plan.steps:
        names.append(step.name)
        if not step.is_packing:
            kernels.append(Kernel(site_of(SKETCH, step.job), step, tuple(names), frozenset(components_of(step.sketch))))
            names = []
    return kernels


@dataclass(frozen=True)
class Tunable:
    job: Job
    ranking: Sequence[Choice]
    estimated: float
    """Over all its kernels."""

    @property
    def default(self) -> Config:
        return Config.of(self.ranking[0].schedule)


@dataclass(frozen=True, eq=False)
class Space:
    """`settings` hold no tuning."""

    graph: Graph
    target: Target
    settings: Settings
    _surveys: dict[frozenset[tuple[Site, Option]], dict[Site, Tunable]] = field(default_factory=dict)
    """What `sketches` has found, by the fusion choices."""

    @cached_property
    def untuned(self) -> Plan:
        return plan_graph(self.graph, self.target, self.settings)

    @cached_property
    def identity(self) -> str:
        return digest("\n".join(f"{' '.join(kernel.site)} {kernel.step.schedule}" for kernel in self.kernels))

    @property
    def title(self) -> str:
        inputs = ", ".join(type_text(value.type) for value in self.graph.inputs)
        return f"{self.graph.name}({inputs}) on {self.target.name}"

    def plan(self, changes: Changes) -> Plan:
        """What compiling gives under these changes. The passes are not run again, nor their constants copied."""
        if not changes:
            return self.untuned
        settings = tuned(self.settings, self.target, changes)
        return plan_groups(fuse(self.untuned.graph, self.scheduler, settings), self.scheduler, settings)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return kernels_of(self.untuned)

    @cached_property
    def scheduler(self) -> Scheduler:
        return scheduler_of(self.untuned, self.settings)

    @cached_property
    def _grouping(self) -> Grouping | None:
        return fuse(self.untuned.graph, self.scheduler, self.settings) if takes_fusion_choices(self.settings) else None

    @cached_property
    def merges(self) -> dict[Site, set[str]]:
        """The components of every legal merge that the policy prices."""
        found: defaultdict[Site, set[str]] = defaultdict(set)
        for proposal in self._grouping.proposals if self._grouping else ():
            if proposal.merged:
                found[site_of(FUSION, proposal.merged.job)].update(components_of(proposal.merged.sketch))
        return dict(found)

    @cached_property
    def fusions(self) -> dict[Site, candidates.Fusion]:
        """The largest first."""
        found = candidates.close_fusions(self._grouping) if self._grouping else {}
        return dict(sorted(found.items(), key=lambda item: item[1].seconds, reverse=True))

    def sketches(self, changes: Changes) -> dict[Site, Tunable]:
        """Those that the changes' fusion choices lead to, but for the ones whose schedule a plan file names."""
        fusions = {site: option for site, option in changes.items() if site.kind == FUSION}
        if (key := frozenset(fusions.items())) not in self._surveys:
            steps: defaultdict[Site, list[Step]] = defaultdict(list)
            for kernel in kernels_of(self.plan(fusions)):
                if not (self.settings.schedules and self.settings.schedules(kernel.step.job)):
                    steps[kernel.site].append(kernel.step)
            self._surveys[key] = {site: self._tunable(alike) for site, alike in steps.items()}
        return self._surveys[key]

    def _tunable(self, alike: Sequence[Step]) -> Tunable:
        job, seconds = alike[0].job, alike[0].estimate.seconds
        return Tunable(job, candidates.ranked(job, self.scheduler), seconds * len(alike))
