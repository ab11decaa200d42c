"""What fusion must respect, and what it should try, in a graph that a host program runs."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from sketchfuse.ir import host
from sketchfuse.ir.fusion.rules import Rule
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Graph, Value

from .grouping import Group, Grouping
from .policies import Policy


def block_rules(graph: Graph) -> tuple[Rule, ...]:
    return (partial(_within_one_block, graph.block_numbers),) if isinstance(graph, host.HostedGraph) else ()


def _within_one_block(numbers: Mapping[Value, int], sketch: Sketch) -> Verdict:
    if len({numbers[value] for value in sketch.outputs}) > 1:
        return Verdict("host", "a branch, a loop or a size that comes from data stands between the two")
    return ACCEPTED


def merge_loop_bodies(grouping: Grouping, policy: Policy) -> None:
    """Try each block of a loop as one kernel. The gates of a recurrent step pay together, though no pair of them does."""
    graph = grouping.graph
    if not isinstance(graph, host.HostedGraph) or policy.name not in ("cost", "most"):
        return
    by_block: defaultdict[int, list[Group]] = defaultdict(list)
    for group in grouping.groups:
        by_block[graph.block_numbers[group.nodes[0].output]].append(group)
    loops = (each for each in host.every_statement(graph.program) if isinstance(each, host.Repeat))
    for block in sorted(
        {run.block for loop in loops for run in host.every_statement(loop.body) if isinstance(run, host.Run)}
    ):
        if len(by_block[block]) > 1 and (proposal := grouping.propose(*by_block[block])) and proposal.saving > 0:
            grouping.merge(proposal)
