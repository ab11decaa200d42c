"""The subscript that stands for a vector's lanes. It needs no TVM, so that schedules can be priced without."""

from sketchfuse.ir import index
from sketchfuse.ir.index import Index

LANE = "lane"


def lanes(count: int) -> Index:
    return index.variable(LANE, count)
