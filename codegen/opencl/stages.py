"""What one work-group of a pipeline does at each stage: its time, its registers and its local memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product as combinations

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
from ..kernels.tilings import elementwise_operations, rows_and_columns, sizes_of, tiled_stages
from ..schedule import Job
from ..target.device import DeviceProfile
from . import mma_timing, timing
from .configs import QUAD, AnyTiling, GroupTiling, WarpTiling, pitch_of
from .limits import OVERLAP, dividing, power_of_two, profile
from .local_memory import Demand, lay_out
from .mma import side_of, twin_bytes
from .mma_timing import Task
from .tensor_cores import FRAGMENT, WARP, WORDS_DEEP, instruction_for
from .tiles import MOST_FETCHED
from .timing import Needs, Problem, Work

STYLE = Style(
    lambda length, by_rows: pitch_of(length) if by_rows else ceiling_divide(length, QUAD) * QUAD,
    carries_in_registers=True,
)

PER_LOCAL_ELEMENT = 2.0
PER_ROW = 30.0
"""Instructions, to take an element from local memory, and to settle a row."""
MOST_ROWS_PER_ITEM = 8


def members_for(items: int, rows: int, length: int) -> int:
    """How many work-items share one of a tile's rows."""
    return power_of_two(min(items / rows, length / QUAD))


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
    task: Task | None = None
    """If it is for tensor cores."""

    def work(self, tiling: AnyTiling) -> Work:
        if isinstance(tiling, GroupTiling):
            return timing.dot_work(self.problem, tiling)
        assert self.task is not None
        return mma_timing.product_work(self.task, tiling)

    def registers(self, tiling: AnyTiling) -> float:
        if isinstance(tiling, GroupTiling):
            return timing.dot_registers(self.problem, tiling)
        return mma_timing.product_needs(tiling).registers

    def tiling(self, items: int, column_items: int, slices: int, k0: int) -> AnyTiling:
        """On tensor cores, `column_items` counts warps, and `k0` words of depth."""
        if self.task:
            row_warps = items // (WARP * column_items)
            sides = ((self.rows, row_warps), (self.columns, column_items))
            rows, columns = (FRAGMENT * ceiling_divide(length, FRAGMENT * warps) for length, warps in sides)
            return WarpTiling(
                self.task.instruction, rows, columns, k0 // WORDS_DEEP, row_warps, column_items, width=QUAD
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
            QUAD,
            stages_left,
            stages_left or not self.is_packed,
            left_overruns=self.left_in_place,
        )


