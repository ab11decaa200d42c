"""What one work-group of a pipeline does at each stage: its time, its registers and its local memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Phase, Region
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.fusion.tiling import Tiling, count_of
from sketchfuse.ir.index import ceiling_divide

from .. import cost
from ..kernels.carrying import Carry
from ..kernels.holding import Style, held_tile, memory_order
from ..kernels.matrices import is_product
from ..kernels.panels import is_packed
from ..kernels.tilings import elementwise_operations, in_program_order, rows_and_columns, sizes_of, tiled_stages
from ..schedule import Job
from ..target.device import DeviceProfile
from . import mma_timing, timing
from .configs import FAN_IN, QUAD, AnyTiling, GroupTiling, WarpTiling, in_quads, pitch_of
from .limits import OVERLAP, dividing, power_of_two, profile
from .local_memory import Demand, lay_out
from .mma import side_of
from .mma_timing import MmaProblem
from .tensor_cores import FRAGMENT, WARP, WORDS_DEEP, instruction_for, twin_bytes
from .tiles import MOST_FETCHED
from .timing import Needs, Problem, Work

STYLE = Style(lambda length, by_rows: pitch_of(length) if by_rows else in_quads(length), carries_in_registers=True)

PER_LOCAL_ELEMENT = 2.0
PER_ROW = 30.0
"""Instructions, to take an element from local memory, and to settle a row."""
MOST_ROWS_PER_ITEM = 8


def members_for(items: int, rows: int, length: int) -> int:
    """How many work-items share one of a tile's rows."""
    return power_of_two(min(items / rows, length / QUAD))


class Division(NamedTuple):
    """What a config says of one product. On tensor cores, `column_items` counts warps, and `k0` words of depth."""

    column_items: int
    slices: int
    k0: int

    @staticmethod
    def of(tiling: AnyTiling) -> Division:
        if isinstance(tiling, GroupTiling):
            return Division(tiling.column_items, tiling.slices, tiling.k0)
        return Division(tiling.column_warps, 1, tiling.k0 * WORDS_DEEP)


@dataclass(frozen=True)
class ProductShape:
    """A product's part of one tile."""

    rows: int
    columns: int
    """These are bounds."""
    problem: Problem
    left_in_place: bool
    is_packed: bool
    is_carried: bool
    is_cut: bool
    """Whether other tiles or chunks take other columns."""
    mma: MmaProblem | None = None
    """If it is for tensor cores."""

    def work(self, tiling: AnyTiling) -> Work:
        if isinstance(tiling, GroupTiling):
            return timing.dot_work(self.problem, tiling)
        assert self.mma is not None
        return mma_timing.product_work(self.mma, tiling)

    def registers(self, tiling: AnyTiling) -> float:
        if isinstance(tiling, GroupTiling):
            return timing.dot_registers(self.problem, tiling)
        return mma_timing.product_needs(tiling).registers

    def tiling(self, items: int, division: Division) -> AnyTiling:
        column_items, slices, k0 = division
        if self.mma:
            row_warps = items // (WARP * column_items)
            sides = ((self.rows, row_warps), (self.columns, column_items))
            rows, columns = (FRAGMENT * ceiling_divide(length, FRAGMENT * warps) for length, warps in sides)
            return WarpTiling(
                self.mma.instruction, rows, columns, k0 // WORDS_DEEP, row_warps, column_items, width=QUAD
            )
        row_items = items // (column_items * slices)
        m0, n0 = ceiling_divide(self.rows, row_items), QUAD * ceiling_divide(self.columns, QUAD * column_items)
        stages_left = not self.left_in_place
        return GroupTiling(
            m0,
            n0,
            k0,
            row_items,
            column_items,
            slices,
            stages_left=stages_left,
            stages_right=stages_left or not self.is_packed,
            left_overruns=self.left_in_place,
        )


