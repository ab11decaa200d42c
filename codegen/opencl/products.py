"""What the two families of convolution and matmul schedule have in common."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension

from ..kernels.panels import is_packed, pack_panels, panel_counts
from ..schedule import Job, within
from .limits import DeviceSchedule, dividing, power_of_two, vector_width, with_overhead
from .multiplier import Tile


class Problem(NamedTuple):
    """All that the price of a product's config depends on, with symbols at their bounds."""

    groups: int
    rows: int
    columns: tuple[int, ...]
    """Of each sibling."""
    depth: int
    taps: int
    piece: int
    """How many elements of the left operand one load can fetch."""
    element_bytes: int

    @staticmethod
    def of(job: Job) -> Problem:
        return Problem.of_products([Product.of(root) for root in job.sketch.roots])

    @staticmethod
    def of_products(products: list[Product]) -> Problem:
        first = products[0]
        groups, rows, depth = map(index.largest, (first.groups, first.rows, first.depth))
        columns = tuple(index.largest(each.columns) for each in products)
        return Problem(
            groups, rows, columns, depth, first.taps, dividing(4, first.channels), first.dtype.arithmetic.size
        )

    def blocks(self, rows: int, columns: int) -> int:
        return self.groups * -(-self.rows // rows) * sum(-(-each // columns) for each in self.columns)


@dataclass(frozen=True)
class ProductSchedule(DeviceSchedule):
    m0: int
    n0: int
    k0: int
    """ACL's register tile: a work-item's rows and columns, and how much depth it takes at each step."""
    row_items: int
    column_items: int
    slices: int
    """The work-group. The slices share the depth, and add up their results in local memory."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.is_one_product

    @abstractmethod
    def tile(self, job: Job) -> Tile: ...

    @abstractmethod
    def root_seconds(self, job: Job) -> float:
        """For the product alone, beyond the first launch."""

    def check(self, job: Job) -> Verdict:
        items = {name: (getattr(self, name), 1024) for name in ("row_items", "column_items", "slices")}
        if self.slices != power_of_two(self.slices):
            return Verdict(self.name, f"slices must be a power of two, not {self.slices}")
        return within(self.name, m0=(self.m0, 32), k0=(self.k0, 64), **items) and vector_width(self.name, "n0", self.n0)

    def work_items(self) -> int:
        return self.row_items * self.column_items * self.slices

    def grid(self, job: Job) -> tuple[Dimension, Dimension, Dimension]:
        """How many groups, blocks of rows and panels of columns."""
        tile, product = self.tile(job), Product.of(job.sketch.roots[0])
        panels = sum(panel_counts(job.sketch.roots, tile.columns))
        return product.groups, index.ceiling_divide(product.rows, tile.rows), panels

    @abstractmethod
    def left_readers(self, job: Job) -> int:
        """How many times each element of the left matrix is fetched."""

    def estimate(self, job: Job) -> float:
        root = job.sketch.roots[0]
        product = Product.of(root)
        overlap = index.largest(product.groups * product.rows * product.depth) / index.largest(
            root.inputs[0].type.elements
        )
        rereads = float(self.left_readers(job) * overlap)
        if not is_packed(job, root):
            rereads = max(rereads, index.largest(self.grid(job)[1]))
        return with_overhead(job, self.root_seconds(job), rereads)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        roots = job.sketch.roots
        return (pack_panels(builder, roots, self.tile(job).columns),) if is_packed(job, roots[0]) else ()
