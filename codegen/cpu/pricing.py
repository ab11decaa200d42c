"""What the CPU's schedules share in their estimates. The factors are fitted to whole-model profiles."""

from sketchfuse.ir.index import ceiling_divide

from ..target.cpu import ASSUMED_HERTZ, CpuTarget

SHORTEST_SHARED_SECONDS = 4e-6
"""On one core. Less work than this is done before other threads could join in."""
SHORTEST_TASK_SECONDS = 0.5e-6
SHORTEST_SPARE_TASK_SECONDS = 3e-6
"""For tasks beyond one for each core, which only even out the load."""
USUAL_TASKS = 32
"""Enough that a thread which falls behind holds up little."""

WEIGHT_OF_MOST_CORES = 0.2
"""A package that is not built for one machine is priced for few cores. Idle cores of a larger one count this much."""


def task_count(target: CpuTarget, seconds: float) -> int:
    """For work of these estimated seconds. It gives the cores equal shares, unless tasks would be too short."""
    cores, work = target.most_cores, (seconds - target.rates.launch_seconds) * target.priced_cores
    if cores == 1 or work < SHORTEST_SHARED_SECONDS:
        return 1
    affordable, wanted = int(work / SHORTEST_SPARE_TASK_SECONDS) // cores, max(USUAL_TASKS // cores, 2)
    count = cores * max(min(affordable, wanted), 1)
    while work / count < SHORTEST_TASK_SECONDS:
        count //= 2
    return count


def imbalance(target: CpuTarget, tasks: int, longest: float = 1) -> float:
    """By how much tasks take longer than a perfect division. The longest takes `longest` times their mean."""

    def on(cores: int) -> float:
        return max(ceiling_divide(tasks, cores), longest) * cores / tasks

    few = on(target.priced_cores)
    return few if target.cores else few + WEIGHT_OF_MOST_CORES * (on(target.most_cores) - few)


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
        """For one pass. The longer of loading and computing hides most of the other."""
        computing = arithmetic / own_passes
        return max(computing, loading) + 0.25 * min(computing, loading)

    # Past two readers, most find the weights in the shared cache.
    from_memory = min(readers, 2) * weights / rates.memory / (1.2 if is_shared else 1)
    first = from_memory + max(readers - 2, 0) * weights / rates.caches[1].bandwidth
    later = 0 if 2 * pulled <= rates.caches[0].bytes else pulled / rates.bandwidth(weights)
    return overlapped(first) + (own_passes - 1) * overlapped(later)
