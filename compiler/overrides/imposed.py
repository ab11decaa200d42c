"""Makes planning obey a plan: which components share a kernel, and each kernel's schedule."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from sketchfuse.codegen.plan.scheduler import Choice, Scheduler
from sketchfuse.codegen.schedule import Job, Schedule
from sketchfuse.ir import ops
from sketchfuse.ir.arguments import attribute_types, checked_attribute, suggestion
from sketchfuse.ir.errors import UserError, ValidationError
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Node

from ..fusion.grouping import Grouping
from ..fusion.policies import Policy
from ..planning import Settings, make_scheduler
from ..system.documents import check_keys, toml_text


def components_of(sketch: Sketch) -> list[str]:
    """Index maps are left out: each sketch that reads one holds it."""
    return [node.output.name for node in sketch.nodes if not is_floating(node)]


def is_address_arithmetic(node: Node) -> bool:
    return is_floating(node) or isinstance(node.operator, ops.Concat)


@dataclass(frozen=True)
class PlanEntry:
    place: str
    components: tuple[str, ...]
    schedule: str | None
    config: Mapping[str, Any]

    def broken(self, verdict: Verdict) -> str:
        return f"{self.place} breaks the rule {verdict.rule!r}: {verdict.reason}"


@dataclass(frozen=True)
class PlanFile:
    disable: frozenset[str]
    entries: tuple[PlanEntry, ...]

    def imposed_on(self, settings: Settings) -> Settings:
        """Settings under which planning gives this plan, or says which rule it breaks."""
        settings = replace(settings, disable=settings.disable | self.disable)
        by_component = {name: entry for entry in self.entries for name in entry.components}

        def schedule(job: Job) -> Schedule | None:
            entry = by_component.get(components_of(job.sketch)[0])
            if entry is None or entry.schedule is None:
                return settings.schedules(job) if settings.schedules else None
            found = schedule_of(entry, job, make_scheduler(job.target, settings))
            if isinstance(found, Verdict):
                raise UserError(entry.broken(found))
            return found

        return replace(settings, fusion=Policy("the plan", self._group), schedules=schedule)

    def _group(self, grouping: Grouping) -> None:
        nodes = {node.output.name: node for node in grouping.graph.nodes}
        for entry in self.entries:
            for name in entry.components:
                if name not in nodes:
                    raise UserError(
                        f"{entry.place}: the model has no component {name!r} under these options; "
                        f"`sketchfuse explain --plan` lists them{suggestion(name, nodes)}"
                    )
                if is_floating(nodes[name]) or (is_address_arithmetic(nodes[name]) and len(entry.components) == 1):
                    raise UserError(
                        f"{entry.place}: {name!r} is only address arithmetic, and no kernel's own; remove it"
                    )
            if len(entry.components) > 1:
                proposal = grouping.propose(*(grouping.owner(nodes[name]) for name in entry.components))
                if not proposal:
                    raise UserError(entry.broken(proposal.verdict))
                grouping.merge(proposal)


def schedule_of(entry: PlanEntry, job: Job, scheduler: Scheduler) -> Schedule | Verdict:
    """The cheapest schedule that has the entry's config, or why there is none. Raises `UserError` for a bad field."""
    suited = {template.name: template for template in reversed(scheduler.templates) if template.suits(job)}
    template = suited.get(entry.schedule or "")
    candidates = (list(template.candidates(job)) or _spelled_out(template, entry)) if template else []
    if not candidates:
        others = ", ".join(name for name, other in suited.items() if list(other.candidates(job)))
        reason = f"no template {entry.schedule!r} builds this sketch for {job.target.name}; use {others}, or name none"
        return Verdict("schedule", reason)
    check_config(entry, asdict(candidates[0]))
    config = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.config.items()}
    schedules = dict.fromkeys(replace(candidate, **config) for candidate in candidates)
    judged = [scheduler.price(job, schedule) for schedule in schedules]
    if choices := [choice for choice in judged if isinstance(choice, Choice)]:
        return min(choices, key=lambda choice: choice.seconds).schedule
    return next(verdict for verdict in judged if isinstance(verdict, Verdict))


def _spelled_out(template: type[Schedule], entry: PlanEntry) -> list[Schedule]:
    """A whole config needs no candidate to complete it. Sharing weights can pick one that its template never offers."""
    types = attribute_types(template)
    if entry.config.keys() != types.keys():
        return []
    try:
        return [template(**{key: checked_attribute(key, value, types[key]) for key, value in entry.config.items()})]
    except ValidationError as error:
        raise UserError(f"{entry.place}, config: {error}") from None


def check_config(entry: PlanEntry, example: Mapping[str, Any]) -> None:
    """Refuses a field that the example lacks, or holds with another type."""
    place = f"{entry.place}, config"
    kinds = {key: list if isinstance(value, tuple) else type(value) for key, value in example.items()}
    check_keys(entry.config, kinds, place)
    for key, value in entry.config.items():
        if isinstance(value, list) and example[key] and set(map(type, value)) - set(map(type, example[key])):
            raise UserError(f"{place}: {key} must be a list like {toml_text(example[key])}")
