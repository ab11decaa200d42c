"""Products of bytes on a device that multiplies four pairs at once. Each word holds four neighbours in depth."""

from functools import reduce

from sketchfuse.ir import ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Value
from sketchfuse.ir.ops.components.quantised import BYTE_PRODUCTS
from sketchfuse.ir.types import DType

from ..kernels.panels import is_packed
from ..schedule import Job
from ..tile.microkernel import WORD_BYTES
from .limits import divides, profile


def takes_words(job: Job) -> bool:
    """Of a lone product, or of siblings."""
    root = job.sketch.roots[0]
    is_whole = divides(WORD_BYTES, Product.of(root).channels)
    return profile(job).integer_dot and isinstance(root.operator, BYTE_PRODUCTS) and is_packed(job, root) and is_whole


def as_words(builder: Builder, panels: Value) -> Value:
    """`[groups, panels, depth, columns]` of bytes, as a quarter of that depth."""

    def field(place: int) -> Value:
        own = builder.add(ops.Slice(2, place, panels.shape[2] // WORD_BYTES, WORD_BYTES), panels)
        # Only the highest byte keeps its sign.
        own = own if place == WORD_BYTES - 1 else builder.add(ops.Cast(DType.U8), own)
        return builder.add(ops.Mul(), builder.add(ops.Cast(DType.I32), own), builder.constant(256**place, DType.I32))

    return reduce(lambda total, part: builder.add(ops.Add(), total, part), map(field, range(WORD_BYTES)))
