"""Names the kinds of fusion in a sketch, so that policies can order them and `--disable` can forbid them."""

from collections.abc import Collection, Iterator, Sequence

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.analysis import Analysis, analyse
from sketchfuse.ir.fusion.horizontal import independent_parts
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.rules import Rule
from sketchfuse.ir.fusion.sketch import Sketch, is_floating, is_root
from sketchfuse.ir.fusion.stages import Stage
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Node

MERGES = (
    "elementwise",
    "epilogue",
    "prologue",
    "reductions",
    "siblings",
    "depth-first",
    "attention",
    "concat-reads",
    "horizontal",
)


def kinds_in(sketch: Sketch) -> set[str]:
    """Of a sketch that our rules accept."""
    has_concat = any(isinstance(node.operator, ops.Concat) for node in sketch.nodes)
    return _kinds_of_loops(sketch) | ({"concat-reads"} if has_concat else set())


def _kinds_of_loops(sketch: Sketch) -> set[str]:
    analysis = analyse(sketch)
    if len(parts := independent_parts(sketch)) > 1:
        return {"horizontal"}.union(*map(_kinds_in_stage, parts))
    if analysis.form is not Form.COMPOUND:
        return _kinds_in_stage(sketch)
    tiled = [stage for stage in analysis.stages if stage.root and not isinstance(stage.root.operator, ops.Reduce)]
    return {
        *_kinds_between(analysis, tiled),
        *(kind for stage in tiled for kind in _kinds_in_stage(_own_work(stage, analysis))),
    }


def forbid(disabled: Collection[str]) -> Rule:
    def rule(sketch: Sketch) -> Verdict:
        forbidden = sorted(kinds_in(sketch).intersection(disabled)) if disabled else []
        return Verdict("disabled", f"--disable {forbidden[0]} forbids it") if forbidden else ACCEPTED

    return rule


def _kinds_between(analysis: Analysis, tiled: Sequence[Stage]) -> Iterator[str]:
    """`tiled` are the stages with a product or a window."""
    streamed = analysis.streamed_regions
    if isinstance(streamed, Regions) and any(
        region.repaired_for and region.stage in tiled for region in streamed.regions
    ):
        yield "attention"
        return
    if any(stage.root and stage not in tiled for stage in analysis.stages):
        yield "reductions"
    elif len(tiled) < 2:
        yield "depth-first"
    sketch = Sketch(tuple(node for stage in analysis.stages for node in stage.sketch.nodes), ())
    for number, stage in enumerate(tiled[1:], 1):
        reached = sketch.downstream(root.output for earlier in tiled[:number] for root in earlier.sketch.roots)
        yield "siblings" if reached.isdisjoint(stage.sketch.roots[0].inputs) else "depth-first"


def _own_work(stage: Stage, analysis: Analysis) -> Sketch:
    """Without the end of a norm or a softmax, which belongs to its reductions."""
    results = (
        value
        for other in analysis.stages
        if other.root and isinstance(other.root.operator, ops.Reduce)
        for value in other.held
    )
    finishing = stage.sketch.downstream(results)
    return Sketch(tuple(node for node in stage.sketch.nodes if is_root(node) or node.output not in finishing), ())


def _kinds_in_stage(sketch: Sketch) -> set[str]:
    working = [node for node in sketch.nodes if _does_work(node)]
    if len(working) < 2:
        return set()
    if not sketch.roots or isinstance(sketch.roots[0].operator, ops.Reduce):
        return {"reductions" if sketch.roots else "elementwise"}
    feeding = sketch.part(sketch.roots[0].inputs).producers
    return {"prologue" if node.output in feeding else "epilogue" for node in working if not is_root(node)}


def _does_work(node: Node) -> bool:
    return not is_floating(node) and not isinstance(node.operator, ops.Copy | ops.Concat)
