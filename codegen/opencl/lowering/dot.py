"""A `dot` as a register tile for each work-item. Its operands come straight from memory, or through local memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

from sketchfuse.ir import index, ops
from sketchfuse.ir.index import Dimension, Index

from ...tile.operations import Place, Tile, tiles_written
from ...tir.code import Expr
from ...tir.memory import Registers
from ...tir.vectors import lanes
from ..configs import FAN_IN, QUAD, pitch_of
from ..limits import dividing
from .block import ItemBlock
from .sharing import fold, guarded, remaining, rounds, shared_loop


def multiply(block: ItemBlock, carried: Mapping[Tile, Registers]) -> None:
    config, code, dot = block.config, block.code, block.dot
    steps = index.ceiling_divide(block.depth_count, config.step_elements)
    sums = _Sums(block, steps * config.k0)
    if config.stages_right:
        ends_on_barrier = _add_staged(block, sums, steps)
        overlays_blocks = config.slices > 1 or any(target.place is Place.SCRATCH for target in tiles_written(dot))
        if overlays_blocks and not ends_on_barrier:
            code.barrier()
    else:
        _add_direct(block, sums, steps)
    sums.pairwise.finish()

    def finish(row: Index, vector: Index, total: Expr, slot: Index = 0) -> None:
        cells = {target: (registers, slot) for target, registers in carried.items()}
        for epilogue in dot.epilogues:
            block.finish(epilogue, row, vector, total, cells)

    if config.slices == 1:
        with block.own_results() as (row, vector, slot):
            finish(row, vector, code.bind(sums.totals[slot]), slot)
    else:
        _add_slices(block, sums.totals, finish)


class _Sums:
    """One work-item's accumulators."""

    def __init__(self, block: ItemBlock, terms: Dimension) -> None:
        self.block, self.code, self.config, function = block, block.code, block.config, block.function
        self.totals = function.registers("total", block.dtype, self.config.m0 * self.config.vectors, self.config.width)
        self._halves: Registers | None = None
        with block.own_results() as (_, _, slot):
            self.totals[slot] = block.zero
        self.pairwise = function.pairwise_sum(self.totals, terms, of_products=True)

    def add_products(self, left: Callable[[Index], Expr], right: Callable[[int, Index], Expr], depth: int) -> None:
        """`left` gives `depth` lanes for a row of the block, and `right` a vector for one of those lanes."""
        block, code, config, totals = self.block, self.code, self.config, self._halves or self.totals
        converted = block.function.halves if self._halves else code.bind
        lefts = self._gather("left", config.m0, depth, block.own_row, left)
        for lane in range(depth):
            rights = self._gather("right", config.vectors, config.width, block.own_vector, partial(right, lane))
            with (
                code.loop("row", config.m0, unroll=True) as row,
                code.loop("vector", config.vectors, unroll=True) as vector,
            ):
                factors = converted(code.shuffle([code.bind(lefts[row])], [lane])), converted(rights[vector])
                slot = row * config.vectors + vector
                totals[slot] = block.multiply_add(*factors, totals[slot])

    @contextmanager
    def in_half_precision(self) -> Iterator[None]:
        """The products within are formed and summed as halves. Only their sum joins the float32 total."""
        function = self.block.function
        self._halves = halves = function.half_registers("partial", self.totals.count, self.config.width)
        with self.block.own_results() as (_, _, slot):
            halves[slot] = function.halves(self.block.zero)
        yield
        self._halves = None
        with self.block.own_results() as (_, _, slot):
            self.totals[slot] = self.totals[slot] + function.floats(halves[slot])

    def _gather(
        self, name: str, count: int, width: int, own: Callable[[Index], Index], read: Callable[[Index], Expr]
    ) -> Registers:
        """Reads the work-item's `own` rows, or vectors, of the block."""
        registers = self.block.function.registers(name, self.block.dtype, count, width)
        with self.code.loop(name, count, unroll=True) as number:
            registers[number] = read(own(number))
        return registers


