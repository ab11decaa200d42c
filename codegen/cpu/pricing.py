"""What the CPU's schedules share in their estimates. The factors are fitted to whole-model profiles."""

from collections.abc import Sequence

from sketchfuse.ir.index import ceiling_divide

from ..target.cpu import ASSUMED_HERTZ, CpuTarget

SHORTEST_STEP = 4.4
"""Cycles from one multiply-add to the next on the same accumulator, with some slack."""

SHORTEST_SHARED_SECONDS = 4e-6
"""On one core. Less work than this is done before other threads could join in."""
SHORTEST_TASK_SECONDS = 0.5e-6
SHORTEST_SPARE_TASK_SECONDS = 3e-6
"""For tasks beyond one for each core, which only even out the load."""
USUAL_TASKS = 32
"""Enough that a thread which falls behind holds up little."""

WEIGHT_OF_MOST_CORES = 0.2
"""A package that is not built for one machine is priced for few cores. Idle cores of a larger one count this much."""

MOST_ROWS = 12
"""Each row of a register tile may need a register for its address."""


def task_count(target: CpuTarget, seconds: float) -> int:
    """For work of these estimated seconds. It gives the cores equal shares, unless tasks would be too short."""
    cores, work = target.most_cores, (seconds - target.rates.launch_seconds) * target.priced_cores
    if cores == 1 or work < SHORTEST_SHARED_SECONDS:
        return 1
    count = cores * max(min(int(work / SHORTEST_SPARE_TASK_SECONDS) // cores, max(USUAL_TASKS // cores, 2)), 1)
    while work / count < SHORTEST_TASK_SECONDS:
        count //= 2
    return count


def imbalance(target: CpuTarget, tasks: int, longest: float = 1) -> float:
    """By how much tasks take longer than a perfect division. The longest takes `longest` times their mean."""

    def on(cores: int) -> float:
        return max(ceiling_divide(tasks, cores), longest) * cores / tasks

    few = on(target.priced_cores)
    return few if target.cores else few + WEIGHT_OF_MOST_CORES * (on(target.most_cores) - few)


def tile_shapes(target: CpuTarget, width: int) -> list[tuple[int, int]]:
    """The (rows, columns) that fit the registers, beside the columns' vectors and one broadcast value."""
    shapes = []
    for count in (2, 3, 4, 1):
        # NEON has no broadcasting load worth the name: LLVM keeps each row's value in a register of its own.
        per_row = count + (target.architecture == "aarch64")
        most = min((target.registers - count - 1) // per_row, MOST_ROWS)
        shapes += [(rows, count * width) for rows in range(most, max(most - (3 if count > 1 else 4), 0), -1)]
    return shapes


def best_of_each_width(ranked: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Width also decides how panels fit the cache and divide among threads, so no width is ruled out by its speed."""
    widths = dict.fromkeys(columns for _, columns in ranked)
    return [next(tile for tile in ranked if tile[1] == width) for width in widths]


def product_cycles(rows: int, columns: int, depth: int, tile: tuple[int, int], width: int) -> float:
    """What a product takes with all its operands in the cache, leftover tiles included."""
    cycles = 0.0
    for height, down in ((tile[0], rows // tile[0]), (rows % tile[0], 1)):
        for breadth, across in ((tile[1], columns // tile[1]), (columns % tile[1], 1)):
            if height and breadth:
                count = ceiling_divide(breadth, width)
                # Two multiply-adds and two loads a cycle, which never overlap perfectly.
                step = max(height * count / 2, (height + count) / 2, SHORTEST_STEP)
                # With AVX-512, a broadcast that is used once is part of its multiply-add.
                step += (count if count == 1 and width == 16 else height + count) / 16
                cycles += down * across * (depth * step + height * count + 12)
    return cycles


def seconds_of(target: CpuTarget, cycles: float) -> float:
    """Shared evenly among the priced cores."""
    return cycles / (target.priced_cores * ASSUMED_HERTZ)


def with_streaming(target: CpuTarget, arithmetic: float, weights: int, passes: int, is_shared: bool) -> float:
    """Seconds for arithmetic that makes several passes over weights which start in main memory.

    If the weights are shared, the cores divide the passes, and each must pull in all the weights for itself.
    """
    rates, readers = target.rates, min(target.priced_cores, passes) if is_shared else 1
    pulled, own_passes = readers * weights, passes / readers

    def overlapped(loading: float) -> float:
        computing = arithmetic / own_passes
        return max(computing, loading) + 0.25 * min(computing, loading)

    # Past two readers, most find the weights in the shared cache.
    first = (
        min(readers, 2) * weights / rates.memory / (1.2 if is_shared else 1)
        + max(readers - 2, 0) * weights / rates.caches[1][1]
    )
    later = 0 if 2 * pulled <= rates.caches[0][0] else pulled / rates.bandwidth(weights)
    return overlapped(first) + (own_passes - 1) * overlapped(later)
