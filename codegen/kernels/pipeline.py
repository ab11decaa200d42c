"""Several stages in one kernel. A point of the grid takes one tile of the output through all of them.

What each stage must compute for that tile is inferred (`ir/fusion/regions.py`). Here it becomes operations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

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

from ..tile import operations as tile
from ..tile.operations import Axis, Element, Formula, Map, Place, Read, Statement, Tile, in_registers
from ..view import channels_last
from .carrying import Carry, Followed
from .masking import skipping
from .matrices import Matrix, is_product, row_axes
from .tilings import is_sliding, needed_afterwards

FOLLOWS = Variable("follows", 2)
SLACK = 8
"""The most elements by which a device pads a tile or its rows."""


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
    skips: bool = False
    """Whether chunks that a mask hides are left out."""
    planar: bool = False
    """Whether tiles of images have their lines innermost, and not their channels."""
    place: Place = Place.SCRATCH
    """Of the tiles that pass from stage to stage."""


@dataclass(frozen=True)
class Packed:
    tensor: Value
    panel: int = 0


def pipeline_grids(
    tiling: Tiling, style: Style, packed: Mapping[Node, Packed], partials: Sequence[Value] = ()
) -> tuple[tile.Grid, ...]:
    """If the stream is split, one grid leaves `partials`, of `partial_types`, and a second combines them in order."""
    regions, counters = tiling.regions.regions, tuple(tiling.counters[axis] for axis in grid_order(tiling.regions))
    roots = [region.root.output for region in regions if region.phase is Phase.CARRIED]
    left = {result: Tile.stored(partial) for result, partial in zip(roots, partials, strict=False)}
    first = _Writer(tiling, style, packed, left)
    if not partials:
        body = first.body(regions, tiling.chunk, first.carried)
        # A tile may lie wholly in one operand of a concatenation, and need nothing of the other's stages.
        joins = any(isinstance(node.operator, ops.Concat) for own in regions for node in own.stage.sketch.nodes)
        return (tile.Grid(counters, body, FOLLOWS if first.reuses else None, has_idle_operations=joins),)
    streaming = first.body(
        [region for region in regions if region.phase is not Phase.AFTER], tiling.chunk, first.carried
    )
    second = _Writer(tiling, replace(style, carries_in_registers=False, skips=False), packed, left)
    again = needed_afterwards(tiling.regions)
    later = [region for region in regions if region in again or region.phase >= Phase.CARRIED]
    combining = second.body(later, tiling.split, second.combined)
    return tile.Grid((*counters, tiling.split), streaming, has_idle_operations=True), tile.Grid(
        counters, combining, has_idle_operations=True
    )


def bookkeeping_bytes(tiling: Tiling, members: int, skips: bool) -> int:
    """A bound on the scratch that skipping and the combining of splits take, for a team of this many members."""
    mask = mask_of(tiling.regions) if skips else None
    elements = math.prod(tiling.range_of(row).most for row in mask.rows) + members + SLACK if mask else 0
    for region in tiling.regions.regions:
        if tiling.splits > 1 and region.phase is Phase.CARRIED and is_product(region):
            # Its total, and what that has rounded away, are then no longer in registers.
            elements += 2 * math.prod(own.most + SLACK * (own.most > 1) for own in tiling.box(region))
    return elements * max(root.output.dtype.arithmetic.size for root in _roots(tiling)) if elements else 0


def _roots(tiling: Tiling) -> list[Node]:
    return [region.root for region in tiling.regions.regions if region.stage.root]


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


def memory_order(regions: Sequence[Region], region: Region, transposed: bool, planar: bool = False) -> list[int]:
    """The axes of a stage's tiles, outermost first."""
    rank = len(region.at)
    if rank > 2 and any(is_sliding(other) and len(other.at) == rank for other in regions):
        # Either way the image's first side is outermost, so that a band can be shifted along it.
        return [0, *range(2, rank - 1), 1, rank - 1] if planar else channels_last(rank)
    return [*range(rank - 2), rank - 1, rank - 2] if transposed and rank >= 2 else list(range(rank))


def overlap(tiling: Tiling, region: Region, order: Sequence[int]) -> tuple[int, int] | None:
    """The axis along which a stage's box overlaps the one before it on the grid, and by how much it advances.

    Only the outermost axis of a tile can be shifted. A box that does not move at all advances by 0.
    """
    counter = last_counter(tiling)
    if counter == 0 or tiling.splits > 1 or region.phase is not Phase.BEFORE or region.stage.stored:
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


Halves = tuple[list[Statement], list[Statement]]
"""Of a carried reduction: what goes into the loop, and what comes after it."""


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

    def carried(self, region: Region) -> Halves:
        """Takes in a chunk at each turn."""
        stage, root, term, carry = region.stage, region.root, region.term, self._carry(region)
        assert term is not None
        afterwards: list[Statement] = []

        def update(axes: tuple[Axis, ...], at: Subscripts, result: Tile | None) -> Map:
            assert result is not None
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


def _renamed(region: Region, at: Subscripts, inferred: Subscripts) -> Subscripts:
    """A product has variables of its own. This puts inferred subscripts in terms of those, given its element `at`."""
    pairs = zip(region.moving, at, strict=True) if is_product(region) else ()
    own: dict[index.Symbol | Variable, Index] = {variable: new for variable, new in pairs if variable}
    return tuple(index.substitute(subscript, own) for subscript in inferred)


def held_tile(
    tiling: Tiling, style: Style, region: Region, name: str, dtype: DType, value: Value | None = None
) -> Tile:
    """Scratch for a stage's box."""
    regions, box = tiling.regions.regions, tiling.box(region)
    readers = [other for other in regions if value in other.stage.sketch.inputs]
    is_read_by_rows = any(not other.stage.root or not is_stencil(other.stage.root) for other in readers)
    strides, stride, padded = [0] * len(box), 1, 0
    for axis in reversed(memory_order(regions, region, style.transposed, style.planar)):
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