def _add_direct(block: ItemBlock, sums: _Sums, steps: Dimension) -> None:
    code, config = block.code, block.config
    # The left operand is read in pieces that lie within one step, and within one tap.
    width = QUAD if config.left_overruns else _piece_width(dividing(config.k0, block.channels))
    with code.loop("step", steps) as step:
        with (
            sums.in_half_precision() if config.halves else nullcontext(),
            code.loop("piece", config.k0 // width, unroll=True) as number,
        ):
            piece = (step * (config.k0 // width) + number) * config.slices + block.slice
            sums.add_products(
                lambda row: block.left(row, piece, width),
                lambda lane, vector: block.right(piece * width + lane, vector),
                width,
            )
        sums.pairwise.advance(config.k0)


def _piece_width(length: int) -> int:
    """A factor of `length`: 4 or 2 if possible, and otherwise 3, as for the channels of a colour image."""
    return next(width for width in (QUAD, 2, 3, 1) if length % width == 0)


def _add_staged(block: ItemBlock, sums: _Sums, steps: Dimension) -> bool:
    """The next blocks are on their way into registers while the present ones are multiplied.

    Says whether it ended on a barrier.
    """
    code, config, staging = block.code, block.config, _Staging(block)
    staging.fetch(0)
    with code.loop("step", steps) as step:
        copy = code.in_range(step % config.buffers, config.buffers, "copy")
        staging.put(copy)
        code.barrier()
        if steps != 1:
            with guarded(code, step + 1, steps) as following:
                staging.fetch(following)
        with code.loop("quad", config.k0 // QUAD, unroll=True) as number:
            quad = number * config.slices + block.slice

            def left(row: Index) -> Expr:
                if config.stages_left:
                    return staging.left.load(copy, row, quad * QUAD + lanes(QUAD))
                return block.left(row, step * (config.depth // QUAD) + quad, QUAD)

            def right(lane: int, vector: Index) -> Expr:
                return staging.right.load(copy, quad * QUAD + lane, vector * QUAD + lanes(QUAD))

            sums.add_products(left, right, QUAD)
        sums.pairwise.advance(config.k0)
        if ends_on_barrier := config.buffers == 1 and steps != 1:
            code.barrier()
    return ends_on_barrier


class _Staging:
    """Brings one step's blocks from global memory to registers, and from there to local memory."""

    def __init__(self, block: ItemBlock) -> None:
        self.block, self.code, self.config = block, block.code, block.config
        config, memory = block.config, block.team.working_memory(block.dot, block.dtype)
        self.left = memory.carve(memory.offset, config.block_elements, pitch_of(config.depth), 1)
        self.right = memory.carve(memory.offset + config.left_elements, config.block_elements, config.columns, 1)
        self.width = dividing(QUAD, block.channels)
        self.left_shape = (config.rows, config.depth // self.width)
        self.right_shape = (
            (config.depth // QUAD, config.columns)
            if config.right_along_depth
            else (config.depth, config.columns // QUAD)
        )
        self.lefts, self.rights = (
            block.function.registers("fetched", block.dtype, self._turns(*shape), width)
            for shape, width in ((self.left_shape, self.width), (self.right_shape, QUAD))
        )

    def fetch(self, step: Index) -> None:
        block = self.block
        read_right = block.right_along_depth if self.config.right_along_depth else block.right
        with self._share(*self.right_shape) as (number, depth, column):
            self.rights[number] = read_right(step * self.right_shape[0] + depth, column)
        if self.config.stages_left:
            with self._share(*self.left_shape) as (number, row, piece):
                self.lefts[number] = block.left(row, step * self.left_shape[1] + piece, self.width)

    def put(self, copy: Index) -> None:
        with self._share(*self.right_shape) as (number, depth, column):
            if self.config.right_along_depth:
                self.right.store((copy, depth * QUAD + lanes(QUAD), column), self.rights[number])
            else:
                self.right.store((copy, depth, column * QUAD + lanes(QUAD)), self.rights[number])
        if self.config.stages_left:
            with self._share(*self.left_shape) as (number, row, piece):
                self.left.store((copy, row, piece * self.width + lanes(self.width)), self.lefts[number])

    def _turns(self, height: int, breadth: int) -> int:
        return index.ceiling_divide(height * breadth, self.config.items)

    @contextmanager
    def _share(self, height: int, breadth: int) -> Iterator[tuple[Index, Index, Index]]:
        """The work-item's share of an array of vectors: which of its own each is, and where it lies."""
        code = self.code
        with code.loop("load", self._turns(height, breadth), unroll=True) as number:
            slot = number * self.config.items + self.block.team.members.own
            with guarded(code, slot // breadth, height) as line:
                yield number, line, code.in_range(slot % breadth, breadth)


def _add_slices(block: ItemBlock, totals: Registers, finish: Callable[[Index, Index, Expr], None]) -> None:
    """Adds the slices up in local memory, and gives each vector of the block to `finish` once."""
    code, config, item, width = block.code, block.config, block.team.members.own, block.config.width
    per_row = config.columns // width
    count = config.rows * per_row
    add = partial(block.elements.apply, ops.Add(), block.dtype)
    memory = block.team.working_memory(block.dot, block.dtype)
    partials = memory.carve(memory.offset + lanes(width), width)
    with block.own_results() as (row, vector, slot):
        partials.store([block.slice * count + row * per_row + vector], totals[slot])
    code.barrier()
    for survivors in rounds(config.slices):
        with shared_loop(code, survivors * count, item, config.items, unroll=True) as place:
            parts = partials.carve(partials.address([place]), survivors * count * width)
            partials.store([place], fold(code, FAN_IN, parts.load, add))
        code.barrier()
    with shared_loop(code, count, item, config.items, unroll=True) as place:
        parts = partials.carve(partials.address([place]), count * width)
        finish(place // per_row, place % per_row, fold(code, remaining(config.slices), parts.load, add))
