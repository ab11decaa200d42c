"""Several stages in one kernel. A point of the grid takes one tile of the output through all of them.

What each stage must compute for that tile is inferred (`ir/fusion/regions.py`). Here it becomes operations.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.masks import mask_of
from sketchfuse.ir.fusion.placement import Placement
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Phase, Region, Regions
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.stencil import Stencil, is_stencil
from sketchfuse.ir.fusion.tiling import Range, Tiling, count_of
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Index, Variable
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType, broadcast_subscripts

from ..schedule import Job
from ..tile import operations as tile
from ..tile.operations import Axis, Element, Formula, Map, Place, Read, Statement, Tile, in_registers
from .carrying import Carry, Followed
from .holding import Style, grid_order, held_tile, memory_order, overlap
from .masking import skipping
from .matrices import Matrix, is_product
from .panels import is_packed
from .tilings import needed_afterwards, tiled_stages

FOLLOWS = Variable("follows", 2)
"""See `Grid.follows`."""


@dataclass(frozen=True)
class Packed:
    tensor: Value
    panel: int = 0
    """How many of a product's columns are packed together."""


def packed_stages(job: Job, regions: Regions) -> list[Region]:
    """Those whose weights are packed, in the order of `Tensors.packed`."""
    return [region for region in tiled_stages(regions) if len(region.root.inputs) > 1 and is_packed(job, region.root)]


def pipeline_grids(
    tiling: Tiling, style: Style, packed: Mapping[Node, Packed], partials: Sequence[Value] = ()
) -> tuple[tile.Grid, ...]:
    """If the stream is split, one grid leaves `partials`, of `partial_types`, and a second combines them in order."""
    regions, counters = tiling.regions.regions, tuple(tiling.counters[axis] for axis in grid_order(tiling.regions))
    roots = [region.root.output for region in regions if region.phase is Phase.CARRIED]
    stored = {result: Tile.stored(partial) for result, partial in zip(roots, partials, strict=False)}
    first = _Writer(tiling, style, packed, stored)
    if not partials:
        body = first.body(regions, tiling.chunk, first.carried)
        # A tile may lie wholly in one operand of a concatenation, and need nothing of the other's stages.
        joins = any(isinstance(node.operator, ops.Concat) for region in regions for node in region.stage.sketch.nodes)
        return (tile.Grid(counters, body, FOLLOWS if first.reuses else None, has_idle_operations=joins),)
    earlier = [region for region in regions if region.phase is not Phase.AFTER]
    streaming = first.body(earlier, tiling.chunk, first.carried)
    second = _Writer(tiling, replace(style, carries_in_registers=False, skips=False), packed, stored)
    again = needed_afterwards(tiling.regions)
    later = [region for region in regions if region in again or region.phase >= Phase.CARRIED]
    combining = second.body(later, tiling.split, second.combined)
    return (
        tile.Grid((*counters, tiling.split), streaming, has_idle_operations=True),
        tile.Grid(counters, combining, has_idle_operations=True),
    )


Halves = tuple[list[Statement], list[Statement]]
"""Of a carried reduction: what goes into the loop, and what comes after it."""
Epilogue = Callable[[tuple[Axis, ...], Subscripts, Tile], Map]
"""Given a root's axes, its element of the stage's domain, and its result."""


