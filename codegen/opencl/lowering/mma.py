"""A `dot` on tensor cores, with both operands passing through local memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.placement import pulls
from sketchfuse.ir.fusion.sketch import is_literal
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.types import DType

from ...tile.operations import Element, Formula, Map, Place, Tile, in_registers, tiles_written
from ...tir.code import Expr
from ...tir.memory import Registers
from ...tir.opencl import nvidia
from ...tir.vectors import lanes
from ..configs import QUAD
from ..tensor_cores import FRAGMENT, TF32_ROUNDING
from .operands import Operand
from .ring import Ring, Source
from .sharing import fold
from .warps import Box, Lane, Slot, Slots, WarpBlock

MOST_READ_EARLY = 64
"""Floats of a work-item."""


def multiply_on_tensor_cores(block: WarpBlock, carried: Mapping[Tile, Registers]) -> None:
    config, code, dot, lane = block.config, block.code, block.dot, block.lane
    vectors = index.ceiling_divide(config.m0 * config.vectors, config.slices)
    room = 0 if block.function.most_registers or carried else MOST_READ_EARLY // (vectors * config.width)
    parted = [_with_early_reads(epilogue, room // len(dot.epilogues)) for epilogue in dot.epilogues]
    early, epilogues = [reading for reading, _ in parted], [rest for _, rest in parted]
    tiles = {
        store.tile: block.function.registers("early", store.tile.dtype, vectors, config.width)
        for reading in early
        for store in reading.stores
    }

    def run(maps: Sequence[Map], tiles: Mapping[Tile, Registers]) -> None:
        """Each sibling's map, in the blocks that are its own."""
        for operation in (operation for operation in maps if operation.stores):
            box = Box(block.team, lane, block.point, dot.rows, operation.axes[-1])
            assert box.columns is not None
            start, extent = box.columns.range.start, box.columns.variable.extent
            with code.when(code.at_most((0, start), (start + 1, extent)) if len(maps) > 1 else True):
                box.compute(operation, box.slots(tiles) if config.slices == 1 else _slots_of_slice(block, tiles))

    totals = _add_steps(block, index.ceiling_divide(block.depth_count, config.depth), partial(run, early, tiles))
    if config.slices > 1 or any(target.place is Place.SCRATCH for target in tiles_written(dot)):
        code.barrier()  # What comes next overlays the operands.
    run(epilogues, {**carried, **tiles, dot.result: totals if config.slices == 1 else _add_slices(block, totals)})


def _with_early_reads(epilogue: Map, most: int) -> tuple[Map, Map]:
    """A map that reads a few of the epilogue's inputs into registers, and the epilogue as it then is.

    Nothing hides the latency of those reads in a brief kernel, unless they start along with the operands'.
    """
    formula, places = epilogue.formula, defaultdict(list)
    if not any(isinstance(node.operator, ops.Pad | Lookup) for node in formula.sketch.nodes):
        supplied = {*formula.sketch.producers, *formula.held, *(load.value for load in formula.loads)}
        for value, at in pulls(formula.sketch, epilogue.results):
            if value not in supplied and not is_literal(value):
                places[value].append(at)
    read = dict([(value, own[0]) for value, own in places.items() if len(own) == 1][:most])
    elements = tuple(Element(value, in_registers(value.name, value.dtype, ()), ()) for value in read)
    reading = Map(epilogue.axes, Formula.reading(read), elements)
    return reading, replace(epilogue, formula=replace(formula, loads=(*formula.loads, *elements)))


def _slots_of_slice(block: WarpBlock, tiles: Mapping[Tile, Registers]) -> Slots:
    """The warps that share some results deal them out among themselves, a vector of each lane at a time."""
    config, count = block.config, block.config.m0 * block.config.vectors

    def locate(turn: Index) -> Slot:
        number = turn * config.slices + block.slice
        row, vector = block.function.places(index.minimum(number, count - 1), (config.m0, config.vectors))
        cells = {target: (registers, turn) for target, registers in tiles.items()}
        return Slot(row, vector, cells, tests=((number + 1, count),))

    return Slots(index.ceiling_divide(count, config.slices), locate)


