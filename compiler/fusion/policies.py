"""The built-in policies."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from sketchfuse.ir.fusion.acl import operator_group
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.rules import Rule, has_no_concat
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Source
from sketchfuse.ir.ops.components.contractions import Contraction

from .grouping import Group, Grouping, Proposal
from .kinds import kinds_in

SIBLING_REACH = 6
"""Among the readers of one tensor, how far apart two may stand and still be tried together."""
MAP_REACH = 2
"""The same among maps, in their order of running. Those far apart would keep their tensors alive for long."""


@dataclass(frozen=True)
class Policy:
    name: str
    choose: Callable[[Grouping], None]
    rules: tuple[Rule, ...] = ()
    """On top of ours."""
    keeps_operators_apart: bool = False
    """Whether Reshape, Concat and their like are kernels of their own, and not address arithmetic.

    The rules then speak of operators, and are asked before ours, so that a refusal is in their terms.
    """


def _merge_dependants(grouping: Grouping) -> None:
    """Make the merges that save time, the largest saving first.

    Kinds go in rounds. A prologue looks cheap while its nodes stand alone, but would take them from the
    epilogue or the row kernel where they are free; and compound kernels are only priced fairly when whole.
    """
    _merge_best(grouping, _neighbours_in_one_domain, _kinds_among("elementwise", "epilogue", "reductions"))
    _merge_best(grouping, _around_concatenations)
    _merge_best(grouping, _triples_around_rows, lambda merged: "attention" in kinds_in(merged.sketch))
    _merge_best(grouping, _siblings(grouping), lambda merged: merged.job.is_one_product)
    _merge_best(grouping, _neighbours_in_one_domain)
    _merge_best(grouping, _neighbours_and_triples)


def merge_by_cost(grouping: Grouping) -> None:
    """Maps share launches last, when none of them has a better place."""
    _merge_dependants(grouping)
    _merge_best(grouping, _nearby_maps(grouping))


def merge_most(grouping: Grouping) -> None:
    """Make the merges that pay, and then every other that is legal."""
    _merge_dependants(grouping)
    _merge_best(grouping, _around_concatenations, least_saving=-math.inf)
    _merge_best(grouping, _all_neighbours, least_saving=-math.inf)
    _merge_best(grouping, _siblings(grouping), least_saving=-math.inf)
    _merge_best(grouping, _nearby_maps(grouping), least_saving=-math.inf)


def merge_operators(grouping: Grouping) -> None:
    """Put each operator's components together, as far as they can be one kernel."""
    members: defaultdict[Source | None, list[Group]] = defaultdict(list)
    for group in grouping.groups:
        members[group.nodes[0].source].append(group)
    for source, groups in members.items():
        if source is None or len(groups) == 1:
            continue
        if _is_sound(whole := grouping.propose(*groups)):
            grouping.merge(whole)
            continue
        for group in groups:
            producers = grouping.producers(grouping.current(group))
            _join(grouping, group, [producer for producer in producers if producer.nodes[0].source is source])


def merge_whatever_is_legal(grouping: Grouping) -> None:
    """Append each operator, in order, to the sketches that feed it."""
    merge_operators(grouping)
    for group in grouping.groups:
        _join(grouping, group, grouping.producers(grouping.current(group)))


def _join(grouping: Grouping, group: Group, producers: list[Group]) -> None:
    for producer in reversed(producers):
        is_apart = grouping.current(producer) is not grouping.current(group)
        if is_apart and _is_sound(proposal := grouping.propose(producer, group)):
            grouping.merge(proposal)


def _is_sound(proposal: Proposal) -> bool:
    """A kernel of several stages is nearly always legal, and can be very slow. So even here it must pay."""
    return proposal.merged is not None and (proposal.merged.job.form is not Form.COMPOUND or proposal.saving > 0)


Finder = Callable[[Grouping, Group], Iterable[tuple[Group, ...]]]
"""Gives the merges worth pricing that involve a group."""


def _merge_best(
    grouping: Grouping, find: Finder, is_wanted: Callable[[Group], bool] = lambda _: True, least_saving: float = 0
) -> None:
    """Each sweep takes its merges best first, and a group takes part in at most one.

    Groups thus double in size. Were one to grow a node at a time, judging it would take quadratic time.
    """
    changed = grouping.groups
    while changed:
        found = {frozenset(parts): parts for group in changed for parts in find(grouping, group)}
        offers = {proposal.parts: proposal for parts in found.values() if (proposal := grouping.propose(*parts))}
        changed = []
        for offer in sorted(offers.values(), key=lambda offer: -offer.saving):
            if offer.saving <= least_saving or not grouping.is_current(offer):
                continue
            # An earlier merge of this sweep may have closed a path between the parts.
            proposal = grouping.propose(*offer.parts)
            if proposal.merged and is_wanted(proposal.merged):
                changed.append(grouping.merge(proposal))


