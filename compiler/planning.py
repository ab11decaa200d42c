"""From a graph of operators to a plan. Nothing here loads TVM."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from sketchfuse.codegen.plan.forms import Forms
from sketchfuse.codegen.plan.planner import Plan, make_plan
from sketchfuse.codegen.plan.scheduler import Choice, CostModel, Scheduler, built_in_templates, own_estimate
from sketchfuse.codegen.schedule import Job, Schedule
from sketchfuse.codegen.target import Target
from sketchfuse.codegen.target.cpu import CpuTarget
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.rules import Rule
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.types import DType
from sketchfuse.ir.verifier import verify

from . import passes
from .fusion.grouping import Group, Grouping
from .fusion.hosted import block_rules, merge_loop_bodies
from .fusion.kinds import MERGES, forbid
from .fusion.policies import POLICIES, Policy
from .fusion.reasons import decisions
from .passes.blocks import cut_into_blocks, in_each_block
from .passes.copies import add_copies
from .passes.state import put_growing_axes_first
from .passes.tables import tie_tables

KINDS = (
    *MERGES,
    "index-maps",
    "concat",
    *passes.OPTIONAL,
    "tie-tables",
    "winograd",
    "thin",
    "masks",
    "splits",
    "layouts",
    "stretches",
)
"""What `--disable` takes: kinds of fusion, passes, and the templates that are algorithms of their own."""

Observer = Callable[[str, Graph], None]
"""Shown the graph after each pass."""


@dataclass(frozen=True)
class Settings:
    fusion: Policy = POLICIES["cost"]
    disable: frozenset[str] = frozenset()
    precision: DType = DType.F32
    fast_math: bool = False
    pack_at_load: bool = False
    """Store weights as the model has them, and pack them in prepare-stage kernels."""
    rules: tuple[Rule, ...] = ()
    templates: tuple[type[Schedule], ...] = ()
    """These and `rules` add to the built-in ones."""
    cost_model: CostModel = own_estimate
    schedules: Callable[[Job], Schedule | None] | None = None
    """Overrules the choice of a finished sketch's schedule, as a plan file or a tuning log does."""
    forms: Forms = field(default_factory=dict)
    """Of the weights that this variant shares with others."""
    fit: "Callable[[Graph, Target], Settings] | None" = None
    """Set where the settings depend on the model, as those of a plan in an earlier format do."""

    def fitted_to(self, graph: Graph, target: Target) -> "Settings":
        return self.fit(graph, target) if self.fit else self


def plan_graph(graph: Graph, target: Target, settings: Settings | None = None, observe: Observer | None = None) -> Plan:
    settings = settings or Settings()
    scheduler = make_scheduler(target, settings)
    graph = run_passes(graph, settings, observe)
    if not settings.pack_at_load and "tie-tables" not in settings.disable:
        graph, scheduler = tie_tables(graph, scheduler)
    grouping = fuse(graph, scheduler, settings)
    plan = plan_groups(grouping, scheduler, settings)
    return replace(plan, decisions=tuple(decisions(grouping, settings.fusion.name)))


def plan_groups(grouping: Grouping, scheduler: Scheduler, settings: Settings) -> Plan:
    chosen = [(group.job, _choice(group, scheduler, settings)) for group in grouping.groups if group.is_kernel]
    return make_plan(grouping.graph, chosen, scheduler, settings.pack_at_load)


def fuse(graph: Graph, scheduler: Scheduler, settings: Settings, *watchers: Rule) -> Grouping:
    """Group a graph of components. `watchers` are rules that are asked before those of the settings."""
    policy = settings.fusion
    before_ours, after_ours = (policy.rules, ()) if policy.keeps_operators_apart else ((), policy.rules)
    rules = (forbid(settings.disable), *watchers, *after_ours, *settings.rules)
    grouping = Grouping(graph, scheduler, rules, first_rules=(*block_rules(graph), *before_ours))
    policy.choose(grouping)
    merge_loop_bodies(grouping, policy)
    return grouping


def make_scheduler(target: Target, settings: Settings) -> Scheduler:
    if unknown := settings.disable.difference(KINDS):
        raise UserError(f"--disable: {min(unknown)!r} is not one of {', '.join(KINDS)}")
    if settings.precision not in (DType.F32, DType.BF16 if isinstance(target, CpuTarget) else DType.F16):
        raise UserError(
            f"--precision {settings.precision} is not built for this target; use bf16 on a CPU, f16 on OpenCL"
        )
    if "stretches" in settings.disable and not isinstance(target, CpuTarget):
        target = replace(target, stretch_items=0)
    templates = (*settings.templates, *built_in_templates(target))
    enabled = tuple(template for template in templates if template.name not in settings.disable)
    arithmetic = settings.precision, settings.fast_math
    return Scheduler(target, enabled, *arithmetic, settings.cost_model, settings.disable, settings.forms)


def scheduler_of(plan: Plan, settings: Settings) -> Scheduler:
    """One that chooses as the plan's own did, for fusing its graph again."""
    return make_scheduler(plan.target, replace(settings, forms=plan.forms))


def run_passes(graph: Graph, settings: Settings, observe: Observer | None = None) -> Graph:
    """The graph of components that fusion starts from."""
    apart = settings.fusion.keeps_operators_apart
    copies = partial(
        add_copies,
        fuse_index_maps=not apart and "index-maps" not in settings.disable,
        concat_in_place=not apart and "concat" not in settings.disable,
    )
    verify(graph, "reading the model")
    graph = cut_into_blocks(put_growing_axes_first(graph))
    sequence: dict[str, passes.Pass] = {**passes.REQUIRED, **passes.OPTIONAL, "copies": copies}
    for name, run in sequence.items():
        if name not in settings.disable:
            before, graph = graph, in_each_block(graph, run)
            verify(graph, f"the pass {name}", before)
            if observe:
                observe(name, graph)
    return graph


def _choice(group: Group, scheduler: Scheduler, settings: Settings) -> Choice:
    forced = settings.schedules(group.job) if settings.schedules else None
    choice = group.choice if forced is None else scheduler.price(group.job, forced)
    if not isinstance(choice, Choice):
        raise UserError(f"the sketch of {group.sketch.outputs[-1].name!r} cannot use {forced}: {choice}")
    return choice
