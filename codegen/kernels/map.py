"""Sketches with no root, and cumulative sums."""

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.horizontal import independent_parts
from sketchfuse.ir.fusion.placement import Placement
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index

from ..tile.operations import Axis, Element, Formula, Grid, Map, Part, Scan, Tile, in_registers
from .accesses import Views
from .nest import Vectors, domain_nest, output_stores, sweep


def map_grid(sketch: Sketch, views: Views, vectors: Vectors, alignment: int = 1) -> Grid:
    """Independent parts take the points one after another, each from a multiple of `alignment`."""
    maps = [one_map(part, views, vectors) for part in independent_parts(sketch)]
    grids = [Grid(counters, (operation,)) for counters, operation in maps]
    if len(grids) == 1:
        return grids[0]
    shares = [index.round_up(grid.points, alignment) for grid in grids]
    point = index.variable("point", sum(shares))
    parts: list[Part] = []
    taken: Index = 0
    for grid, share, (_, operation) in zip(grids, shares, maps, strict=True):
        parts.append(Part(point - taken, tuple(grid.variables), operation))
        taken += share
    return Grid((point,), tuple(parts))


def one_map(sketch: Sketch, views: Views, vectors: Vectors) -> tuple[tuple[Index, ...], Map]:
    """The counters of a grid, and what each point of it does."""
    loops = sweep(domain_nest(sketch, views), vectors)
    placed = placement.place(sketch, loops.at)
    return loops.counters, Map(loops.axes, Formula(sketch, placed), output_stores(sketch, placed), loops.lanes)


def scan_grid(sketch: Sketch, views: Views, vectors: Vectors) -> Grid:
    """A point runs along the summed axis, with its lanes across it."""
    (root,) = sketch.roots
    (operand,) = root.inputs
    loops = sweep(domain_nest(sketch, views), vectors, may_reduce_lanes=False)
    result = in_registers(root.output.name, root.output.dtype, loops.axes)
    formula = Formula.of(sketch.part([operand]), {operand: loops.at})
    after = epilogue(sketch, root.output, result, (*loops.axes, *loops.over), placement.place(sketch, loops.at))
    return Grid(loops.counters, (Scan(loops.axes, loops.over, formula, operand, result, after, loops.lanes),))


def epilogue(sketch: Sketch, root: Value, result: Tile, axes: tuple[Axis, ...], placed: Placement) -> Map:
    """Stores the outputs of a sketch with one root, given a tile of that root's result."""
    formula = Formula(sketch.part(sketch.outputs, [root]), placed, loads=(Element(root, result, ()),))
    return Map(axes, formula, output_stores(sketch, placed))