def _add_slices(block: WarpBlock, totals: Registers) -> Registers:
    """Through local memory, in a fixed order. Gives this warp's share of the sums."""
    code, config, width = block.code, block.config, block.config.width
    items = config.items // config.slices
    memory = block.team.working_memory(block.dot, DType.F32)
    item = block.team.members.own - block.slice * items
    partials = memory.carve(memory.offset + item * width + lanes(width), totals.count * items * width, items * width)
    with code.loop("sum", totals.count, unroll=True) as number:
        partials.store((block.slice, number), nvidia.viewed(code, totals[number], DType.F32))
    code.barrier()

    def load(number: Index, part: Index) -> Expr:
        return nvidia.viewed(code, partials.load(part, number), block.dtype)

    add = partial(block.elements.apply, ops.Add(), block.dtype)
    own = block.function.registers("total", block.dtype, index.ceiling_divide(totals.count, config.slices), width)
    with code.loop("sum", own.count, unroll=True) as turn:
        number = index.minimum(turn * config.slices + block.slice, totals.count - 1)
        own[turn] = fold(code, config.slices, partial(load, number), add)
    return own


def _add_steps(block: WarpBlock, steps: index.Dimension, meanwhile: Callable[[], None]) -> Registers:
    """The lane's sums over all the depth. `meanwhile` runs while the first blocks are on their way."""
    config, code, function, lane = block.config, block.code, block.function, block.lane
    instructions, name = function.nvidia, config.instruction.name
    left = Operand(block, is_left=True, offset=0)
    right = Operand(block, is_left=False, offset=left.size)
    fragments, pairs = config.warp_rows // FRAGMENT, config.warp_columns // FRAGMENT
    sums = zeroed_sums(block, 2 * fragments * pairs)
    # Each instruction's sum joins the accumulator as one term.
    pairwise = function.pairwise_sum(sums, steps * config.k0, of_products=True)
    first_column = lane.column_warp * config.warp_columns

    def load_left(start: Index, fragment: Index, deep: Index) -> Expr:
        half, line = function.places(lane.number, (2, FRAGMENT))
        position = left.position(start, lane.first_row(fragment) + line, 2 * deep + half)
        return _rounded(left, instructions.load_matrices(left.pointer(position)))

    def by_mma(start: Index) -> None:
        lefts = function.registers("left", DType.U32, fragments, QUAD)
        with code.loop("deep", config.k0, unroll=True) as number:
            deep = lane.slice * config.k0 + number
            with code.loop("fragment", fragments, unroll=True) as fragment:
                lefts[fragment] = load_left(start, fragment, deep)
            with code.loop("pair", pairs, unroll=True) as pair:
                rights = right_fragments(right, lane, start, first_column + pair * FRAGMENT, deep)
                with code.loop("fragment", fragments, unroll=True) as fragment:
                    add_pair(block, sums, fragment * pairs + pair, lefts[fragment], rights)

    def start_wgmma(start: Index) -> None:
        lefts = function.registers("left", DType.U32, config.k0 * fragments, QUAD)
        with (
            code.loop("deep", config.k0, unroll=True) as number,
            code.loop("fragment", fragments, unroll=True) as fragment,
        ):
            lefts[number * fragments + fragment] = load_left(start, fragment, lane.slice * config.k0 + number)
        instructions.start_wgmma(sums)
        with (
            code.loop("deep", config.k0, unroll=True) as number,
            code.loop("fragment", fragments, unroll=True) as fragment,
        ):
            cell = right.unswizzled(start, first_column, 2 * (lane.slice * config.k0 + number))
            own, words = nvidia.address_of(sums[2 * fragment * pairs]), lefts[number * fragments + fragment]
            instructions.wgmma(name, config.warp_columns, own, words, right.pointer(0), cell, right.line_cells)
        instructions.commit_wgmma()

    def before_fetching(_: Index, start: Index) -> None:
        if config.wgmma:
            with code.when(instructions.has_wgmma()):
                start_wgmma(start)

    def after_fetching(_: Index, start: Index) -> None:
        has_wgmma = config.wgmma and instructions.has_wgmma()
        code.branch(has_wgmma, lambda: instructions.await_wgmma(sums), lambda: by_mma(start))
        pairwise.advance(config.k0)

    ring = Ring([Source(operand, lambda step: (block, step)) for operand in (left, right)], steps)
    ring.fill()
    meanwhile()
    ring.run(after_fetching, before_fetching)
    pairwise.finish()
    return as_rows(block, sums, fragments)


