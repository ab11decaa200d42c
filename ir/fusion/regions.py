"""Infers which part of each stage a tile of the output needs.

The output's axes are variables. They are carried backwards through every index expression, so each stage gets
subscripts in terms of them. That does not depend on the tile's size: `tiling.py` turns it into ranges for one.

In a *streamed* kernel, one reduction is a loop over chunks, and the stages before it hold only a chunk. The
reductions that the loop builds up are *carried*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from .. import index, ops
from ..graph import Node, Value
from ..index import Dimension, Index, Variable, variables_in
from ..ops.components.index_maps import Subscripts
from ..types import broadcast_subscripts
from . import placement
from .product import Product
from .sketch import Sketch
from .stages import Stage
from .streaming import Element, Term, defer_factors, is_normalised, running_maximum
from .verdict import Refusal


class Phase(IntEnum):
    """Where a stage stands in relation to the loop over chunks."""

    BEFORE = 0
    INSIDE = 1
    CARRIED = 2
    """Its root is inside, and its epilogue after."""
    AFTER = 3


@dataclass(frozen=True, eq=False)
class Region:
    stage: Stage
    at: Subscripts
    """An element of the stage's domain. Each subscript moves with one variable at most, and in step with it."""
    moving: tuple[Variable | None, ...]
    """That variable, for each subscript."""
    over: tuple[Variable, ...] = ()
    """What the root combines."""
    operand_at: Subscripts = ()
    """Where the root reads its first operand."""
    phase: Phase = Phase.BEFORE
    term: Term | None = None
    """What a carried root takes in place of its first operand."""
    repaired_for: Element | None = None
    """The running maximum that a carried sum follows."""

    @property
    def root(self) -> Node:
        """Of a stage that is known to have one."""
        (root,) = self.stage.sketch.roots
        return root


@dataclass(frozen=True, eq=False)
class Regions:
    axes: tuple[Index, ...]
    """The output's subscripts: a variable for each axis, or 0 where its extent is 1."""
    regions: tuple[Region, ...]
    """For each stage, in order."""
    hulls: Mapping[Variable, tuple[Index, ...]]
    """Variables that stand for the least range that holds several subscripts, as a window's input does."""
    single: frozenset[Variable]
    """Output axes of which a tile must take one position at a time."""
    stream: Variable | None

    def sources(self, subscript: Index) -> frozenset[Variable]:
        """The output axes, and the stream, with which a subscript moves."""
        found: set[Variable] = set()
        for variable in variables_in(subscript):
            if variable in self.hulls:
                found.update(*map(self.sources, self.hulls[variable]))
            elif variable == self.stream or index.of(variable) in self.axes:
                found.add(variable)
        return frozenset(found)


def infer_regions(sketch: Sketch, stages: Sequence[Stage], streamed: bool = False) -> Regions:
    """Raises `Refusal` if some stage does not follow from a tile of the output."""
    inference = _Inference(sketch, stages, streamed)
    regions = [inference.visit(number) for number in reversed(range(len(stages)))][::-1]
    if streamed:
        regions = _arrange_stream(sketch, regions)
    return Regions(inference.axes, tuple(regions), inference.hulls, frozenset(inference.single), inference.stream)


