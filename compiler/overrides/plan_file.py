"""Plans as TOML that a person can edit: which components share a kernel, and each kernel's schedule."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.plan.scheduler import Choice, Scheduler
from sketchfuse.codegen.schedule import Job, Schedule
from sketchfuse.ir import ops
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.fusion.verdict import Verdict

from .. import passes
from ..frontends.arguments import suggestion
from ..fusion.grouping import Grouping
from ..fusion.policies import Policy
from ..planning import KINDS, Settings, make_scheduler
from ..system.documents import check_keys, read_document, toml_text

FORMAT = 1
_HEADER = """\
# A sketchfuse plan, for --fusion. Move a component's name to another sketch to fuse it there.
# A component that no sketch names runs alone. Leave out a schedule, or part of a config, to have it chosen."""
_TOP_KEYS = {"format": int, "disable": list, "sketch": list}
_SKETCH_KEYS = {"components": list, "schedule": str, "config": dict}


def plan_text(plan: Plan, settings: Settings) -> str:
    # The components and their names depend on which passes ran.
    copies = {"index-maps", "concat"}
    disable = (settings.disable & {*passes.OPTIONAL, *copies}) | (
        copies if settings.fusion.keeps_operators_apart else set()
    )
    lines = [_HEADER, f"format = {FORMAT}", f"disable = {toml_text(sorted(disable))}"]
    for step in plan.steps:
        if step.job.may_pack:
            names = components_of(step.sketch)
            operators = ", ".join(node.operator.name for node in step.sketch.nodes if not is_floating(node))
            lines += ["", f"[[sketch]]  # {step.name}: {operators}", f"components = {toml_text(names)}"]
            lines += [f"schedule = {toml_text(step.schedule.name)}", f"config = {toml_text(asdict(step.schedule))}"]
    return "\n".join(lines) + "\n"


def components_of(sketch: Sketch) -> list[str]:
    """Index maps are left out: each sketch that reads one holds it."""
    return [node.output.name for node in sketch.nodes if not is_floating(node)]


@dataclass(frozen=True)
class PlanEntry:
    place: str
    components: tuple[str, ...]
    schedule: str | None
    config: Mapping[str, Any]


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
            return schedule_of(entry, job, make_scheduler(job.target, settings))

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
                if is_floating(nodes[name]) or isinstance(nodes[name].operator, ops.Concat):
                    raise UserError(
                        f"{entry.place}: {name!r} is only address arithmetic, and no kernel's own; remove it"
                    )
            if len(entry.components) > 1:
                proposal = grouping.propose(*(grouping.owner(nodes[name]) for name in entry.components))
                if not proposal:
                    raise _broken(entry, proposal.verdict)
                grouping.merge(proposal)


def _broken(entry: PlanEntry, verdict: Verdict) -> UserError:
    return UserError(f"{entry.place} breaks the rule {verdict.rule!r}: {verdict.reason}")


def schedule_of(entry: PlanEntry, job: Job, scheduler: Scheduler) -> Schedule:
    offers = {each.name: list(each.candidates(job)) for each in reversed(scheduler.templates) if each.suits(job)}
    if not (candidates := offers.get(entry.schedule or "")):
        others = ", ".join(name for name, offered in offers.items() if offered)
        reason = f"no template {entry.schedule!r} builds this sketch for {job.target.name}; use {others}, or name none"
        raise _broken(entry, Verdict("schedule", reason))
    example = {key: list(each) if isinstance(each, tuple) else each for key, each in asdict(candidates[0]).items()}
    check_keys(entry.config, {key: type(each) for key, each in example.items()}, f"{entry.place}, config")
    config = {key: tuple(each) if isinstance(each, list) else each for key, each in entry.config.items()}
    for key, each in config.items():
        if isinstance(each, tuple) and example[key] and {type(item) for item in each} - set(map(type, example[key])):
            raise UserError(f"{entry.place}, config: {key} must be a list like {toml_text(example[key])}")
    judged = [scheduler.price(job, each) for each in dict.fromkeys(replace(each, **config) for each in candidates)]
    if choices := [each for each in judged if isinstance(each, Choice)]:
        return min(choices, key=lambda choice: choice.seconds).schedule
    raise _broken(entry, next(each for each in judged if isinstance(each, Verdict)))


def read_plan(path: Path) -> PlanFile:
    document = read_document(path, "a plan", FORMAT, "`sketchfuse explain --plan` writes a plan to start from")
    check_keys(document, _TOP_KEYS, str(path))
    for kind in document.get("disable", ()):
        if kind not in KINDS:
            raise UserError(f"{path}: disable has {kind!r}, which is not one of {', '.join(KINDS)}")
    entries = [_entry(table, f"{path}: sketch {number}") for number, table in enumerate(document.get("sketch", ()), 1)]
    seen: dict[str, int] = {}
    for number, entry in enumerate(entries, 1):
        for name in entry.components:
            if seen.setdefault(name, number) != number:
                raise UserError(f"{entry.place}: {name!r} is in sketch {seen[name]} too; a component runs once")
    return PlanFile(frozenset(document.get("disable", ())), tuple(entries))


def _entry(table: Any, place: str) -> PlanEntry:
    if not isinstance(table, dict):
        raise UserError(f"{place}: each sketch starts with a line [[sketch]]")
    check_keys(table, _SKETCH_KEYS, place)
    if "components" not in table or not all(isinstance(name, str) for name in table["components"]):
        raise UserError(f'{place}: list its components, as in components = ["conv", "relu"]')
    if "config" in table and "schedule" not in table:
        raise UserError(f"{place}: a config belongs to a schedule; name the schedule, or remove the config")
    components = tuple(dict.fromkeys(table["components"]))
    start = f" (from {components[0]!r})" if components else ""
    return PlanEntry(place + start, components, table.get("schedule"), table.get("config", {}))