class Stages:
    def __init__(self, job: Job, tiling: Tiling, on_tensor_cores: bool = False) -> None:
        self.on_tensor_cores = on_tensor_cores
        self.job, self.tiling, self.device = job, tiling, profile(job)
        self.regions = in_program_order(tiling.regions.regions)
        self.sizes = {region: sizes_of(tiling, region) for region in self.regions}
        self.products = {region: self._shape(region) for region in tiled_stages(tiling.regions) if is_product(region)}
        self.held = {
            region: tuple(
                held_tile(tiling, STYLE, region, value.name, value.dtype, value) for value in region.stage.held
            )
            for region in self.regions
        }
        self.held_bytes = sum(held.elements * held.dtype.size for tiles in self.held.values() for held in tiles)

    def best_tilings(self, items: int) -> dict[Region, AnyTiling] | None:
        """For each product, the fastest by itself of those that leave the others room. None if nothing fits."""
        limit, tilings = self.device.local_memory_bytes, {}
        if self.held_bytes > limit:
            return None
        before = 0
        for region in self.regions:
            if region in self.products:
                best = _best_tiling(
                    self.device, self.products[region], items, self.tiling.likely_tiles, before, self.held_bytes
                )
                if best is None:
                    return None
                tilings[region] = best
            before += sum(held.elements * held.dtype.size for held in self.held[region])
        return tilings if self.local_bytes(items, tilings) <= limit else None

    def local_bytes(self, items: int, tilings: Mapping[Region, AnyTiling]) -> int:
        return lay_out(self._demands(items, tilings)).bytes + twin_bytes(self.device, items)

    def seconds(self, items: int, tilings: Mapping[Region, AnyTiling]) -> float:
        work = sum((self._work(region, items, tilings.get(region)) for region in self.regions), Work())
        carried = sum(shape.m0 * shape.n0 for region, shape in tilings.items() if region.phase is Phase.CARRIED)
        registers = max(
            (self.products[region].registers(shape) for region, shape in tilings.items()),
            default=timing.OTHER_REGISTERS,
        )
        needs = Needs(items, registers + carried, self.local_bytes(items, tilings))
        computing = timing.staged_seconds(self.device, self.tiling.likely_tiles, needs, work)
        traffic = cost.traffic_seconds(self.job)
        return self.device.rates.launch_seconds + computing + traffic - OVERLAP * min(traffic, computing)

    def _work(self, region: Region, items: int, tiling: AnyTiling | None) -> Work:
        sizes, stage = self.sizes[region], region.stage
        operations = elementwise_operations(self.tiling, region, sizes, keeps_left=False)
        stored_bytes = sizes.elements * sum(value.dtype.size for value in stage.stored)
        once = timing.instructions(items, operations / items) + timing.stores(stored_bytes)
        return once + self._work_of_turn(region, items, tiling) * sizes.turns

    def _work_of_turn(self, region: Region, items: int, tiling: AnyTiling | None) -> Work:
        """Of the root and of local memory, without the elementwise operations."""
        sizes, stage = self.sizes[region], region.stage
        keeps_results = bool(stage.held) or region.phase is Phase.CARRIED
        barrier = timing.waits(barriers=keeps_results)
        reads_memory = any(value not in self.job.sketch.producers for value in stage.sketch.inputs)
        if tiling:
            kept = tiling.m0 * tiling.n0 / tiling.slices if keeps_results else 0
            return barrier + self.products[region].work(tiling) + timing.instructions(items, kept)
        if stage.root is None:
            quads = ceiling_divide(sizes.elements, QUAD * items)
            waits = timing.waits(loads=quads / 2 if reads_memory else 0)
            return barrier + timing.instructions(items, QUAD * PER_LOCAL_ELEMENT * quads) + waits
        if isinstance(stage.root.operator, ops.Reduce):
            members = members_for(items, sizes.elements, sizes.combined)
            rows = ceiling_divide(sizes.elements * members, items)
            quads = ceiling_divide(sizes.combined, QUAD * members)
            rounds = math.ceil(math.log(members, FAN_IN))
            waits = timing.waits(loads=rows * quads / 2 if reads_memory else 0, barriers=rows * rounds)
            return barrier + timing.instructions(items, rows * (QUAD * PER_LOCAL_ELEMENT * quads + PER_ROW)) + waits
        vectors = sizes.elements / dividing(QUAD, sizes.box[1] if len(sizes.box) > 1 else 1)
        return barrier + timing.instructions(items, timing.PER_STENCIL_TAP * sizes.combined * max(vectors / items, 0.5))

    def _demands(self, items: int, tilings: Mapping[Region, AnyTiling]) -> Iterator[Demand]:
        """As `demands_of` finds them in the program, or more."""
        carried = [region for region in self.regions if region.phase is Phase.CARRIED]
        state = []
        for region in carried:
            if region not in tilings:
                total = held_tile(self.tiling, STYLE, region, "total", region.root.output.dtype)
                chunks = index.largest(count_of(self.tiling.chunk))
                carry = Carry.of(region.root, total, region.at, chunks, is_followed=total.dtype.is_float)
                state += [*(value.tile for value in carry.carried), *([carry.running.repair] if carry.running else [])]
        yield Demand(None, self.job.sketch.outputs[0].dtype.arithmetic, tiles=tuple(state))
        for region in self.regions:
            root = region.stage.root
            dtype = (root.output if root else region.stage.sketch.outputs[0]).dtype.arithmetic
            if tiling := tilings.get(region):
                if isinstance(region.root.operator, ops.Convolve) and region.root.operator.groups > 1:
                    # Its tiles outlive each turn of the loop over groups.
                    yield Demand(None, dtype, tiles=self.held[region])
                yield Demand(region, dtype, tiling.local_elements, tiling.partial_elements, self.held[region])
            else:
                exchanged = items if root and isinstance(root.operator, ops.Reduce) else 0
                yield Demand(region, dtype, exchanged, exchanged, self.held[region])

    def _shape(self, region: Region) -> ProductShape:
        product, box, sizes = Product.of(region.root), self.tiling.box(region), self.sizes[region]
        rows, columns = rows_and_columns(region, [own.most for own in box])
        groups = index.largest(product.groups) if product.sliding else 1
        problem = Problem(
            groups=1,
            rows=rows,
            columns=(columns,),
            depth=sizes.combined * groups,
            taps=product.taps,
            piece=dividing(QUAD, product.channels),
            element_bytes=product.dtype.arithmetic.size,
        )
        return ProductShape(
            rows,
            max(columns // groups, 1),
            problem,
            left_in_place=self._is_left_in_place(region),
            is_packed=is_packed(self.job, region.root),
            is_carried=region.phase is Phase.CARRIED,
            is_cut=not box[product.column_axis].is_fixed,
            mma=self._mma_problem(region, problem) if self.on_tensor_cores else None,
        )

    def _mma_problem(self, region: Region, sizes: Problem) -> MmaProblem | None:
        """Without the stage's prologues, epilogue and traffic, which are priced apart."""
        root, sketch = region.root, region.stage.sketch
        instruction = instruction_for(self.job, root)
        if instruction is None:
            return None
        left, right = (side_of(self.job, sketch, root, side, instruction)._replace(operations=0) for side in (0, 1))
        sources = sketch.part(root.inputs[:1]).inputs or root.inputs[:1]
        is_stored = self.job.sketch.producers.keys().isdisjoint(sources)
        left = left._replace(is_copy=left.is_copy and is_stored)
        return MmaProblem(sizes, instruction, left, right, result_operations=0, result_bytes=0, memory_seconds=0)

    def _is_left_in_place(self, region: Region) -> bool:
        """Whether the left operand is a held tile that can be read four steps of depth at a time."""
        product, term = Product.of(region.root), region.term
        operand = term.value if term else region.root.inputs[0]
        nodes = Sketch((*region.stage.sketch.nodes, *(term.nodes if term else ())), ()).part([operand]).nodes
        source = nodes[0].inputs[0] if nodes and nodes[0].inputs else operand
        holder = next((other for other in self.regions if source in other.stage.held), None)
        if holder is None or not all(map(is_floating, nodes)):
            return False
        if product.channels % QUAD == 0:
            return True
        # Otherwise the last quad overruns the depth, which must then end in the padding of the tile's rows.
        depth_axis = 1 if product.sliding else operand.rank - 1
        is_innermost = memory_order(self.tiling.regions.regions, holder)[-1] == depth_axis
        return not nodes and is_innermost and product.taps == 1 and (not product.sliding or product.groups == 1)


@lru_cache(maxsize=1 << 14)
def _best_tiling(
    device: DeviceProfile, shape: ProductShape, items: int, groups: int, before: int, held: int
) -> AnyTiling | None:
    """`held` counts the bytes of all tiles, and `before` those that are live when this product starts."""
    problem, found = shape.problem, []
    for tiling in _warp_tilings(shape, items) if shape.mma else _item_tilings(shape, items):
        needed = max(
            before + tiling.local_elements * problem.element_bytes,
            held + tiling.partial_elements * problem.element_bytes,
        )
        if (
            tiling.m0 * tiling.n0 <= device.accumulators
            and needed <= device.local_memory_bytes
            and not (shape.is_cut and shape.is_packed and tiling.columns != shape.columns)
        ):
            needs = Needs(items, shape.registers(tiling), needed)
            found.append((timing.staged_seconds(device, groups, needs, shape.work(tiling)), tiling))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _item_tilings(shape: ProductShape, items: int) -> Iterator[AnyTiling]:
    # A work-item has from one to four quads of columns, and most work-items have some.
    counts = (2, 4, 8, 16, 32, 64, 128)
    across = [1, *(count for count in counts if shape.columns / 4 <= QUAD * count < 2 * shape.columns)]
    slicings = (1,) if shape.is_carried else (1, 2, 4, 8, 16)
    for column_items, slices, k0 in itertools.product(across, slicings, (4, 8, 16, 32)):
        depth = k0 * slices
        if column_items * slices > items or (depth >= 2 * shape.problem.depth and depth > QUAD):
            continue
        tiling = shape.tiling(items, Division(column_items, slices, k0))
        assert isinstance(tiling, GroupTiling)
        fetched = (tiling.rows * tiling.stages_left + tiling.columns * tiling.stages_right) * depth
        if tiling.m0 <= MOST_ROWS_PER_ITEM and fetched <= MOST_FETCHED * items:
            yield tiling


def _warp_tilings(shape: ProductShape, items: int) -> Iterator[AnyTiling]:
    for column_warps, deep in itertools.product((1, 2, 4, 8), (1, 2, 4)):
        if WARP * column_warps <= items:
            tiling = shape.tiling(items, Division(column_warps, 1, deep * WORDS_DEEP))
            is_too_deep = deep > 1 and tiling.depth >= 2 * shape.problem.depth
            if not is_too_deep and tiling.rows * tiling.depth <= MOST_FETCHED * items:
                yield tiling
