"""The state on which a fusion policy works."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sketchfuse.codegen.plan.layout import expected_channels_last
from sketchfuse.codegen.plan.scheduler import Choice, Scheduler
from sketchfuse.codegen.schedule import Job
from sketchfuse.ir import ops
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.analysis import analyse
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.rules import OUR_RULES, Rule, judge
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Graph, Node, Value


@dataclass(frozen=True, eq=False)
class Group:
    """The nodes that one kernel owns. Its sketch holds the index maps that they read as well."""

    nodes: tuple[Node, ...]
    job: Job
    choice: Choice | None
    """None for a concatenation by itself, which is no kernel: its operands are written in place."""

    @property
    def sketch(self) -> Sketch:
        return self.job.sketch

    @property
    def is_kernel(self) -> bool:
        return self.choice is not None

    @property
    def seconds(self) -> float:
        return self.choice.price if self.choice else 0


@dataclass(frozen=True)
class Proposal:
    """What merging some groups would give. It is true if the merge is legal, whether or not it pays."""

    parts: tuple[Group, ...]
    verdict: Verdict
    merged: Group | None = None

    def __bool__(self) -> bool:
        return bool(self.verdict)

    @property
    def saving(self) -> float:
        """Estimated seconds; negative if the merge would lose."""
        return sum(part.seconds for part in self.parts) - self.merged.seconds if self.merged else 0


class Grouping:
    """Starts with one group for each component. Groups are immutable: a merge retires its parts."""

    def __init__(
        self, graph: Graph, scheduler: Scheduler, rules: Sequence[Rule] = (), first_rules: Sequence[Rule] = ()
    ) -> None:
        """`rules` see only what ours accept. `first_rules` see everything, and so get to give their reason."""
        self.graph = graph
        self._scheduler = scheduler
        self._rules = (*first_rules, *OUR_RULES, *rules)
        self._channels_last = expected_channels_last(graph)
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        owned = [node for node in graph.nodes if not is_floating(node)]
        self._index_maps: dict[Node, set[Node]] = {}
        self._feeders: dict[Node, list[Node]] = {}
        self._consumers: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in owned:
            self._trace_operands(node)
        self._owners = {node: self._single(node) for node in owned}
        self._ranks = {self._owners[node]: number for number, node in enumerate(owned)}
        self._judged: dict[frozenset[Group], Proposal] = {}

    @property
    def groups(self) -> list[Group]:
        """In an order in which they can run."""
        return sorted(self._ranks, key=self._ranks.__getitem__)

    @property
    def proposals(self) -> list[Proposal]:
        """Every merge that has been judged so far."""
        return list(self._judged.values())

    def owner(self, node: Node) -> Group:
        """The group that now holds a node which is not an index map."""
        return self._owners[node]

    def current(self, group: Group) -> Group:
        """The group itself, or the one that it has been merged into."""
        return self._owners[group.nodes[0]]

    def is_current(self, proposal: Proposal) -> bool:
        """Whether none of its parts has been merged into another group since."""
        return all(self.current(part) is part for part in proposal.parts)

    def producers(self, group: Group) -> list[Group]:
        return self._others(group, (feeder for node in group.nodes for feeder in self._feeders[node]))

    def consumers(self, group: Group) -> list[Group]:
        return self._others(group, (consumer for node in group.nodes for consumer in self._consumers[node]))

    def edges(self) -> Iterator[tuple[Group, Group]]:
        """Each producer with each consumer, as they are when this is called."""
        return iter([(producer, group) for group in self.groups for producer in self.producers(group)])

    def propose(self, *groups: Group) -> Proposal:
        """Judge and price a merge, changing nothing."""
        parts = tuple(sorted({self.current(group) for group in groups}, key=self._ranks.__getitem__))
        key = frozenset(parts)
        known = self._judged.get(key)
        if known is not None and not known:
            return known
        if self._would_close_cycle(parts):
            self._judged[key] = Proposal(parts, Verdict("cycle", "another kernel must run between the two"))
        elif known is None or known.parts != parts:
            self._judged[key] = self._judge(parts) if known is None else replace(known, parts=parts)
        return self._judged[key]

    def adds_stages(self, *groups: Group) -> bool:
        """Whether a merge would have more loops than the most that a part has. This is far cheaper than its price."""
        parts = {self.current(group) for group in groups}
        if not any(part.sketch.roots for part in parts):
            return False
        if sum(not _only_reduces(part) for part in parts) > 1:
            return True
        merged = analyse(self._sketch(self._nodes_of(parts)))
        most = max(len(part.job.stages) if part.job.form is Form.COMPOUND else 1 for part in parts)
        return merged.form is Form.COMPOUND and (most == 1 or len(merged.stages) > most)

    def merge(self, proposal: Proposal) -> Group:
        """Carry out a legal proposal, made since the last merge."""
        parts, merged = proposal.parts, proposal.merged
        if merged is None or self._would_close_cycle(parts):
            raise UserError(f"a fusion policy tried a merge that is not legal: {proposal.verdict}")
        earlier, later = self._between(parts, self._feeders), self._between(parts, self._consumers)
        # Only the groups between the parts change rank: what the merged one needs goes first, what needs it last.
        ranks = sorted(self._ranks[group] for group in (*earlier, *parts, *later))
        for part in parts:
            del self._ranks[part]
        self._ranks |= zip((*earlier, merged), ranks, strict=False)
        self._ranks |= zip(reversed(later), reversed(ranks), strict=False)
        self._owners |= dict.fromkeys(merged.nodes, merged)
        return merged

    def _trace_operands(self, node: Node) -> None:
        index_maps, feeders = set(), []
        pending = list(node.inputs)
        while pending:
            producer = self.graph.producers.get(pending.pop())
            if producer is not None and is_floating(producer):
                index_maps.add(producer)
                pending += producer.inputs
            elif producer is not None:
                feeders.append(producer)
                self._consumers[producer].append(node)
        self._index_maps[node], self._feeders[node] = index_maps, feeders

    def _sketch(self, nodes: Sequence[Node]) -> Sketch:
        owned = set(nodes)

        def is_stored(value: Value) -> bool:
            return value in self.graph.returned or not owned.issuperset(self._consumers[self.graph.producers[value]])

        held = owned.union(*(self._index_maps[node] for node in nodes))
        outputs = tuple(node.output for node in nodes if is_stored(node.output))
        return Sketch(tuple(sorted(held, key=self._numbers.__getitem__)), outputs)

    def _job(self, nodes: Sequence[Node]) -> Job:
        job = self._scheduler.job(self._sketch(nodes))
        images = self._channels_last.intersection(job.sketch.inputs) if job.sketch.roots else None
        return replace(job, channels_last=images) if images else job

    def _single(self, node: Node) -> Group:
        job = self._job([node])
        if isinstance(node.operator, ops.Concat):
            return Group((node,), job, None)
        choice = self._scheduler.choose(job)
        if isinstance(choice, Verdict):
            raise UserError(f"cannot build node {', '.join(map(repr, node.origins))}: {choice.reason}")
        return Group((node,), job, choice)

    def _nodes_of(self, parts: Iterable[Group]) -> tuple[Node, ...]:
        return tuple(sorted((node for part in parts for node in part.nodes), key=self._numbers.__getitem__))

    def _judge(self, parts: tuple[Group, ...]) -> Proposal:
        nodes = self._nodes_of(parts)
        job = self._job(nodes)
        if not (verdict := judge(job.sketch, self._rules)):
            return Proposal(parts, verdict)
        choice = self._scheduler.choose(job)
        if isinstance(choice, Verdict):
            return Proposal(parts, choice)
        return Proposal(parts, ACCEPTED, Group(nodes, job, choice))

    def _others(self, group: Group, nodes: Iterable[Node]) -> list[Group]:
        return [other for other in dict.fromkeys(map(self._owners.__getitem__, nodes)) if other is not group]

    def _would_close_cycle(self, parts: tuple[Group, ...]) -> bool:
        """Whether a path leaves the parts and comes back.

        A walk from either end settles it, so the two take turns and the shorter ends both. Alone, one of them
        would visit every reader of a much-read tensor for each merge with one reader.
        """
        steps = zip(self._walk(parts, self._consumers), self._walk(parts, self._feeders), strict=False)
        return any(group not in parts and other in parts for both in steps for group, other in both)

    def _between(self, parts: tuple[Group, ...], links: Mapping[Node, list[Node]]) -> list[Group]:
        """The groups ranked among the parts that `links` lead to from them, in order."""
        low, high = self._ranks[parts[0]], self._ranks[parts[-1]]
        found = {other for _, other in self._walk(parts, links) if low < self._ranks[other] < high}
        return sorted(found.difference(parts), key=self._ranks.__getitem__)

    def _walk(self, parts: tuple[Group, ...], links: Mapping[Node, list[Node]]) -> Iterator[tuple[Group, Group]]:
        """The ends of each link that leaves the parts, or a group ranked among them that they lead to."""
        low, high = self._ranks[parts[0]], self._ranks[parts[-1]]
        if high - low < len(parts):
            return
        seen = set(parts)
        # From the part at the far end, every link leads out of the range.
        pending = list(parts[:-1] if links is self._consumers else parts[1:])
        while pending:
            group = pending.pop()
            for other in (self._owners[linked] for node in group.nodes for linked in links[node]):
                yield group, other
                if other not in seen and low < self._ranks[other] < high:
                    seen.add(other)
                    pending.append(other)


def _only_reduces(group: Group) -> bool:
    """Whether all its roots, if it has any, are reductions. Only those can share their loops with other roots."""
    return all(isinstance(root.operator, ops.Reduce) for root in group.sketch.roots)
