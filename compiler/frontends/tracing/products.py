"""NumPy's sums of products."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import shape_text, static

from ..shaping import flat
from .arrays import Trace, Traced
from .operands import as_numbers, as_traced, axes_of, delivered, promoted
from .views import moveaxis


def _matmul(left: Term, right: Term) -> Term:
    require(left.rank and right.rank, "a matrix product takes no scalars; use *")
    if left.rank == 1 or right.rank == 1:
        return _with_vector(left, right)
    return as_numbers(left).apply(ops.MatMul(), as_numbers(right)).cast(left.dtype)


def _with_vector(left: Term, right: Term) -> Term:
    """Each element of the matrix is used once, so it is read as it lies, unless it is a constant that can be packed."""
    vector, matrix, axis = (right, left, -1) if right.rank == 1 else (left, right, -2)
    require(vector.shape[0] == matrix.shape[axis], f"{shape_text(left.shape)} and {shape_text(right.shape)} do not fit")
    if matrix.value.is_constant and matrix.rank == 2:
        return flat(_matmul(vector.reshape((1, -1)), matrix.transpose((1, 0)) if axis == -1 else matrix))
    factors = as_numbers(matrix).widened(), as_numbers(vector if axis == -1 else vector.reshape((-1, 1))).widened()
    return (factors[0] * factors[1]).reduce("sum", [axis]).squeeze([axis]).cast(left.dtype)


def _vecdot(left: Term, right: Term) -> Term:
    require(left.shape[-1:] == right.shape[-1:], f"{shape_text(left.shape)} and {shape_text(right.shape)} end unalike")
    return _summed("...i,...i->...", left, right)


def _summed(equation: str, first: Term, *others: Term) -> Term:
    return as_numbers(first).apply(ops.Einsum(equation), *map(as_numbers, others)).cast(first.dtype)


PRODUCTS: Mapping[str, Callable[[Term, Term], Term]] = {
    "matmul": _matmul,
    "matvec": lambda matrix, vector: _matmul(matrix, vector.reshape((*vector.shape, 1))).squeeze([-1]),
    "vecdot": _vecdot,
    "vecmat": lambda vector, matrix: _matmul(vector.reshape((*vector.shape[:-1], 1, -1)), matrix).squeeze([-2]),
}
"""The ufuncs among them, by name."""


def _as_arrays(trace: Trace, *operands: Any) -> list[Term]:
    """In one type. These functions make arrays of Python's numbers first, so a float widens float32."""
    return promoted(trace, *(as_traced(trace, operand) for operand in operands))


def einsum(trace: Trace, subscripts: str, *operands: Any, out: Any = None, optimize: Any = False) -> Term | Traced:
    require(isinstance(subscripts, str), "np.einsum can be traced only with its subscripts as a string")
    terms = _as_arrays(trace, *operands)
    if optimize is not False and len(terms) > 2:
        subscripts, terms = _in_cheapest_order(subscripts, terms, optimize)
    return delivered(_summed(subscripts, *terms), out)


def _in_cheapest_order(equation: str, terms: Sequence[Term], optimize: Any) -> tuple[str, list[Term]]:
    """Operands are multiplied from left to right, so they are sorted by when NumPy's own plan first takes them."""
    examples = [np.broadcast_to(0.0, list(map(index.likely, term.shape))) for term in terms]
    pending, order = [[position] for position in range(len(terms))], list[int]()
    for step in np.einsum_path(equation, *examples, optimize=optimize)[0][1:]:
        order += [position for taken in sorted(step) for position in pending[taken]]
        pending = [*(group for at, group in enumerate(pending) if at not in step), []]
    left, arrow, right = equation.partition("->")
    labels = left.split(",")
    return ",".join(labels[at] for at in order) + arrow + right, [terms[at] for at in order]


def tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Term:
    left, right = _as_arrays(trace, a, b)
    pairs = axes if isinstance(axes, Sequence) else (range(-operator.index(axes), 0), range(axes))
    left_axes, right_axes = axes_of(pairs[0], left.rank), axes_of(pairs[1], right.rank)
    summed = [left.shape[axis] for axis in left_axes]
    require(
        summed == [right.shape[axis] for axis in right_axes],
        f"the summed axes of {shape_text(left.shape)} and {shape_text(right.shape)} differ in size",
    )
    left_rest = [axis for axis in range(left.rank) if axis not in left_axes]
    right_rest = [axis for axis in range(right.rank) if axis not in right_axes]
    rows, columns = [left.shape[axis] for axis in left_rest], [right.shape[axis] for axis in right_rest]
    depth = index.product(summed)
    left = left.transpose((*left_rest, *left_axes)).reshape([index.product(rows), depth] if rows else [depth])
    right = right.transpose((*right_axes, *right_rest)).reshape([depth, index.product(columns)] if columns else [depth])
    return _matmul(left, right).reshape((*rows, *columns))


def dot(trace: Trace, a: Any, b: Any, out: Any = None) -> Term | Traced:
    a, b = as_traced(trace, a), as_traced(trace, b)
    if not (a.ndim and b.ndim):
        return delivered(trace.term(a * b), out)
    return delivered(tensordot(trace, a, b, (-1, max(b.ndim - 2, 0))), out)


def inner(trace: Trace, a: Any, b: Any) -> Any:
    a, b = as_traced(trace, a), as_traced(trace, b)
    return tensordot(trace, a, b, (-1, -1)) if a.ndim and b.ndim else a * b


def vdot(trace: Trace, a: Any, b: Any) -> Term:
    return _vecdot(*map(flat, _as_arrays(trace, a, b)))


def outer(trace: Trace, a: Any, b: Any) -> Any:
    return as_traced(trace, a).ravel()[:, None] * as_traced(trace, b).ravel()


def cross(trace: Trace, a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (moveaxis(trace, as_traced(trace, side), axis, 0) for side in (a, b))
    require(len(a) == len(b) == 3, "np.cross can be traced only for vectors of three elements")
    return np.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def correlate(trace: Trace, a: Any, v: Any, mode: str = "valid") -> Term:
    signal, taps = (term.reshape([1]) if not term.rank else term for term in _as_arrays(trace, a, v))
    require(signal.rank == taps.rank == 1, "np.convolve and np.correlate take vectors")
    is_swapped = index.at_most(signal.shape[0] + 1, taps.shape[0])
    signal, taps = (taps, signal) if is_swapped else (signal, taps)
    (size,) = static(taps.shape, "the shorter vector's length")
    require(index.at_most(size, signal.shape[0]), "one vector must be the shorter throughout the range of sizes")
    margins = {"valid": (0, 0), "same": (size // 2, (size - 1) // 2), "full": (size - 1, size - 1)}
    require(mode in margins, f"mode must be one of {', '.join(margins)}")
    sliding = ops.Convolve((1,), (1,), margins[mode][:1], margins[mode][1:])
    source, weights = (as_numbers(term).reshape((1, 1, *term.shape)) for term in (signal, taps))
    result = flat(source.apply(sliding, weights)).cast(signal.dtype)
    return result.flip(0) if is_swapped else result


def convolve(trace: Trace, a: Any, v: Any, mode: str = "full") -> Term:
    a, v = (np.atleast_1d(as_traced(trace, side)) for side in (a, v))
    a, v = (v, a) if index.at_most(a.term.shape[0] + 1, v.term.shape[0]) else (a, v)
    return correlate(trace, a, v[::-1], mode)


IMPLEMENTATIONS = {
    np.convolve: convolve,
    np.correlate: correlate,
    np.cross: cross,
    np.dot: dot,
    np.einsum: einsum,
    np.inner: inner,
    np.outer: outer,
    np.tensordot: tensordot,
    np.vdot: vdot,
}