class _Inference:
    """Visits the stages from the last, so that each is reached after all that read it."""

    def __init__(self, sketch: Sketch, stages: Sequence[Stage], streamed: bool) -> None:
        self.sketch, self.stages, self.streamed = sketch, stages, streamed
        self.holders = {value: stage for stage in stages for value in stage.held}
        self.needs: defaultdict[Stage, dict[Subscripts, None]] = defaultdict(dict)
        self.axes = placement.variables(stages[-1].domain, "out")
        self.hulls: dict[Variable, tuple[Index, ...]] = {}
        self.single: set[Variable] = set()
        self.stream: Variable | None = None
        self.partial = variables_in(*self.axes)
        """The variables of which a tile may hold less than the whole extent."""

    def visit(self, number: int) -> Region:
        stage = self.stages[number]
        at, moving = self._locate(stage, f"stage{number}")
        if stage.stored:
            self._require_cover(stage, at)
        placed = stage.place(at)
        own = [stage.root.output] if stage.root else []
        self._read(stage.epilogue, [(value, placed.at[value]) for value in stage.sketch.outputs], own)
        is_inside = self.stream in variables_in(*at)
        region = Region(stage, at, moving, phase=Phase.INSIDE if is_inside else Phase.BEFORE)
        return self._visit_root(region, stage.root, f"stage{number}") if stage.root else region

    def _locate(self, stage: Stage, name: str) -> tuple[Subscripts, tuple[Variable | None, ...]]:
        """Subscripts that cover all that is needed of a stage."""
        needs = list(self.needs[stage])
        if not needs:
            if stage.domain != self.stages[-1].domain:
                raise Refusal("one-domain", f"{stage.stored[0].name!r} would be stored, but the tiles do not cover it")
            needs = [self.axes]
        if len(needs) > 1 and any(self.stream in variables_in(*need) for need in needs):
            raise Refusal("stream", f"{stage.held[0].name!r} is needed beyond the chunk in hand")
        # Products and windows move over their own axes. Other stages keep a reshape's form, which cancels later.
        keeps_form = stage.root is None or isinstance(stage.root.operator, ops.Reduce)
        at: list[Index] = []
        moving: list[Variable | None] = []
        for axis, extent in enumerate(stage.domain):
            forms = tuple(dict.fromkeys(need[axis] for need in needs))
            variable = self._moving_variable(forms, extent, keeps_form) if extent != 1 else None
            if extent != 1 and (variable is None or variable in moving):
                variable = self._hull(f"{name}.axis{axis}", extent, forms)
                forms = (index.of(variable),)
            self.single.update(variables_in(forms[0]) - {variable} if variable else ())
            at.append(forms[0] if variable else 0)
            moving.append(variable)
        return tuple(at), tuple(moving)

    def _moving_variable(self, forms: Sequence[Index], extent: Dimension, keeps_form: bool) -> Variable | None:
        if len(forms) > 1:
            return None
        (form,) = forms
        for variable in sorted(variables_in(form), key=str):
            if variable.name == placement.DATA_POSITION or index.stride(form, index.of(variable)) != 1:
                continue
            if form == index.of(variable) and variable.extent == extent:
                return variable
            # A window's subscripts reach into its padding, where only a hull is clipped.
            is_inside = index.at_most(0, form) and index.at_most(form + 1, extent)
            others = variables_in(form) - {variable}
            if keeps_form and is_inside and all(index.of(other) in self.axes for other in others):
                return variable
        return None

    def _hull(self, name: str, extent: Dimension, forms: tuple[Index, ...]) -> Variable:
        variable = Variable(name, extent)
        used = [variables_in(form) for form in forms]
        if any(self.stream in variables for variables in used):
            raise Refusal("stream", "a chunk of one stage is not a chunk of the one before it")
        is_data = any(leaf.name == placement.DATA_POSITION for variables in used for leaf in variables)
        # An axis that some reader does not move along with the tile is held whole.
        if not is_data and all(not self.partial.isdisjoint(variables) for variables in used):
            self.hulls[variable] = forms
            self.partial.add(variable)
        return variable

    def _require_cover(self, stage: Stage, at: Subscripts) -> None:
        """A stored tensor must be written everywhere, and nowhere twice."""
        for subscript, extent in zip(at, stage.domain, strict=True):
            is_exact = any(
                subscript == index.of(variable) and variable.extent == extent and variable not in self.hulls
                for variable in variables_in(subscript)
            )
            if extent != 1 and not is_exact:
                raise Refusal(
                    "overlap", f"{stage.stored[0].name!r} would be stored, but its tiles overlap or leave gaps"
                )

    def _visit_root(self, region: Region, root: Node, name: str) -> Region:
        stage = region.stage
        if isinstance(root.operator, ops.CumulativeSum):
            raise Refusal("scan", "a cumulative sum shares a kernel with no other root, and only with its own epilogue")
        over, operands = _operands(root, region.at, name)
        if isinstance(root.operator, ops.Convolve) and self._held_behind(stage.sketch, operands[1:]):
            raise Refusal("weights", f"the weights of {root.output.name!r} are packed before its kernel starts")
        if (span := _reach_into_padding(root)) and self._held_behind(stage.sketch, operands[:1]):
            raise Refusal("padding", f"a window of {root.output.name!r} lies wholly in {span} elements of padding")
        region = replace(region, over=over, operand_at=operands[0].at)
        if self.streamed and region.phase is Phase.BEFORE and self._can_carry(root, over, stage, operands):
            return self._carry(region, root, operands)
        self._read(stage.sketch, [(operand.value, operand.at) for operand in operands])
        return region

    def _can_carry(self, root: Node, over: Sequence[Variable], stage: Stage, operands: Sequence[Element]) -> bool:
        is_plain = isinstance(root.operator, ops.Reduce | ops.MatMul)
        if isinstance(root.operator, ops.Convolve):
            is_plain = Product.of(root).taps == root.operator.groups == 1
        if not is_plain or len(over) != 1:
            return False
        sources = {self.holders[value] for value in self._held_behind(stage.sketch, operands[:1])}
        if self.stream is None:
            return bool(sources)
        needs = (subscript for source in sources for need in self.needs[source] for subscript in need)
        return over[0].extent == self.stream.extent and any(self.stream in index.leaves(need) for need in needs)

    def _carry(self, region: Region, root: Node, operands: Sequence[Element]) -> Region:
        self.stream = self.stream or Variable("stream", region.over[0].extent)
        self.partial.add(self.stream)
        renamed: dict[index.Symbol | Variable, Index] = {region.over[0]: index.of(self.stream)}
        first, *others = (
            Element(operand.value, tuple(index.substitute(subscript, renamed) for subscript in operand.at))
            for operand in operands
        )
        stage, term = region.stage, Term(first.value)
        if _is_sum(root):
            results = [value for value, holder in self.holders.items() if _is_reduction(holder)]
            term = defer_factors(stage.sketch, first, self.stream, results)
        wanted = [(element.value, element.at) for element in (Element(term.value, first.at), *term.deferred, *others)]
        self._read(Sketch((*stage.sketch.nodes, *term.nodes), ()), wanted)
        return replace(region, over=(self.stream,), operand_at=first.at, phase=Phase.CARRIED, term=term)

    def _held_behind(self, sketch: Sketch, operands: Sequence[Element]) -> list[Value]:
        values = [operand.value for operand in operands]
        return [value for value in (*values, *sketch.part(values).inputs) if value in self.holders]

    def _read(self, sketch: Sketch, wanted: Sequence[tuple[Value, Subscripts]], own: Sequence[Value] = ()) -> None:
        for value, at in placement.pulls(sketch, wanted):
            placement.require_simple(at, value)
            if value in self.holders and value not in sketch.producers and value not in own:
                self.needs[self.holders[value]][at] = None


