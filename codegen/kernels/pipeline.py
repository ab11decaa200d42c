"""Several stages in one kernel. A point of the grid takes one tile of the output through all of them.

What each stage must compute for that tile is inferred (`ir/fusion/regions.py`). Here it becomes operations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from sketchfuse.ir import index, ops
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

from ..tile import operations as tile
from ..tile.operations import Axis, Element, Formula, Map, Place, Read, Statement, Tile, in_registers
from ..view import channels_last
from .carrying import Carry
from .matrices import Matrix, is_product, row_axes
from .tilings import is_sliding

FOLLOWS = Variable("follows", 2)


@dataclass(frozen=True)
class Style:
    """What a target settles about a pipeline before its operations are written."""

    pitch: Callable[[int, bool], int]
    """The room for a tile's innermost axis, given its length and whether a product or a reduction reads the tile."""
    transposed: bool = False
    """Whether products swap their rows and columns, and tiles their last two axes."""
    reuses_overlap: bool = False
    """Whether a team keeps what its last point computed, where the next one needs it too."""
    carries_in_registers: bool = False
    place: Place = Place.SCRATCH
    """Of the tiles that pass from stage to stage."""


@dataclass(frozen=True)
class Packed:
    tensor: Value
    panel: int = 0


def pipeline_grid(tiling: Tiling, style: Style, packed: Mapping[Node, Packed]) -> tile.Grid:
    writer = _Writer(tiling, style, packed)
    phases: dict[Phase, list[Statement]] = {phase: [] for phase in Phase}
    for region in tiling.regions.regions:
        if region.phase is Phase.CARRIED:
            in_loop, afterwards = writer.carried(region)
            phases[Phase.INSIDE] += in_loop
            phases[Phase.AFTER] += afterwards
        else:
            phases[region.phase] += writer.stage(region)
    carried = tuple(value for carry in writer.carries.values() for value in carry.carried)
    loop = [tile.For(tiling.chunk, _keep_operands(phases[Phase.INSIDE]), carried)] if carried else []
    body = (*_keep_operands(phases[Phase.BEFORE]), *loop, *_keep_operands(phases[Phase.AFTER]))
    return tile.Grid(
        tuple(tiling.counters[axis] for axis in grid_order(tiling.regions)), body, FOLLOWS if writer.reuses else None
    )


@lru_cache(maxsize=64)
def grid_order(regions: Regions) -> list[int]:
    """The output's axes, outermost first. One that fewer stages move with goes further in, where they can be reused."""

    def stages_moving(axis: int) -> int:
        own = index.leaves(regions.axes[axis])
        return sum(any(own & regions.sources(subscript) for subscript in region.at) for region in regions.regions)

    order = memory_order(regions.regions, regions.regions[-1], False)
    is_spatial = any(is_sliding(region) for region in regions.regions)
    # Bands of an image overlap, so there the channels go outside them.
    return sorted(range(len(order)) if is_spatial else order, key=lambda axis: -stages_moving(axis))


def last_counter(tiling: Tiling) -> Index:
    """The one along which a team's points follow one another; 0 if there is one tile."""
    return next(
        (counter for axis in reversed(grid_order(tiling.regions)) if (counter := tiling.counters[axis]) != 0), 0
    )


def memory_order(regions: Sequence[Region], region: Region, transposed: bool) -> list[int]:
    """The axes of a stage's tiles, outermost first."""
    rank = len(region.at)
    if rank > 2 and any(is_sliding(other) and len(other.at) == rank for other in regions):
        return channels_last(rank)
    return [*range(rank - 2), rank - 1, rank - 2] if transposed and rank >= 2 else list(range(rank))


def overlap(tiling: Tiling, region: Region, order: Sequence[int]) -> tuple[int, int] | None:
    """The axis along which a stage's box overlaps the one before it on the grid, and by how much it advances.

    Only the outermost axis of a tile can be shifted. A box that does not move at all advances by 0.
    """
    counter = last_counter(tiling)
    if counter == 0 or region.phase is not Phase.BEFORE or region.stage.stored:
        return None
    box = tiling.box(region)
    steps = {axis: index.stride(box[axis].start, counter) for axis in order}
    moving = [axis for axis in order if region.moving[axis]]
    if not moving:
        return None
    outermost = next((axis for axis in moving if box[axis].most > 1), moving[-1])
    if is_product(region):
        # What is left of the box must still be a run of rows, across whole panels.
        leading = row_axes(region.root, box)[0]
        if leading not in moving or (leading != outermost and any(step != 0 for step in steps.values())):
            return None
        outermost = leading
    step = steps.pop(outermost)
    if not isinstance(step, int) or any(other != 0 for other in steps.values()):
        return None
    return (outermost, step) if 0 <= step < box[outermost].most else None