class Stages:
    def __init__(self, job: Job, tiling: Tiling, on_tensor_cores: bool = False) -> None:
        self.on_tensor_cores = on_tensor_cores
        self.job, self.tiling, self.device = job, tiling, profile(job)
        self.regions = sorted(
            tiling.regions.regions, key=lambda region: Phase.INSIDE if region.phase is Phase.CARRIED else region.phase
        )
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
        return lay_out(self._demands(items, tilings)).bytes + twin_bytes(self.job, items)

    def seconds(self, items: int, tilings: Mapping[Region, AnyTiling]) -> float:
        work = sum((self._work(region, items, tilings.get(region)) for region in self.regions), Work())
        carried = sum(shape.m0 * shape.n0 for region, shape in tilings.items() if region.phase is Phase.CARRIED)
        registers = max(
            (self.products[region].registers(shape) for region, shape in tilings.items()),
            default=40,
        )
        needs = Needs(items, registers + carried, self.local_bytes(items, tilings))
        computing = timing.staged_seconds(self.device, self.tiling.likely_tiles, needs, work)
        traffic = cost.traffic_seconds(self.job)
        return self.device.rates.launch_seconds + computing + traffic - OVERLAP * min(traffic, computing)

    def _work(self, region: Region, items: int, tiling: AnyTiling | None) -> Work:
        sizes, stage = self.sizes[region], region.stage
        operations = elementwise_operations(self.tiling, region, sizes, keeps_left=False)
        once = timing.instructions(items, operations / items) + timing.stores(
            sizes.elements * sum(value.dtype.size for value in stage.stored)
        )
        each = timing.waits(barriers=bool(stage.held) or region.phase is Phase.CARRIED)
        reads_memory = any(value not in self.job.sketch.producers for value in stage.sketch.inputs)
        if tiling:
            each += self.products[region].work(tiling)
            each += timing.instructions(
                items, (tiling.m0 * tiling.n0 / tiling.slices if stage.held or region.phase is Phase.CARRIED else 0)
            )
        elif stage.root is None:
            turns = ceiling_divide(sizes.elements, QUAD * items)
            each += timing.instructions(items, QUAD * PER_LOCAL_ELEMENT * turns) + timing.waits(
                reads_memory * turns / 2
            )
        elif isinstance(stage.root.operator, ops.Reduce):
            members = members_for(items, sizes.elements, sizes.combined)
            turns, steps = (
                ceiling_divide(sizes.elements * members, items),
                ceiling_divide(sizes.combined, QUAD * members),
            )
            each += timing.instructions(items, turns * (QUAD * PER_LOCAL_ELEMENT * steps + PER_ROW))
            each += timing.waits(reads_memory * turns * steps / 2, turns * math.ceil(math.log(members, 8)))
        else:
            vectors = sizes.elements / dividing(QUAD, sizes.box[1] if len(sizes.box) > 1 else 1)
            each += timing.instructions(items, timing.PER_STENCIL_TAP * sizes.combined * max(vectors / items, 0.5))
        return once + each * sizes.turns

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
            if region in tilings and isinstance(region.root.operator, ops.Convolve) and region.root.operator.groups > 1:
                yield Demand(None, dtype, tiles=self.held[region])
            if region in tilings:
                yield Demand(
                    region, dtype, tilings[region].local_elements, tilings[region].partial_elements, self.held[region]
                )
            else:
                exchanged = items if root and isinstance(root.operator, ops.Reduce) else 0
                yield Demand(region, dtype, exchanged, exchanged, self.held[region])

    def _shape(self, region: Region) -> ProductShape:
        product, box, sizes = Product.of(region.root), self.tiling.box(region), self.sizes[region]
        rows, columns = rows_and_columns(region, [own.most for own in box])
        groups = index.largest(product.groups) if product.sliding else 1
        problem = Problem(
            1,
            rows,
            (columns,),
            sizes.combined * groups,
            product.taps,
            dividing(QUAD, product.channels),
            product.dtype.arithmetic.size,
        )
        packed, is_carried = is_packed(self.job, region.root), region.phase is Phase.CARRIED
        task = None
        if self.on_tensor_cores and (instruction := instruction_for(self.job, region.root)):
            left, right = (side_of(self.job, region.stage.sketch, region.root, side, instruction) for side in (0, 1))
            sources = region.stage.sketch.part(region.root.inputs[:1]).inputs or region.root.inputs[:1]
            is_stored = self.job.sketch.producers.keys().isdisjoint(sources)
            # The stage's other work is priced apart.
            sides = (side._replace(operations=0) for side in (left._replace(is_copy=left.is_copy and is_stored), right))
            task = Task(problem, instruction, next(sides), next(sides), 0, 0, 0)
        return ProductShape(
            rows,
            max(columns // groups, 1),
            problem,
            self._is_left_in_place(region),
            packed,
            is_carried,
            not box[product.column_axis].is_fixed,
            task,
        )

    def _is_left_in_place(self, region: Region) -> bool:
        """Whether the left operand is a held tile that can be read four steps of depth at a time."""
        product, term = Product.of(region.root), region.term
        operand = term.value if term else region.root.inputs[0]
        nodes = Sketch((*region.stage.sketch.nodes, *(term.nodes if term else ())), ()).part([operand]).nodes
        source = nodes[0].inputs[0] if nodes and nodes[0].inputs else operand
        holder = next((other for other in self.regions if source in other.stage.held), None)
        if holder is None or not all(map(is_floating, nodes)):
            return False
        is_innermost = memory_order(self.tiling.regions.regions, holder, False)[-1] == (
            1 if product.sliding else operand.rank - 1
        )
        return product.channels % QUAD == 0 or (
            not nodes and is_innermost and product.taps == 1 and (not product.sliding or product.groups == 1)
        )


@lru_cache(maxsize=1 << 14)
def _best_tiling(
    device: DeviceProfile, shape: ProductShape, items: int, groups: int, before: int, held: int
) -> AnyTiling | None:
    """`held` counts the bytes of all tiles, and `before` those that are live when this product starts."""
    problem, found = shape.problem, []
    for tiling in _warp_tilings(shape, items) if shape.task else _item_tilings(shape, items):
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
    across = [
        count
        for count in (1, 2, 4, 8, 16, 32, 64, 128)
        if shape.columns / 4 <= QUAD * count < 2 * shape.columns or count == 1
    ]
    for column_items, slices, k0 in combinations(
        across, (1,) if shape.is_carried else (1, 2, 4, 8, 16), (4, 8, 16, 32)
    ):
        depth = k0 * slices
        if column_items * slices > items or (depth >= 2 * shape.problem.depth and depth > QUAD):
            continue
        tiling = shape.tiling(items, column_items, slices, k0)
        assert isinstance(tiling, GroupTiling)
        fetched = (tiling.rows * tiling.stages_left + tiling.columns * tiling.stages_right) * depth
        if tiling.m0 <= MOST_ROWS_PER_ITEM and fetched <= MOST_FETCHED * items:
            yield tiling


def _warp_tilings(shape: ProductShape, items: int) -> Iterator[AnyTiling]:
    for column_warps, deep in combinations((1, 2, 4, 8), (1, 2, 4)):
        if WARP * column_warps <= items:
            tiling = shape.tiling(items, column_warps, 1, deep * WORDS_DEEP)
            if (
                deep == 1 or tiling.depth < 2 * shape.problem.depth
            ) and tiling.rows * tiling.depth <= MOST_FETCHED * items:
                yield tiling
