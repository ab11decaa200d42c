"""The part of a kernel's price that does not depend on its schedule."""

from dataclasses import dataclass, replace
from functools import lru_cache

from sketchfuse.ir import index
from sketchfuse.ir.fusion.horizontal import independent_parts
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch, is_root
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.index_maps import Slice
from sketchfuse.ir.ops.components.reductions import Window
from sketchfuse.ir.types import DType

from .schedule import Job, stored_precision


@dataclass(frozen=True)
class Estimate:
    seconds: float
    flops: int
    """As the model states them, whatever the algorithm."""
    bytes: int
    """Read or written at least once."""


def overhead_seconds(job: Job, rereads: float = 1) -> float:
    """Seconds for the launch, the elementwise work and the traffic: all but the roots and their weights.

    `rereads` is how often the schedule evaluates each element of a root's prologue.
    """
    rates = job.target.rates
    return (
        rates.launch_seconds + traffic_seconds(job) + (job.work.other + job.work.prologue * rereads) / rates.operations
    )


@lru_cache(maxsize=64)
def traffic_seconds(job: Job) -> float:
    """For touching each tensor once, but for the weights of products."""
    sketch = job.sketch
    if len(parts := independent_parts(sketch)) > 1:
        return sum(traffic_seconds(replace(job, sketch=part)) for part in parts)
    operands = [root.inputs[1] for root in sketch.roots if isinstance(root.operator, Contraction)]
    weights = {value for value in operands if value.is_constant}
    sizes = [touched_bytes(job, value) for value in (*sketch.inputs, *sketch.outputs) if value not in weights]
    rates = job.target.rates
    if not job.is_cpu:
        return sum(sizes) / rates.bandwidth(sum(sizes))
    near = sum(size for size in sizes if not is_far(job, size))
    far, last_cache_bytes = sum(sizes) - near, rates.caches[-1].bytes
    return near / rates.bandwidth(min(sum(sizes), last_cache_bytes)) + far / rates.memory


def is_far(job: Job, size: int) -> bool:
    """Whether a tensor of these bytes comes from main memory. That must not depend on its kernel's other tensors, or a
    merge could seem to push it out of the cache."""
    return 2 * size > job.target.rates.caches[-1].bytes


def touched_bytes(job: Job, value: Value) -> int:
    elements = index.likely(value.type.elements)
    if job.reads_in_part and value not in job.sketch.producers:
        readers = job.sketch.readers[value]
        if all(isinstance(node.operator, Lookup | Slice) for node in readers):
            elements = min(elements, sum(index.likely(node.output.type.elements) for node in readers))
    return elements * (stored_precision(job.precision) if value.dtype == DType.F32 else value.dtype).size


def moved_bytes(job: Job) -> int:
    """Of all its inputs and outputs."""
    return sum(touched_bytes(job, value) for value in (*job.sketch.inputs, *job.sketch.outputs))


def root_operations(root: Node) -> int:
    """Multiply-adds for a product; additions or comparisons for any other root."""
    if isinstance(root.operator, Contraction):
        return Product.of(root).multiplications
    if isinstance(root.operator, Window):
        return index.likely(root.output.type.elements * index.product(root.operator.size))
    return index.likely(root.inputs[0].type.elements)


def flops(sketch: Sketch) -> int:
    total = 0
    for node in sketch.nodes:
        if is_root(node):
            total += root_operations(node) * (2 if isinstance(node.operator, Contraction) else 1)
        elif isinstance(node.operator, Elementwise) and node.operator.cost:
            total += index.likely(node.output.type.elements)
    return total


def describe(job: Job, seconds: float) -> Estimate:
    return Estimate(seconds, flops(job.sketch), moved_bytes(job))
