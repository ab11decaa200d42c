"""Our fusion rules: whether some components can be one kernel. They ask about properties, never names."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from ..ops.components.conditional_reads import Concat, Lookup, Pad
from ..ops.components.contractions import Contraction
from ..ops.components.elementwise import Elementwise
from ..ops.components.index_maps import Reshape
from . import placement
from .analysis import analyse
from .horizontal import independent_parts
from .placement import Form
from .sketch import Sketch
from .stages import Stage
from .verdict import ACCEPTED, Refusal, Verdict
from .work import count_work

Rule: TypeAlias = Callable[[Sketch], Verdict]
"""Judges a whole sketch, as it would be after a merge."""

MOST_COMPONENTS = 128
MOST_TENSORS = 48
"""Every OpenCL device takes 1,024 bytes of arguments, and a tensor takes up to 16."""
MOST_COPIES = 384


def bounded(sketch: Sketch) -> Verdict:
    if len(sketch.nodes) > MOST_COMPONENTS:
        return Verdict("size", f"a sketch holds at most {MOST_COMPONENTS} components")
    if len(sketch.inputs) + len(sketch.outputs) > MOST_TENSORS:
        return Verdict("arguments", f"a kernel takes at most {MOST_TENSORS} tensors")
    # Each node that is not elementwise at most doubles the ways in which the others are read.
    doublings = sum(not isinstance(node.operator, Elementwise) for node in sketch.nodes)
    if len(sketch.nodes) << doublings > MOST_COPIES and count_work(sketch, MOST_COPIES).copies > MOST_COPIES:
        return Verdict("recomputation", "values would be recomputed through too many different index maps")
    return ACCEPTED


def has_no_concat(sketch: Sketch) -> Verdict:
    """For policies that keep operators apart. Otherwise a kernel may take one in, as a conditional read."""
    if len(sketch.nodes) > 1 and any(isinstance(node.operator, Concat) for node in sketch.nodes):
        return Verdict("concat", "a concatenation is no kernel: its operands are written in place")
    return ACCEPTED


def follows_from_a_tile(sketch: Sketch) -> Verdict:
    """Every result can be computed from what one tile of the output needs. Whether that fits is a target's to say."""
    shape = sketch.nodes[-1].output.shape
    if all(isinstance(node.operator, Elementwise) and node.outputs[0].shape == shape for node in sketch.nodes):
        return ACCEPTED  # The commonest proposal in a large graph, and it needs no subscripts.
    analysis = analyse(sketch)
    # Siblings may differ in width, so no one tile need cover them.
    may_be_siblings = analysis.has_independent_stages and _multiply_one_operand(analysis.stages)
    if analysis.form is Form.COMPOUND and not may_be_siblings:
        return analysis.regions if isinstance(analysis.regions, Verdict) else ACCEPTED
    try:
        parts = independent_parts(sketch) if analysis.form is Form.HORIZONTAL else (sketch,)
        for part in (stage.sketch for stage in analysis.stages) if analysis.form is Form.COMPOUND else parts:
            _require_simple_subscripts(part)
    except Refusal as refusal:
        return refusal.verdict
    return ACCEPTED


def _multiply_one_operand(stages: Sequence[Stage]) -> bool:
    """By weights, which can then be packed side by side."""
    products = [stage.root for stage in stages if stage.root and isinstance(stage.root.operator, Contraction)]
    are_weighted = len(products) == len(stages) and all(root.inputs[1].is_constant for root in products)
    return are_weighted and len({root.inputs[0] for root in products}) == 1


def _require_simple_subscripts(part: Sketch) -> None:
    placed = placement.place(part, placement.variables(placement.anchor(part).shape))
    # Only these nest a subscript in a quotient or a minimum.
    if not any(isinstance(node.operator, Reshape | Pad | Lookup) for node in part.nodes):
        return
    wanted = [(value, placed.at[value]) for value in part.outputs]
    operands = (value for root in part.roots for value in root.inputs)
    wanted += [(value, placement.variables(value.shape)) for value in (*operands, *part.outputs)]
    for value, at in placement.pulls(part, wanted):
        placement.require_simple(at, value)


OUR_RULES: tuple[Rule, ...] = (bounded, follows_from_a_tile)
"""What code generation needs. Other rule sets add to these."""


def judge(sketch: Sketch, rules: Iterable[Rule]) -> Verdict:
    """The first objection, if any."""
    return next((verdict for rule in rules if not (verdict := rule(sketch))), ACCEPTED)