def _arrange_stream(sketch: Sketch, regions: Sequence[Region]) -> list[Region]:
    """Find how each carried sum is repaired, and which stages must wait for the end of the loop."""
    carried = [region.stage.root.output for region in regions if region.phase is Phase.CARRIED and region.stage.root]
    if not any(region.phase is Phase.INSIDE for region in regions):
        raise Refusal("stream", "no reduction takes another stage's results a chunk at a time")
    whole = Sketch((*sketch.nodes, *(node for region in regions if region.term for node in region.term.nodes)), ())
    unfinished = whole.downstream(carried)
    arranged = []
    for region in regions:
        stage, root, term = region.stage, region.stage.root, region.term
        if root and term:
            repaired_for = running_maximum(whole, Element(term.value, region.operand_at), unfinished)
            if not unfinished.isdisjoint(root.inputs[1:]) or (repaired_for and not _is_sum(root)):
                raise Refusal("stream", f"{root.output.name!r} needs the end of an earlier reduction")
            if repaired_for and not (repaired_for.value in carried and _is_per_row(repaired_for, region)):
                raise Refusal("stream", f"{root.output.name!r} follows a maximum of other rows")
            if term.guarded and not (repaired_for and is_normalised(whole, term, term.guarded)):
                raise Refusal("stream", f"which terms of {root.output.name!r} are NaN is known only at the end")
            region = replace(region, repaired_for=repaired_for)
        elif region.phase is Phase.INSIDE:
            taken = unfinished.intersection(stage.sketch.inputs)
            if not unfinished.isdisjoint(stage.stored) or not taken.issubset(_readable_in_loop(regions)):
                raise Refusal("stream", f"{stage.sketch.outputs[0].name!r} needs the end of an earlier reduction")
        elif not unfinished.isdisjoint(stage.sketch.inputs):
            region = replace(region, phase=Phase.AFTER)
        arranged.append(region)
    return arranged