def zeroed_sums(block: WarpBlock, count: int) -> Registers:
    """Four for each instruction: two columns of two rows."""
    sums = block.function.registers("sums", block.dtype, count, QUAD)
    with block.code.loop("sum", count, unroll=True) as number:
        sums[number] = block.zero
    return sums


def add_pair(block: WarpBlock, sums: Registers, pair: Index, left: Expr, rights: Expr) -> None:
    """The two instructions for 16 rows and 16 columns."""
    name = block.config.instruction.name
    for half in range(2):
        right = nvidia.picked(block.code, rights, 2 * half, 2 * half + 1)
        sums[2 * pair + half] = block.function.nvidia.mma(name, left, right, sums[2 * pair + half])


def right_fragments(
    right: Operand, lane: Lane, start: Index, column: Index, deep: Index, by_pairs: bool = False
) -> Expr:
    """For the 16 columns from `column`, at the depth of instruction `deep`.

    `by_pairs` says that a lane's two words of the left fragment are neighbours in depth, as two sums of a product are.
    TF32 would have them four apart.
    """
    code, function = right.code, right.function
    if right.config.instruction.operand == DType.F16 and right.is_transposed:
        half, line = function.places(lane.number, (2, FRAGMENT))
        position = right.position(start, deep * FRAGMENT + line, column // 8 + half)
        return function.nvidia.load_matrices(right.pointer(position), transposed=True)
    if right.config.instruction.operand != DType.F32 or not (right.is_transposed or by_pairs):
        second, half, line = function.places(lane.number, (2, 2, 8))
        position = right.position(start, column + 8 * second + line, 2 * deep + half)
        return _rounded(right, function.nvidia.load_matrices(right.pointer(position)))
    if right.is_transposed:
        cell, word = function.places(lane.down, (2, QUAD))
        depths = [2 * lane.across + at if by_pairs else lane.across + QUAD * at for at in range(2)]
        places = [(8 * deep + depth, column // QUAD + 2 * second + cell) for second in range(2) for depth in depths]
        parts = [right.floats(right.position(start, *place), word) for place in places]
    else:
        cell, pair = function.places(lane.across, (2, 2))
        places = [(column + 8 * second + lane.down, 2 * deep + cell) for second in range(2)]
        parts = [right.floats(right.position(start, *place), 2 * pair + lanes(2)) for place in places]
    return _rounded(right, nvidia.viewed(code, nvidia.joined(code, *parts), DType.U32))


def as_rows(block: WarpBlock, sums: Registers, fragments: int) -> Registers:
    """The sums as the lane's vectors, row by row. This only renames registers."""
    code, width = block.code, block.config.width
    pairs = width // 2
    vectors = sums.count // (fragments * pairs)
    totals = block.function.registers("total", block.dtype, 2 * fragments * vectors, width)
    with code.loop("fragment", fragments, unroll=True) as fragment, code.loop("vector", vectors, unroll=True) as vector:
        own = [code.bind(sums[(fragment * vectors + vector) * pairs + pair]) for pair in range(pairs)]
        for half in range(2):
            parts = (nvidia.picked(code, four, 2 * half, 2 * half + 1) for four in own)
            totals[(2 * fragment + half) * vectors + vector] = nvidia.joined(code, *parts)
    return totals


def _rounded(operand: Operand, words: Expr) -> Expr:
    code = operand.code
    if not operand.needs_rounding:
        return words
    floats = nvidia.viewed(code, words, DType.F32)
    return nvidia.viewed(code, nvidia.scaled(code, floats, TF32_ROUNDING), DType.U32)
