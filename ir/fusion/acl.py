"""The rules of Arm Compute Library's operator groups, as one rule on a sketch.

They judge operators as the user wrote them. A sketch of components is first read back into those, through each
node's source. Every stored result counts as one of ACL's Output operators.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..graph import Node, Source, Value
from ..operator import AclClass, Composite
from ..ops.components.contractions import Convolve
from ..ops.components.elementwise import Binary
from ..ops.components.reductions import Window
from ..ops.composites.layers import Convolution
from ..ops.composites.pooling import Pool
from ..types import TensorType, shape_text
from .sketch import Sketch, is_floating
from .verdict import ACCEPTED, Verdict

MOST_OPERATORS = 32


@dataclass(frozen=True)
class _Member:
    source: Source
    reads: list[Source]
    """For each operand that is made within the sketch, the operator that makes it."""

    @property
    def results(self) -> tuple[TensorType, ...]:
        return self.source.operator.result_types(*self.source.operands)

    def __str__(self) -> str:
        return f"{self.source.operator.name} {self.source.name!r}"


def operator_group(sketch: Sketch) -> Verdict:
    members = _members(sketch)
    if len(members) + len(sketch.outputs) > MOST_OPERATORS:
        return Verdict("acl-size", f"a group holds at most {MOST_OPERATORS} operators, counting its outputs")
    refusals = (objection for last, member in pairwise(members) for objection in _objections(members[0], last, member))
    return next(refusals, ACCEPTED)


def _members(sketch: Sketch) -> list[_Member]:
    members: dict[Source, _Member] = {}
    makers: dict[Value, Source] = {}
    for node in sketch.nodes:
        reads = [makers[value] for value in node.inputs if value in makers]
        if node.source is not None and is_floating(node):
            # A step within some operator, such as a change of layout, which passes its operand on.
            makers |= dict.fromkeys(node.outputs, reads[0]) if reads else {}
            continue
        source = node.source or _as_source(node)
        member = members.setdefault(source, _Member(source, []))
        # A composite's components may read its one operand many times.
        is_step = node.source is not None and isinstance(source.operator, Composite)
        for maker in reads:
            if maker is not source and not (is_step and maker in member.reads):
                member.reads.append(maker)
        makers |= dict.fromkeys(node.outputs, source)
    return list(members.values())


def _as_source(node: Node) -> Source:
    return Source(node.outputs[0].name, node.operator, tuple(value.type for value in node.inputs))


def _objections(root: _Member, last: _Member, member: _Member) -> Iterator[Verdict]:
    """In ACL's order."""
    operator = member.source.operator
    if member.reads != [last.source]:
        yield Verdict(
            "acl-chain",
            f"{member} must read the latest result, that of {last}, exactly once, and otherwise only user tensors",
        )
    if root.source.operator.acl_class is AclClass.UNFUSABLE:
        yield Verdict("acl-unfusable", f"{root} is unfusable, so nothing may follow it")
    if operator.acl_class is not AclClass.SIMPLE:
        yield Verdict("acl-simple", f"{member} is {operator.acl_class.value}, so it can only start a group")
    first, results = root.results, member.results
    for counted, count in ((root, len(first)), (member, len(results))):
        if count != 1:
            yield Verdict("acl-destination", f"{counted} has {count} results, and a fused operator has exactly one")
    if results[0].shape != first[0].shape:
        shapes = shape_text(results[0].shape), shape_text(first[0].shape)
        yield Verdict("acl-shape", f"{member} gives {shapes[0]}, but the group's root gives {shapes[1]}")
    layout = _layout(root.source)
    if layout and _layout(member.source) not in (None, layout):
        yield Verdict("acl-layout", f"{member} is {_layout(member.source)}, but the group's root is {layout}")
    if isinstance(operator, Binary):
        for operand in member.source.operands:
            if problem := _broadcast_problem(operand, results[0], layout):
                yield Verdict("acl-broadcast", f"{member} broadcasts {shape_text(operand.shape)} {problem}")


def _layout(source: Source) -> str | None:
    is_spatial = isinstance(source.operator, Convolution | Convolve | Pool | Window)
    return getattr(source.operator, "layout", "NCHW" if is_spatial else None)


def _broadcast_problem(operand: TensorType, result: TensorType, layout: str | None) -> str | None:
    """ACL runs in NHWC and numbers dimensions from the innermost: channels, width, height, batch."""
    extents = (1,) * (result.rank - operand.rank) + operand.shape
    axes: Sequence[int] = range(result.rank)
    if layout == "NCHW" and result.rank > 2:
        axes = (0, *axes[2:], 1)
    # Whether the operand is repeated along each of those dimensions. None where the result has one element.
    spread = [None if result.shape[axis] == 1 else extents[axis] == 1 for axis in reversed(axes)]
    if any(spread[3:]):
        return "over the batch, and dimensions from 3 up never broadcast"
    if {True, False} == set(spread[1:3]):
        return "over only one of dimensions 1 and 2 (width and height), which broadcast together or not at all"
    return None