def _readable_in_loop(regions: Sequence[Region]) -> set[Value]:
    inside = {value for region in regions if region.phase is Phase.INSIDE for value in region.stage.held}
    return inside | {region.stage.root.output for region in regions if region.term and region.stage.root}


def _is_per_row(maximum: Element, region: Region) -> bool:
    return variables_in(*maximum.at).isdisjoint(region.over)


def _operands(root: Node, at: Subscripts, name: str) -> tuple[tuple[Variable, ...], list[Element]]:
    """The variables that a root combines over, and the elements of its operands that go into one result."""
    operator, (first, *others) = root.operator, root.inputs
    if isinstance(operator, ops.Reduce):
        combined = tuple(old if new == 1 else 1 for old, new in zip(first.shape, root.output.shape, strict=True))
        over = placement.variables(combined, f"{name}.over")
        places = [tuple(kept + step for kept, step in zip(at, over, strict=True))]
    elif isinstance(operator, ops.Window):
        over = placement.variables(operator.size, f"{name}.tap")
        places = [tuple(map(operator.sliding.position, range(len(at)), at, over))]
    else:
        product = Product.of(root)
        *taps, channel = over = placement.variables((*product.window, product.channels), f"{name}.depth")
        if product.sliding:
            pixel = map(product.sliding.position, range(len(taps)), at[2:], taps)
            group = at[1] // product.columns
            places = [(at[0], group * product.channels + channel, *pixel), (at[1], channel, *taps)]
        else:
            left, right = (*at[:-1], channel), (*at[:-2], channel, at[-1])
            places = [broadcast_subscripts(left, first.shape), broadcast_subscripts(right, others[0].shape)]
    variables = tuple(
        variable for subscript in over for variable in variables_in(subscript) if subscript == index.of(variable)
    )
    return variables, [Element(value, place) for value, place in zip(root.inputs, places, strict=True)]


def _reach_into_padding(root: Node) -> int:
    """The width of some padding that holds a whole window, or 0. Such a window has no nearest element in a tile."""
    if isinstance(root.operator, ops.Convolve | ops.Window):
        sliding = root.operator.sliding if isinstance(root.operator, ops.Window) else Product.of(root).sliding
        assert sliding is not None
        sides = zip((*sliding.before, *sliding.after), sliding.span * 2, strict=True)
        return next((padding for padding, span in sides if padding >= span), 0)
    return 0


def _is_sum(root: Node) -> bool:
    """Of a carried root, which is a product or a reduction."""
    return not isinstance(root.operator, ops.Reduce) or root.operator.kind == "sum"


def _is_reduction(stage: Stage) -> bool:
    return stage.root is not None and isinstance(stage.root.operator, ops.Reduce)
