"""Pooling, LRN's window and depthwise convolution."""

from collections.abc import Mapping
from dataclasses import replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.stencil import Stencil, is_stencil
from sketchfuse.ir.fusion.tiling import blocks
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index, Variable

from ..schedule import Job
from ..tile.operations import Axis, Formula, Grid, Window, in_registers
from .accesses import Access, Views, accesses_of, reads
from .map import epilogue


def is_one_stencil(job: Job) -> bool:
    """Whether the `window` template of either target is meant for it."""
    return job.form in (Form.WINDOW, Form.PRODUCT) and is_stencil(job.sketch.roots[0]) and job.leaves_tile_open


def pack_taps(builder: Builder, stencil: Stencil) -> tuple[Value, ...]:
    """Weights as `[*window, channels]`."""
    if not stencil.has_weights:
        return ()
    weights = stencil.root.inputs[1]
    flat = builder.add(ops.Reshape((weights.shape[0], *weights.shape[2:])), weights)
    return (builder.add(ops.Transpose((*range(1, flat.rank), 0)), flat),)


def whole_window(sketch: Sketch, weights: Value | None) -> Window:
    """One operation over all of the result. A target arranges its axes, and `window_grid` then cuts them."""
    (root,) = sketch.roots
    stencil = Stencil.of(root)
    every = [Axis.whole(f"i{number}", extent) for number, extent in enumerate(root.output.shape)]
    axes, at = tuple(axis for axis in every if axis.variable.extent != 1), tuple(axis.position for axis in every)
    result = in_registers(root.output.name, root.output.dtype, axes)
    after = epilogue(sketch, root.output, result, axes, placement.place(sketch, at))
    return Window(stencil, axes, at, Formula(sketch.part([stencil.operand])), weights, result, after)


def window_grid(window: Window, sizes: Mapping[Variable, int]) -> Grid:
    """A point takes a block of each axis in `sizes`, and one position of the others."""
    counters: list[Index] = []
    axes = []
    for axis in window.axes:
        variable = axis.variable
        if variable in sizes:
            counter, block = blocks(f"{variable}_block", variable.extent, sizes[variable])
            axes.append(Axis(variable, block))
        counters.append(counter if variable in sizes else axis.position)
    result = in_registers(window.result.name, window.result.dtype, tuple(axes))
    loads = tuple(replace(load, tile=result) for load in window.epilogue.formula.loads)
    after = replace(window.epilogue, axes=tuple(axes), formula=replace(window.epilogue.formula, loads=loads))
    return Grid(tuple(counters), (replace(window, axes=tuple(axes), result=result, epilogue=after),))


def window_accesses(window: Window, views: Views) -> tuple[list[Access], list[Access]]:
    """What the first tap reads, and what the epilogue touches."""
    source = tuple(window.stencil.position(axis, subscript, 0) for axis, subscript in enumerate(window.at))
    return reads(window.formula, [(window.stencil.operand, source)], views), accesses_of(window.epilogue, views)


def slides_along(window: Window, axis: Axis) -> bool:
    return any(window.at[moving] == index.of(axis.variable) for moving in window.stencil.moving)
