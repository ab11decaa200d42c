"""What the CPU's product templates share in their estimates. The factors are fitted to whole-model profiles."""

from ..target.cpu import ASSUMED_CORES, ASSUMED_HERTZ, CpuTarget

SHORTEST_STEP = 4.4
"""Cycles from one multiply-add to the next on the same accumulator, with some slack."""

MANY_CORES = 8


def product_seconds(rows: int, columns: int, depth: int, tile: tuple[int, int], width: int) -> float:
    """What a product takes with all its operands in the cache, leftover tiles included."""
    cycles = 0.0
    for height, down in ((tile[0], rows // tile[0]), (rows % tile[0], 1)):
        for breadth, across in ((tile[1], columns // tile[1]), (columns % tile[1], 1)):
            if height and breadth:
                count = -(-breadth // width)
                # Two multiply-adds and two loads a cycle, which never overlap perfectly.
                step = max(height * count / 2, (height + count) / 2, SHORTEST_STEP) + (height + count) / 16
                cycles += down * across * (depth * step + height * count + 12)
    return cycles / (ASSUMED_CORES * ASSUMED_HERTZ)


def with_streaming(target: CpuTarget, arithmetic: float, weights: int, passes: int, is_shared: bool) -> float:
    """Seconds for arithmetic that makes several passes over weights which start in main memory.

    If the weights are shared, the cores divide the passes, and each must pull in all the weights for itself.
    """
    rates = target.rates
    pulled, own_passes = (ASSUMED_CORES * weights, max(passes / ASSUMED_CORES, 1)) if is_shared else (weights, passes)

    def overlapped(loading: float) -> float:
        computing = arithmetic / own_passes
        return max(computing, loading) + 0.25 * min(computing, loading)

    first = pulled / rates.memory / (1.2 if is_shared else 1)
    later = 0 if 2 * pulled <= rates.caches[0][0] else pulled / rates.bandwidth(weights)
    return overlapped(first) + (own_passes - 1) * overlapped(later)


def imbalance(tasks: int) -> float:
    """By how much equal tasks take longer than a perfect division. Larger machines get a small say."""

    def on(cores: int) -> float:
        return -(-tasks // cores) * cores / tasks

    return on(ASSUMED_CORES) + 0.02 * (on(MANY_CORES) - 1)
