"""Plans as TOML that a person can edit: which components share a kernel, and each kernel's schedule."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.sketch import is_floating

from .. import passes
from ..planning import KINDS, Settings
from ..system.documents import check_keys, read_document, toml_text
from .format1.plans import OldPlanFile
from .imposed import PlanEntry, PlanFile, components_of

FORMAT = 2
_HEADER = """\
# A sketchfuse plan, for --fusion. Move a component's name to another sketch to fuse it there.
# A component that no sketch names runs alone. Leave out a schedule, or part of a config, to have it chosen."""
_TOP_KEYS = {"format": int, "disable": list, "sketch": list}
_SKETCH_KEYS = {"components": list, "schedule": str, "config": dict}


def plan_text(plan: Plan, settings: Settings) -> str:
    # The components and their names depend on which passes ran.
    copies = {"index-maps", "concat"}
    disable = settings.disable & {*passes.OPTIONAL, *copies}
    if settings.fusion.keeps_operators_apart:
        disable |= copies
    lines = [_HEADER, f"format = {FORMAT}", f"disable = {toml_text(sorted(disable))}"]
    for step in plan.steps:
        if not step.is_packing:
            names = components_of(step.sketch)
            operators = ", ".join(node.operator.name for node in step.sketch.nodes if not is_floating(node))
            lines += ["", f"[[sketch]]  # {step.name}: {operators}", f"components = {toml_text(names)}"]
            lines += [f"schedule = {toml_text(step.schedule.name)}", f"config = {toml_text(asdict(step.schedule))}"]
    return "\n".join(lines) + "\n"


def read_plan(path: Path) -> PlanFile | OldPlanFile:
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
    plan = PlanFile(frozenset(document.get("disable", ())), tuple(entries))
    if document["format"] == FORMAT:
        return plan
    # Format 1 knew nothing of this pass, which would take away components that the plan names.
    return OldPlanFile(path, PlanFile(plan.disable | {"hoist-selections"}, plan.entries))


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
