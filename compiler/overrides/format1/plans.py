"""Fits a plan of format 1 to a model. What cannot be followed is left to the planner, with a notice."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sketchfuse.codegen.schedule import Schedule
from sketchfuse.codegen.target import Target
from sketchfuse.ir import ops
from sketchfuse.ir.arguments import suggestion
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.analysis import analyse
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Graph, Node

from ...fusion.grouping import Group, Grouping
from ...fusion.policies import Policy, merge_by_cost
from ...planning import Settings, fuse, make_scheduler, run_passes
from ..imposed import PlanEntry, PlanFile, components_of
from ..tuning_log import Config
from .configs import is_retired, migrated_schedule, with_gained_fields
from .names import Components, match_names

_MOST_LISTED = 5


class PlanWarning(UserWarning):
    """Some of a plan of format 1 has no counterpart."""


@dataclass(frozen=True)
class OldPlanFile:
    path: Path
    plan: PlanFile

    def imposed_on(self, settings: Settings) -> Settings:
        as_written = self.plan.imposed_on(settings)

        def fit(graph: Graph, target: Target) -> Settings:
            migration = _Migration(self.plan.entries, run_passes(graph, as_written), target, as_written)
            entries = migration.entries()
            if migration.notices:
                lines = (
                    f"{self.path} has format 1, and not all of it applies; `explain --plan` writes what was made of it",
                    *_abridged(migration.notices, "notices"),
                )
                warnings.warn("\n  ".join(lines), PlanWarning, stacklevel=2)
            return replace(self.plan, entries=entries).imposed_on(settings)

        return replace(as_written, fit=fit)


class _Migration:
    """`graph` is of components, and `settings` impose the plan as it is written."""

    def __init__(self, entries: Sequence[PlanEntry], graph: Graph, target: Target, settings: Settings) -> None:
        self._entries, self._graph, self._settings = entries, graph, settings
        self._scheduler = make_scheduler(target, settings)
        self._components = Components(graph)
        self.notices: list[str] = []

    def entries(self) -> tuple[PlanEntry, ...]:
        """A plan that can be obeyed to the letter."""
        grouping, members = self._as_written() or self._regrouped()
        kernels = (group for group in grouping.groups if group.is_kernel)
        found = {group: PlanEntry("the plan", tuple(components_of(group.sketch)), None, {}) for group in kernels}
        for entry, nodes in zip(self._entries, members, strict=True):
            groups = dict.fromkeys(map(grouping.owner, nodes)) if entry.schedule else {}
            for group in groups:
                schedule = self._schedule(entry, group)
                if isinstance(schedule, Schedule):
                    found[group] = replace(found[group], schedule=schedule.name, config=Config.of(schedule).table)
                elif len(groups) == 1:
                    self.notices.append(f"{entry.place} keeps its grouping, but not its schedule: {schedule.reason}")
        return tuple(found.values())

    def _schedule(self, entry: PlanEntry, group: Group) -> Schedule | Verdict:
        job, scheduler = group.job, self._scheduler
        entry = replace(entry, config=with_gained_fields(entry.schedule, entry.config))
        found = migrated_schedule(entry, job, scheduler)
        is_known = any(template.name == entry.schedule for template in scheduler.templates)
        if isinstance(found, Verdict) and not is_known and not is_retired(entry.schedule, job, scheduler):
            raise UserError(entry.broken(found))  # It is misspelt, or its plug-in is not loaded.
        return found

    def _as_written(self) -> tuple[Grouping, list[list[Node]]] | None:
        """The grouping and each entry's components, if the names seem to mean what they did."""
        by_name = self._components.by_name
        named = {name for entry in self._entries for name in entry.components}
        if not any(self._may_be_new(node) for name, node in by_name.items() if name not in named):
            with suppress(UserError):
                grouping = fuse(self._graph, self._scheduler, self._settings)
                return grouping, [[by_name[name] for name in entry.components] for entry in self._entries]
        return None

    def _may_be_new(self, node: Node) -> bool:
        """If so, a plan that leaves it out does not mean it to run alone."""
        if node.source and isinstance(node.source.operator, ops.ConvTranspose | ops.Resize):
            return node in self._components.inner
        # Release 1 merged neighbouring scales and shifts wherever they stood.
        steps = (node, *self._graph.readers.get(node.output, ()))
        return "fold-scales" not in self._settings.disable and len(steps) == 2 and all(map(_is_scale_or_shift, steps))

    def _regrouped(self) -> tuple[Grouping, list[list[Node]]]:
        """Each entry is one kernel if it can be, and never shares one with another. The cost policy does the rest."""
        self.notices += self._departures()
        members = [list(match.values()) for match in self._matches]
        wholes = [[*nodes, *self._components.between(nodes, self._unmatched)] for nodes in members]
        owners = {node: number for number, nodes in enumerate(wholes) for node in nodes}
        refusals: dict[int, Verdict] = {}

        def keep_apart(sketch: Sketch) -> Verdict:
            numbers = {owners[node] for node in sketch.nodes if node in owners}
            if len(numbers) > 1:
                return Verdict("plan", "the plan has these in different sketches")
            # Such a kernel is legal, but may be very slow, and would lose the entry's schedule.
            if numbers and not self._unmatched.keys().isdisjoint(sketch.nodes):
                roots = sum(root not in self._unmatched for root in sketch.roots)
                if analyse(sketch).form is Form.COMPOUND and (roots < 2 or roots < len(sketch.roots)):
                    return Verdict("plan", "the components that it has gained need a stage of their own")
            return ACCEPTED

        def choose(grouping: Grouping) -> None:
            for number, nodes in enumerate(wholes):
                if len(nodes) > 1 and (proposal := grouping.propose(*map(grouping.owner, nodes))):
                    grouping.merge(proposal)
                elif len(nodes) > 1:
                    refusals[number] = proposal.verdict
            merge_by_cost(grouping)

        policy = Policy("the plan", choose, (keep_apart,))
        grouping = fuse(self._graph, self._scheduler, replace(self._settings, fusion=policy))
        for number, verdict in refusals.items():
            if (count := len(set(map(grouping.owner, members[number])))) > 1:
                self.notices.append(f"{self._entries[number].place} is now {count} kernels: {verdict.reason}")
        return grouping, members

    @cached_property
    def _matches(self) -> list[dict[str, Node]]:
        return match_names(self._entries, self._components)

    @cached_property
    def _unmatched(self) -> Mapping[Node, str]:
        matched = {node for match in self._matches for node in match.values()}
        return {node: name for name, node in self._components.by_name.items() if node not in matched}

    def _departures(self) -> Iterator[str]:
        if self._unmatched:
            yield f"the cost model placed {_listed([*self._unmatched.values()])}, which the plan does not name"
        results = [name for node, name in self._unmatched.items() if node not in self._components.inner]
        for entry, match in zip(self._entries, self._matches, strict=True):
            if lost := [name for name in entry.components if name not in match]:
                yield f"{entry.place}: the model has no component for {_listed(lost)}{suggestion(lost[0], results)}"


def _is_scale_or_shift(node: Node) -> bool:
    """By a constant with several values."""
    is_constant = any(value.data is not None and value.data.size > 1 for value in node.inputs)
    return is_constant and isinstance(node.operator, ops.Add | ops.Mul)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(_abridged(list(map(repr, names)), "components"))


def _abridged(items: Sequence[str], noun: str) -> Sequence[str]:
    if len(items) <= _MOST_LISTED + 1:
        return items
    return (*items[:_MOST_LISTED], f"and {len(items) - _MOST_LISTED} more {noun}")
