"""NumPy's sums, extremes and statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.reductions import Kind
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

from ..shaping import flat
from .arrays import Trace, Traced
from .operands import as_numbers, as_traced, axes_of, axis_of, delivered, listed, stand_in, store, with_axis


@dataclass(frozen=True)
class Over:
    """The elements that a reduction takes."""

    axes: tuple[int, ...]
    keepdims: bool
    mask: Term | None

    @staticmethod
    def of(trace: Trace, x: Term, axis: Any, keepdims: bool, where: Any = True) -> "Over":
        mask = None if where is True else trace.term(where, bool).broadcast(x.shape)
        return Over(axes_of(axis, x.rank), keepdims, mask)

    def reduce(self, kind: Kind, x: Term) -> Term:
        """The reduced axes stay, until `finished`."""
        if self.mask:
            x = self.mask.select(x, ops.Reduce(kind, self.axes).identity(x.dtype))
        return x.reduce(kind, self.axes)

    def count(self, x: Term) -> Term:
        if self.mask:
            return self.mask.cast(DType.I64).reduce("sum", self.axes).cast(x.dtype)
        return x.like(index.product(x.shape[axis] for axis in self.axes))

    def finished(self, result: Term, dtype: Any, out: Any = None) -> Term | Traced:
        return delivered((result if self.keepdims else result.squeeze(self.axes)).cast(DType.of(dtype)), out)


def combine(
    kind: Kind,
    function: Any,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Term | Traced:
    dtype = function(stand_in(a)).dtype if dtype is None else dtype
    x = as_numbers(trace.term(a, dtype))
    over = Over.of(trace, x, axis, keepdims, where)
    if kind in ("max", "min") and initial is None:
        is_full = over.mask is None and all(x.shape[axis] != 0 for axis in over.axes)
        require(is_full, f"the {kind}imum of what may be no elements needs initial=")
    result = over.reduce(kind, x)
    if initial is not None:
        result = result.apply(ops.Reduce(kind, over.axes).combiner, as_numbers(trace.term(initial, dtype)))
    return over.finished(result, dtype, out)


def extreme(
    kind: Kind,
    trace: Trace,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Term | Traced:
    return combine(kind, np.max, trace, a, axis, None, out, keepdims, initial, where)


def truth(
    kind: Kind, trace: Trace, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Term | Traced:
    return combine(kind, np.max, trace, a, axis, bool, out, keepdims, kind == "min", where)


def mean(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Term | Traced:
    dtype = np.mean(stand_in(a), dtype=dtype).dtype
    x = trace.term(a, dtype).widened()
    over = Over.of(trace, x, axis, keepdims, where)
    return over.finished(over.reduce("sum", x) / over.count(x), dtype, out)


def spread(
    is_root: bool,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Term | Traced:
    dtype = np.var(stand_in(a), dtype=dtype).dtype
    x = trace.term(a, dtype).widened()
    over = Over.of(trace, x, axis, keepdims, where)
    count = over.count(x)
    deviation = x - over.reduce("sum", x) / count
    freedom = (count - trace.term(ddof, x.dtype.numpy)).apply(ops.Maximum(), 0)
    variance = over.reduce("sum", deviation * deviation) / freedom
    return over.finished(variance.apply(ops.Sqrt()) if is_root else variance, dtype, out)


def average(trace: Trace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = as_traced(trace, a)
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    weights = as_traced(trace, weights)
    dtype = np.average(stand_in(a), weights=stand_in(weights)).dtype
    if weights.term.shape != a.term.shape:
        require(axis is not None, "weights of another shape than the array's need an axis")
        weights = np.moveaxis(weights[(..., *(None,) * (a.ndim - weights.ndim))], range(weights.ndim), listed(axis))
    return np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / weights.sum(axis, dtype, None, keepdims)


def position(
    operator: type[ops.ArgMax | ops.ArgMin], trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Term:
    x = as_numbers(trace.term(a))
    search: Operator = operator(0 if axis is None else axis_of(axis, x.rank))
    if axis is None:
        return flat(x).apply(search).reshape((1,) * x.rank if keepdims else ())
    return x.apply(search) if keepdims else x.apply(search).squeeze([axis])


def cumsum(trace: Trace, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Term | Traced:
    x = trace.term(a, np.cumsum(stand_in(a), dtype=dtype).dtype)
    x, axis = with_axis(x, axis)
    return delivered(x.apply(ops.CumulativeSum(axis)), out)


def skipping_nan(function: Any, trace: Trace, a: Any, axis: Any = None, **keywords: Any) -> Any:
    if not trace.term(a).dtype.is_float:
        return function(a, axis, **keywords)
    known = ~np.isnan(a) & keywords.pop("where", True)
    is_extreme = function in (np.max, np.min) and "initial" not in keywords
    if not is_extreme and "ddof" not in keywords:
        return function(a, axis, where=known, **keywords)
    # Of too few numbers these give NaN, where the plain function would give an infinity.
    out, keepdims = keywords.pop("out", None), keywords.get("keepdims", False)
    if is_extreme:
        found = function(a, axis, where=known, initial=-math.inf if function is np.max else math.inf, **keywords)
        has_enough = np.any(known, axis, keepdims=keepdims)
    else:
        found = function(a, axis, where=known, **keywords)
        has_enough = np.sum(known, axis, keepdims=keepdims) > keywords["ddof"]
    result = np.where(has_enough, found, math.nan)
    return result if out is None else store(out, trace.term(result))


def norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes: Sequence[int] = axes_of(axis, x.ndim)
    if len(axes) == 1 or ord in (None, "fro"):
        return vector_norm(trace, x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)
    require(len(axes) == 2 and ord in (1, -1, math.inf, -math.inf), f"the matrix norm {ord!r} cannot be traced")
    sums = vector_norm(trace, x, axis=axes[0 if abs(ord) == 1 else 1], keepdims=True, ord=1)
    return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)


def vector_norm(trace: Trace, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    dtype = DType.of(x.dtype) if DType.of(x.dtype).is_float else DType.F64
    wide = x.astype(dtype.arithmetic.numpy)
    if ord in (math.inf, -math.inf):
        result = (np.max if ord > 0 else np.min)(abs(wide), axis, keepdims=keepdims)
    elif ord in (0, 1):
        result = np.sum(abs(wide) if ord else wide != 0, axis, keepdims=keepdims)
    else:
        result = np.sum(wide * wide if ord == 2 else abs(wide) ** ord, axis, keepdims=keepdims) ** (1 / ord)
    return result.astype(dtype.numpy)


def count_nonzero(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a.astype(bool), axis, keepdims=keepdims)


def ptp(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


IMPLEMENTATIONS = {
    np.all: partial(truth, "min"),
    np.amax: partial(extreme, "max"),
    np.amin: partial(extreme, "min"),
    np.any: partial(truth, "max"),
    np.argmax: partial(position, ops.ArgMax),
    np.argmin: partial(position, ops.ArgMin),
    np.average: average,
    np.count_nonzero: count_nonzero,
    np.cumsum: cumsum,
    np.linalg.norm: norm,
    np.linalg.vector_norm: vector_norm,
    np.max: partial(extreme, "max"),
    np.mean: mean,
    np.min: partial(extreme, "min"),
    np.nanmax: partial(skipping_nan, np.max),
    np.nanmean: partial(skipping_nan, np.mean),
    np.nanmin: partial(skipping_nan, np.min),
    np.nanprod: partial(skipping_nan, np.prod),
    np.nanstd: partial(skipping_nan, np.std),
    np.nansum: partial(skipping_nan, np.sum),
    np.nanvar: partial(skipping_nan, np.var),
    np.prod: partial(combine, "product", np.prod),
    np.ptp: ptp,
    np.std: partial(spread, True),
    np.sum: partial(combine, "sum", np.sum),
    np.var: partial(spread, False),
}