class _Writer:
    def __init__(
        self, tiling: Tiling, style: Style, packed: Mapping[Node, Packed], partials: Mapping[Value, Tile]
    ) -> None:
        self.tiling, self.style, self.packed, self.partials = tiling, style, packed, partials
        self.regions = tiling.regions.regions
        self.tiles: dict[Value, Tile] = {}
        self.carries: dict[Value, Carry] = {}
        self.reuses = False

    def body(self, regions: Sequence[Region], turn: Index, carry: Callable[[Region], Halves]) -> tuple[Statement, ...]:
        phases: dict[Phase, list[Statement]] = {phase: [] for phase in Phase}
        if self.style.skips and (mask := mask_of(self.tiling.regions)):
            tests = skipping(mask, self.tiling)
            phases[Phase.BEFORE].append(tests.before)
            phases[Phase.INSIDE] += tests.each_turn
        for region in regions:
            if region.phase is Phase.CARRIED:
                in_loop, afterwards = carry(region)
                phases[Phase.INSIDE] += in_loop
                phases[Phase.AFTER] += afterwards
            else:
                phases[region.phase] += self.stage(region)
        carried = tuple(value for own in self.carries.values() for value in own.carried)
        loop = [tile.For(turn, _keep_operands(phases[Phase.INSIDE]), carried)] if carried else []
        return (*_keep_operands(phases[Phase.BEFORE]), *loop, *_keep_operands(phases[Phase.AFTER]))

    def stage(self, region: Region) -> list[Statement]:
        stage, ranges = region.stage, self._ranges(region)
        self.tiles |= {value: self._tile(value.name, value.dtype, region, value) for value in stage.held}
        shifts: list[Statement] = []
        order = memory_order(self.regions, region, self.style.transposed, self.style.planar)
        if self.style.reuses_overlap and (found := overlap(self.tiling, region, order)):
            self.reuses = True
            axis, step, whole = found.axis, found.step, ranges[found.axis]
            kept = (whole.most - step) * index.of(FOLLOWS)
            ranges[axis] = Range(whole.start + kept, whole.stop, whole.most)
            moving = [self.tiles[value] for value in stage.held if step]
            shifts = [tile.Shift(held, step * held.strides[axis], kept * held.strides[axis]) for held in moving]
        epilogue = functools.partial(self._epilogue, region)
        if stage.root is None:
            return [*shifts, epilogue(self._axes(region, ranges), region.at, None)]
        return [*shifts, self._root(region, ranges, stage.sketch, stage.root.inputs[0], epilogue)]

    def carried(self, region: Region) -> Halves:
        """Takes in a chunk at each turn."""
        stage, root, term, carry = region.stage, region.root, region.term, self._carry(region)
        assert term is not None
        afterwards: list[Statement] = []

        def update(axes: tuple[Axis, ...], at: Subscripts, result: Tile) -> Map:
            here = replace(carry, at=at)
            if self.partials:
                afterwards.append(here.leave(axes, self._partial(root.output, at)))
            else:
                afterwards.extend(self._finish(region, here, axes))
            return here.update(axes, result, self._repair(region, at))

        sketch = Sketch((*stage.sketch.nodes, *term.nodes), ())
        return [self._root(region, self._ranges(region), sketch, term.value, update)], afterwards

    def combined(self, region: Region) -> Halves:
        """Takes in what one split has left at each turn."""
        carry, axes, followed = self._carry(region), self._axes(region, self._ranges(region)), None
        if (maximum := region.repaired_for) and (running := self.carries[maximum.value].running):
            shift, repair = (Element(maximum.value, source, maximum.at) for source in (running.shift, running.repair))
            followed = Followed(self._partial(maximum.value, maximum.at), shift, repair)
        partial = self._partial(region.root.output, region.at)
        return [carry.absorb(axes, partial, followed)], self._finish(region, carry, axes)

    def _carry(self, region: Region) -> Carry:
        result = region.root.output
        total = self._tile(f"{result.name}.total", result.dtype, region)
        if self.style.carries_in_registers and is_product(region):
            total = replace(total, place=Place.REGISTERS)
        is_followed = any(other.repaired_for and other.repaired_for.value is result for other in self.regions)
        chunks = index.largest(count_of(self.tiling.chunk))
        self.tiles[result] = total  # Until it is finished, only its shift is read.
        self.carries[result] = Carry.of(region.root, total, region.at, chunks, is_followed)
        return self.carries[result]

    def _partial(self, result: Value, at: Subscripts) -> Element:
        return Element(result, self.partials[result], (self.tiling.split, *at))

    def _repair(self, region: Region, at: Subscripts) -> Element | None:
        if (maximum := region.repaired_for) and (running := self.carries[maximum.value].running):
            return Element(maximum.value, running.repair, _renamed(region, at, maximum.at))
        return None

    def _finish(self, region: Region, carry: Carry, axes: tuple[Axis, ...]) -> list[Statement]:
        term, at = region.term, carry.at
        assert term is not None
        factors = [
            Element(factor.value, self.tiles[factor.value], _renamed(region, at, factor.at)) for factor in term.deferred
        ]
        self.tiles |= {value: self._tile(value.name, value.dtype, region, value) for value in region.stage.held}
        finish = carry.finish(self._epilogue(region, axes, at, None), term, factors, self._repair(region, at))
        return [carry.last_repair(axes), finish] if carry.running else [finish]

    def _root(
        self, region: Region, ranges: Sequence[Range], sketch: Sketch, operand: Value, epilogue: Epilogue
    ) -> Statement:
        root, axes = region.root, self._axes(region, ranges)
        name = root.output.name + (".chunk" if region.phase is Phase.CARRIED else "")
        if is_product(region):
            return self._dot(region, ranges, sketch, operand, name, epilogue)
        result, formula = in_registers(name, root.output.dtype, axes), self._formula(region, sketch, [operand])
        if is_stencil(root):
            weights = self.packed[root].tensor if root in self.packed else None
            after = epilogue(axes, region.at, result)
            return tile.Window(Stencil.of(root), axes, region.at, formula, weights, result, after)
        assert isinstance(root.operator, ops.Reduce)
        over = tuple(Axis(variable, self.tiling.range_of(variable)) for variable in region.over)
        formula = replace(formula, placement=Placement({operand: region.operand_at}, frozenset()))
        return tile.Reduce(root.operator, axes, over, formula, operand, result, epilogue(axes, region.at, result))

    def _dot(
        self, region: Region, ranges: Sequence[Range], sketch: Sketch, operand: Value, name: str, epilogue: Epilogue
    ) -> Statement:
        root = region.root
        product, matrix, packed = Product.of(root), Matrix.of(root, ranges), self.packed.get(root)
        is_carried = region.phase is Phase.CARRIED
        span = self.tiling.range_of(region.over[0]) if is_carried else Range.whole(product.depth)
        depth, at = Axis(Variable("depth", product.depth), span), matrix.at
        *tap, channel = index.unravel(depth.position, (*product.window, product.channels))
        if product.sliding:
            pixel = map(product.sliding.position, range(len(tap)), at[2:], tap)
            left = Read(operand, (at[0], matrix.group * product.channels + channel, *pixel))
            right = Read(root.inputs[1], (at[1], channel, *tap))
        else:
            left = Read(operand, broadcast_subscripts((*at[:-1], channel), operand.shape))
            right = Read(root.inputs[1], broadcast_subscripts((*at[:-2], channel, at[-1]), root.inputs[1].shape))
        rows, columns = matrix.rows, matrix.columns
        if self.style.transposed:
            left, right = right, left
            rows, (columns,) = (columns,), rows
        axes = (*rows, columns)
        result = in_registers(name, product.dtype, axes)
        formula = self._formula(region, sketch, [left.value] if packed else [left.value, right.value])
        second = tile.Panels(packed.tensor, (matrix.group,), packed.panel) if packed else right
        convolution = product if product.sliding else None
        dot = tile.Dot(rows, columns, depth, formula, left, second, result, (epilogue(axes, at, result),), convolution)
        return tile.For(matrix.group, (dot,)) if product.sliding and product.groups != 1 else dot

    def _epilogue(self, region: Region, axes: tuple[Axis, ...], at: Subscripts, result: Tile | None) -> Map:
        stage, placed = region.stage, region.stage.place(at)
        stores = [Element(value, self.tiles[value], at) for value in stage.held]
        stores += [Element(value, Tile.stored(value), placed.at[value]) for value in stage.stored]
        own = {*stage.held, *([stage.root.output] if stage.root else [])}
        held = {
            value: self._source(value, region.phase)
            for value in stage.epilogue.inputs
            if value in self.tiles.keys() - own
        }
        loads = (Element(stage.root.output, result, ()),) if stage.root and result else ()
        return Map(axes, Formula(stage.epilogue, placed, held, loads), tuple(stores))

    def _formula(self, region: Region, sketch: Sketch, operands: Sequence[Value]) -> Formula:
        part, phase = sketch.part(operands), Phase.INSIDE if region.phase is Phase.CARRIED else region.phase
        held = {value: self._source(value, phase) for value in (*part.inputs, *operands) if value in self.tiles}
        return Formula(part, held=held)

    def _source(self, value: Value, phase: Phase) -> Tile:
        """Where a stage reads a held value. Within the loop, a running maximum's shift stands in for it."""
        running = self.carries[value].running if value in self.carries and phase is Phase.INSIDE else None
        return running.shift if running else self.tiles[value]

    def _axes(self, region: Region, ranges: Sequence[Range]) -> tuple[Axis, ...]:
        """With the output's axes that a reshape has joined to them, each at its single position."""
        own = {variable: span for variable, span in zip(region.moving, ranges, strict=True) if variable}
        used = {leaf for subscript in region.at for leaf in index.leaves(subscript)}
        joined = {axis: self.tiling.range_of(axis) for axis in sorted(self.tiling.regions.single & used, key=str)}
        return tuple(Axis(*pair) for pair in (joined | own).items())

    def _ranges(self, region: Region) -> list[Range]:
        return [self.tiling.range_of(variable) if variable else Range.whole(1) for variable in region.moving]

    def _tile(self, name: str, dtype: DType, region: Region, value: Value | None = None) -> Tile:
        return held_tile(self.tiling, self.style, region, name, dtype, value)


def _renamed(region: Region, at: Subscripts, inferred: Subscripts) -> Subscripts:
    """A product has variables of its own. This puts inferred subscripts in terms of those, given its element `at`."""
    pairs = zip(region.moving, at, strict=True) if is_product(region) else ()
    own: dict[index.Symbol | Variable, Index] = {variable: new for variable, new in pairs if variable}
    return tuple(index.substitute(subscript, own) for subscript in inferred)


def _keep_operands(body: Sequence[Statement]) -> tuple[Statement, ...]:
    """A map whose tile the next operation reduces, all of it, needs no pass of its own."""
    result: list[Statement] = []
    for statement in body:
        before = result[-1] if result else None
        if isinstance(before, Map) and isinstance(statement, tile.Reduce) and len(before.stores) == 1:
            (store,), at = before.stores, statement.formula.placement.at[statement.operand]
            is_same_box = set(before.axes) == {*statement.axes, *statement.over} and store.at == at
            if store.value is statement.operand and store.tile.place is Place.SCRATCH and is_same_box:
                result[-1] = replace(statement, formula=before.formula, keeps=(store,))
                continue
        result.append(statement)
    return tuple(result)