def _kinds_among(*kinds: str) -> Callable[[Group], bool]:
    return lambda merged: kinds_in(merged.sketch).issubset(kinds)


def _neighbours_in_one_domain(grouping: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
    """Those that would need no further stage. Pricing the others is slow, and waits until their parts are whole."""
    for pair in _neighbours(grouping, group):
        if not grouping.adds_stages(*pair):
            yield pair


def _neighbours(grouping: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
    """Pairs of kernels. Taking in a concatenation saves nothing unless its operands come too."""
    for other in (*grouping.producers(group), *grouping.consumers(group)):
        if group.is_kernel and other.is_kernel:
            yield group, other


def _all_neighbours(grouping: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
    yield from _neighbours_and_triples(grouping, group)
    yield from ((group, other) for other in (*grouping.producers(group), *grouping.consumers(group)))


def _around_concatenations(grouping: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
    """A concatenation with the maps that write its operands, and with its reader if it has only one."""
    if group.is_kernel:
        return
    producers, consumers = grouping.producers(group), grouping.consumers(group)
    maps = [producer for producer in producers if producer.is_kernel and producer.job.form is Form.MAP]
    if maps == producers:
        yield group, *maps
    if maps and len(consumers) == 1 and consumers[0].is_kernel:
        yield group, *maps, *consumers


def _nearby_maps(grouping: Grouping) -> Finder:
    maps = [group for group in grouping.groups if group.is_kernel and not group.sketch.roots]
    places = {group.nodes[0]: place for place, group in enumerate(maps)}

    def find(_: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
        own = [places[node] for node in group.nodes if node in places]
        nearby = maps[max(min(own) - MAP_REACH, 0) : max(own) + MAP_REACH + 1] if own else []
        return _pairs_with(grouping, group, nearby)

    return find


def _pairs_with(grouping: Grouping, group: Group, others: Iterable[Group]) -> Iterator[tuple[Group, ...]]:
    """The group with each of those that the others have since become."""
    return ((group, other) for other in dict.fromkeys(map(grouping.current, others)) if other is not group)


def _neighbours_and_triples(grouping: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
    """Three stages may pay where neither pair does."""
    yield from _neighbours(grouping, group)
    if group.sketch.roots and len(consumers := grouping.consumers(group)) == 1 and consumers[0].is_kernel:
        yield from ((producer, group, *consumers) for producer in grouping.producers(group) if producer.sketch.roots)


def _triples_around_rows(grouping: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
    """Reductions between two other roots, where a stream could carry them."""
    if group.job.form is Form.ROWS and len(consumers := grouping.consumers(group)) == 1 and consumers[0].sketch.roots:
        yield from ((producer, group, *consumers) for producer in grouping.producers(group) if producer.sketch.roots)


def _siblings(grouping: Grouping) -> Finder:
    def family(group: Group) -> Hashable:
        """Equal for products of one kind with one left operand."""
        roots = group.sketch.roots
        is_product = roots and isinstance(roots[0].operator, Contraction)
        return (roots[0].operator, roots[0].inputs[0]) if is_product else group

    families: defaultdict[Hashable, list[Group]] = defaultdict(list)
    for group in grouping.groups:
        families[family(group)].append(group)

    places = {group.nodes[0]: place for members in families.values() for place, group in enumerate(members)}

    def find(_: Grouping, group: Group) -> Iterator[tuple[Group, ...]]:
        place = min(places[node] for node in group.nodes if node in places)
        nearby = families[family(group)][max(place - SIBLING_REACH, 0) : place + SIBLING_REACH + 1]
        return _pairs_with(grouping, group, nearby)

    return find


def one_operator(sketch: Sketch) -> Verdict:
    if len({node.source for node in sketch.nodes if not all(value.is_constant for value in node.inputs)}) > 1:
        return Verdict("none", "the policy `none` keeps operators apart")
    return ACCEPTED


POLICIES: Mapping[str, Policy] = {
    "cost": Policy("cost", merge_by_cost),
    "most": Policy("most", merge_most),
    "acl": Policy("acl", merge_whatever_is_legal, (operator_group, has_no_concat), keeps_operators_apart=True),
    "none": Policy("none", merge_operators, (one_operator, has_no_concat), keeps_operators_apart=True),
}