class _Writer:
    def __init__(self, tiling: Tiling, style: Style, packed: Mapping[Node, Packed]) -> None:
        self.tiling, self.style, self.packed = tiling, style, packed
        self.regions = tiling.regions.regions
        self.tiles: dict[Value, Tile] = {}
        self.carries: dict[Value, Carry] = {}
        self.reuses = False

    def stage(self, region: Region) -> list[Statement]:
        stage, ranges = region.stage, self._ranges(region)
        self.tiles |= {value: self._tile(value.name, value.dtype, region, value) for value in stage.held}
        shifts: list[Statement] = []
        order = memory_order(self.regions, region, self.style.transposed)
        if self.style.reuses_overlap and (found := overlap(self.tiling, region, order)):
            axis, step = found
            own, self.reuses = ranges[axis], True
            kept = (own.most - step) * index.of(FOLLOWS)
            ranges[axis] = Range(own.start + kept, own.stop, own.most)
            held = [self.tiles[value] for value in stage.held if step]
            shifts = [tile.Shift(link, step * link.strides[axis], kept * link.strides[axis]) for link in held]

        def epilogue(axes: tuple[Axis, ...], at: Subscripts, result: Tile | None) -> Map:
            return self._epilogue(region, axes, at, result)

        if stage.root is None:
            return [*shifts, epilogue(self._axes(region, ranges), region.at, None)]
        return [*shifts, self._root(region, ranges, stage.sketch, stage.root.inputs[0], epilogue)]

    def carried(self, region: Region) -> tuple[list[Statement], list[Statement]]:
        """What goes into the loop, and what comes after it."""
        stage, root, term, ranges = region.stage, region.stage.root, region.term, self._ranges(region)
        assert root is not None and term is not None
        total = self._tile(f"{root.output.name}.total", root.output.dtype, region)
        if self.style.carries_in_registers and is_product(region):
            total = replace(total, place=Place.REGISTERS)
        is_followed = any(other.repaired_for and other.repaired_for.value is root.output for other in self.regions)
        carry = Carry.of(root, total, region.at, index.largest(count_of(self.tiling.chunk)), is_followed)
        self.carries[root.output] = carry
        finishes: list[Statement] = []

        def update(axes: tuple[Axis, ...], at: Subscripts, result: Tile | None) -> Map:
            assert result is not None and root is not None and term is not None
            # A product has variables of its own, and the inferred subscripts must be put in terms of them.
            pairs = zip(region.moving, at, strict=True) if is_product(region) else ()
            own: dict[index.Symbol | Variable, Index] = {variable: new for variable, new in pairs if variable}

            def element(value: Value, source: Tile, place: Subscripts) -> Element:
                return Element(value, source, tuple(index.substitute(subscript, own) for subscript in place))

            maximum, here = region.repaired_for, replace(carry, at=at)
            running = self.carries[maximum.value].running if maximum else None
            repair = element(maximum.value, running.repair, maximum.at) if maximum and running else None
            factors = [element(factor.value, self.tiles[factor.value], factor.at) for factor in term.deferred]
            self.tiles |= {value: self._tile(value.name, value.dtype, region, value) for value in stage.held}
            finishes.extend([here.last_repair(axes)] if carry.running else [])
            finishes.append(here.finish(self._epilogue(region, axes, at, None), term, factors, repair))
            return here.update(axes, result, repair)

        operation = self._root(region, ranges, Sketch((*stage.sketch.nodes, *term.nodes), ()), term.value, update)
        return [operation], finishes

    def _root(
        self,
        region: Region,
        ranges: Sequence[Range],
        sketch: Sketch,
        operand: Value,
        epilogue: Callable[[tuple[Axis, ...], Subscripts, Tile | None], Map],
    ) -> Statement:
        root, axes = region.stage.root, self._axes(region, ranges)
        assert root is not None
        name = root.output.name + (".chunk" if region.phase is Phase.CARRIED else "")
        if is_product(region):
            return self._dot(region, ranges, sketch, operand, name, epilogue)
        result, formula = in_registers(name, root.output.dtype, axes), self._formula(region, sketch, [operand])
        if is_stencil(root):
            weights = self.packed[root].tensor if root in self.packed else None
            return tile.Window(
                Stencil.of(root), axes, region.at, formula, weights, result, epilogue(axes, region.at, result)
            )
        assert isinstance(root.operator, ops.Reduce)
        over = tuple(Axis(variable, self.tiling.range_of(variable)) for variable in region.over)
        formula = replace(formula, placement=Placement({operand: region.operand_at}, frozenset()))
        return tile.Reduce(root.operator, axes, over, formula, operand, result, epilogue(axes, region.at, result))

    def _dot(
        self,
        region: Region,
        ranges: Sequence[Range],
        sketch: Sketch,
        operand: Value,
        name: str,
        epilogue: Callable[[tuple[Axis, ...], Subscripts, Tile | None], Map],
    ) -> Statement:
        root = region.stage.root
        assert root is not None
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
            (left, right), rows, (columns,) = (right, left), (columns,), rows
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
        return Formula(
            part, held={value: self._source(value, phase) for value in (*part.inputs, *operands) if value in self.tiles}
        )

    def _source(self, value: Value, phase: Phase) -> Tile:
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


def held_tile(
    tiling: Tiling, style: Style, region: Region, name: str, dtype: DType, value: Value | None = None
) -> Tile:
    """Scratch for a stage's box."""
    regions, box = tiling.regions.regions, tiling.box(region)
    readers = [other for other in regions if value in other.stage.sketch.inputs]
    is_read_by_rows = any(not other.stage.root or not is_stencil(other.stage.root) for other in readers)
    strides, stride, padded = [0] * len(box), 1, 0
    for axis in reversed(memory_order(regions, region, style.transposed)):
        if box[axis].most > 1:
            strides[axis] = stride
            has_rows = math.prod(own.most for own in box) > box[axis].most
            stride *= box[axis].most if padded else style.pitch(box[axis].most, is_read_by_rows and has_rows)
            padded = padded or stride
    extents, origin = tuple(own.most for own in box), tuple(own.start for own in box)
    return Tile(name, dtype.arithmetic, extents, style.place, tuple(strides), origin, padded=padded)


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
