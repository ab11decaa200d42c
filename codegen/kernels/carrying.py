"""Reductions that a loop builds up a chunk at a time. `ir/fusion/streaming.py` has the algebra."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.streaming import Term
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.ops.components.index_maps import Subscripts

from ..tile.operations import Axis, Carried, Element, Map, Tile
from .scalars import Scalars, lowest

MOST_PLAIN_CHUNKS = 256
"""Past this many chunks, a carried sum also carries what its additions have rounded away."""


@dataclass(frozen=True)
class RunningMaximum:
    """What the sums that follow a maximum need of it."""

    shift: Tile
    """The maximum so far, but finite, so that a chunk that is wholly masked does not give inf - inf."""
    repair: Tile
    """The factor that takes a sum from the last shift to this one."""


@dataclass(frozen=True)
class Followed:
    """Where a sum finds its maximum, while splits are combined."""

    partial: Element
    shift: Element
    repair: Element


@dataclass(frozen=True)
class Carry:
    """One carried reduction, over the box of its result that a tile holds."""

    root: Node
    total: Tile
    at: Subscripts
    error: Tile | None
    """What a long sum has rounded away."""
    running: RunningMaximum | None

    @staticmethod
    def of(root: Node, total: Tile, at: Subscripts, chunks: int, is_followed: bool) -> "Carry":
        """`is_followed` says that some sum is repaired for this maximum."""

        def beside(suffix: str) -> Tile:
            return replace(total, name=f"{root.output.name}.{suffix}")

        is_sum = not isinstance(root.operator, ops.Reduce) or root.operator.kind == "sum"
        error = beside("error") if is_sum and chunks > MOST_PLAIN_CHUNKS and total.dtype.is_float else None
        return Carry(root, total, at, error, RunningMaximum(beside("shift"), beside("repair")) if is_followed else None)

    @property
    def carried(self) -> list[Carried]:
        operator, dtype = self.root.operator, self.total.dtype
        values = [Carried(self.total, operator.identity(dtype) if isinstance(operator, ops.Reduce) else 0)]
        values += [Carried(self.error, 0)] if self.error else []
        return values + ([Carried(self.running.shift, lowest(dtype))] if self.running else [])

    def update(self, axes: tuple[Axis, ...], chunk: Tile, repair: Element | None) -> Map:
        """Takes in one chunk's result."""
        scalars = Scalars(self.total.dtype)
        return self._take(scalars, axes, scalars.load(chunk.name, chunk), repair)

    def leave(self, axes: tuple[Axis, ...], partial: Element) -> Map:
        """Stores what one split of the stream has come to."""
        scalars = Scalars(self.total.dtype)
        return scalars.map(axes, [replace(partial, value=scalars.load("total", self.total, self.at))])

    def absorb(self, axes: tuple[Axis, ...], partial: Element, followed: Followed | None) -> Map:
        """Takes in what one split has left. Its sum goes from that split's own shift to the shift so far."""
        scalars = Scalars(self.total.dtype)
        part = scalars.load("part", partial.tile, partial.at)
        if followed:
            maximum = scalars.load("own_maximum", followed.partial.tile, followed.partial.at)
            own = scalars.apply("own_shift", ops.Maximum(), maximum, lowest(scalars.dtype))
            fall = scalars.apply("fall", ops.Sub(), own, scalars.load("shift", followed.shift.tile, followed.shift.at))
            part = scalars.apply("part", ops.Mul(), part, scalars.apply("share", ops.Exp(), fall))
        return self._take(scalars, axes, part, followed.repair if followed else None)

    def _take(self, scalars: Scalars, axes: tuple[Axis, ...], part: Value, repair: Element | None) -> Map:
        operator, total = self.root.operator, scalars.load("earlier", self.total, self.at)
        factor = scalars.load("repair", repair.tile, repair.at) if repair else None
        total = scalars.apply("repaired", ops.Mul(), total, factor) if factor else total
        if self.error:
            error = scalars.load("error", self.error, self.at)
            error = scalars.apply("error", ops.Mul(), error, factor) if factor else error
            part = scalars.apply("part", ops.Sub(), part, error)
        new = scalars.apply("total", operator.combiner if isinstance(operator, ops.Reduce) else ops.Add(), total, part)
        stores = [Element(new, self.total, self.at)]
        if self.error:
            # Kahan's summation. Once the sum is infinite, there is nothing to make up for.
            lost = scalars.apply("lost", ops.Sub(), scalars.apply("added", ops.Sub(), new, total), part)
            error = scalars.apply("error", ops.Where(), _is_finite(scalars, lost), lost, 0)
            stores.append(Element(error, self.error, self.at))
        if self.running:
            shift = scalars.apply("shift", ops.Maximum(), new, lowest(self.total.dtype))
            fall = scalars.apply("fall", ops.Sub(), scalars.load("last_shift", self.running.shift, self.at), shift)
            stores.append(Element(shift, self.running.shift, self.at))
            stores.append(Element(scalars.apply("repair", ops.Exp(), fall), self.running.repair, self.at))
        return scalars.map(axes, stores)

    def last_repair(self, axes: tuple[Axis, ...]) -> Map:
        """From the last shift to the true maximum. They differ only where that is not finite."""
        assert self.running is not None
        scalars = Scalars(self.total.dtype)
        shift = scalars.load("shift", self.running.shift, self.at)
        maximum = scalars.load("maximum", self.total, self.at)
        repair = scalars.apply("repair", ops.Exp(), scalars.apply("fall", ops.Sub(), shift, maximum))
        return scalars.map(axes, [Element(repair, self.running.repair, self.at)])

    def finish(self, epilogue: Map, term: Term, factors: Sequence[Element], repair: Element | None) -> Map:
        """The epilogue on the root's true result. `factors` are where the term's deferred ones lie."""
        scalars, result = Scalars(self.total.dtype), self.root.output
        total = scalars.load("total", self.total, self.at)
        scale = scalars.load("repair", repair.tile, repair.at) if repair else None
        for factor, element in zip(term.deferred, factors, strict=True):
            operator = ops.Div() if factor.divides else ops.Mul()
            scale = scalars.apply("scale", operator, scale or 1, scalars.load("factor", element.tile, element.at))
        total = scalars.apply("scaled", ops.Mul(), total, scale) if scale else total
        if term.guarded and scale:
            # The weights are NaN just where their sum is 0 or NaN.
            total = scalars.apply("guarded", ops.Where(), _is_finite(scalars, scale), total, 0)
        formula = epilogue.formula
        nodes = (*scalars.nodes, Node(ops.Broadcast(result.shape), (total,), (result,)), *formula.sketch.nodes)
        sketch = Sketch(nodes, formula.sketch.outputs)
        return replace(epilogue, formula=replace(formula, sketch=sketch, loads=tuple(scalars.loads)))


def _is_finite(scalars: Scalars, value: Value) -> Value:
    return scalars.apply("is_finite", ops.Less(), scalars.apply("size", ops.Abs(), value), np.inf)
