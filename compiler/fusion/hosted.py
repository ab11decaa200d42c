"""What fusion must respect, and what it should try, in a graph that a host program runs."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from sketchfuse.codegen.cost import root_operations
from sketchfuse.ir import host
from sketchfuse.ir.fusion.rules import Rule
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Graph, Value

from .grouping import Group, Grouping
from .policies import Policy

TOLERATED_LOSS = 0.25
"""The share of its parts' price that a loop's merged block may lose.

Prices take weights to come from memory. In a loop they stay in the cache, so launches count for more.
"""

CACHED_BYTES = 1 << 20
MOST_OPERATIONS_OF_A_SMALL_STEP = 1 << 19
"""Sharing less among threads gains little over the barriers that it takes."""


def block_rules(graph: Graph) -> tuple[Rule, ...]:
    return (partial(_within_one_block, graph.block_numbers),) if isinstance(graph, host.HostedGraph) else ()


def _within_one_block(numbers: Mapping[Value, int], sketch: Sketch) -> Verdict:
    if len({numbers[value] for value in sketch.outputs}) > 1:
        return Verdict("host", "a branch, a loop or a size that comes from data stands between the two")
    return ACCEPTED


def merge_loop_bodies(grouping: Grouping, policy: Policy) -> None:
    """Try each block of a loop as one kernel. A recurrent step's gates pay together, though no pair does."""
    graph = grouping.graph
    if not isinstance(graph, host.HostedGraph) or policy.name not in ("cost", "most"):
        return
    by_block: defaultdict[int, list[Group]] = defaultdict(list)
    for group in grouping.groups:
        by_block[graph.block_numbers[group.nodes[0].output]].append(group)
    loops = (statement for statement in host.every_statement(graph.program) if isinstance(statement, host.Repeat))
    repeated = (statement for loop in loops for statement in host.every_statement(loop.body))
    for block in sorted({statement.block for statement in repeated if isinstance(statement, host.Run)}):
        parts = by_block[block]
        proposal = grouping.propose(*parts) if len(parts) > 1 else None
        if proposal and proposal.merged:
            loss = -proposal.saving / sum(part.seconds for part in parts)
            if loss < TOLERATED_LOSS or _is_small_step(proposal.merged.sketch):
                grouping.merge(proposal)


def _is_small_step(sketch: Sketch) -> bool:
    """Whether its weights fit one core's cache, and no root reads another's results, so nothing is recomputed."""
    later = sketch.downstream(root.output for root in sketch.roots)
    is_flat = all(later.isdisjoint(root.inputs) for root in sketch.roots)
    weights = sum(value.type.largest_bytes for value in sketch.inputs if value.is_constant)
    work = sum(map(root_operations, sketch.roots))
    return is_flat and weights <= CACHED_BYTES and work <= MOST_OPERATIONS_OF_A_SMALL_STEP
