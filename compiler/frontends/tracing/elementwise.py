"""NumPy's elementwise functions that are not ufuncs, and our own operators."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.arguments import literal_type
from sketchfuse.ir.calling import is_number, number_among, one_or_all
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.terms import Term

from .arrays import Number, Trace, Traced
from .formulas import FORMULAS
from .operands import as_traced, delivered, promoted, stand_in


def apply_operator(trace: Trace, operator: Operator, *operands: Any) -> Any:
    terms = {
        position: trace.term(operand)
        for position, operand in enumerate(operands)
        if not is_number(operand) and not isinstance(operand, Number)
    }
    dtypes = [term.dtype for term in terms.values()]
    for position, operand in enumerate(operands):
        if isinstance(operand, Number):
            terms[position] = trace.term(operand, literal_type(dtypes, stand_in(operand)).numpy)
        elif is_number(operand):
            terms[position] = trace.term(number_among(operand, dtypes))
    results = trace.builder.add_all(operator, *(terms[position].value for position in range(len(operands))))
    return one_or_all([trace.array(Term(trace.builder, result)) for result in results])


def where(trace: Trace, condition: Any, x: Any = None, y: Any = None) -> Term:
    require(x is not None and y is not None, "with one argument, np.where has a shape that depends on data")
    dtype = np.result_type(stand_in(x), stand_in(y))
    # Unlike a ufunc, it wraps a number that does not fit.
    chosen, otherwise = (
        trace.term(np.asarray(side).astype(dtype) if is_number(side) else side, dtype) for side in (x, y)
    )
    return trace.term(condition, bool).select(chosen, otherwise)


def select(trace: Trace, condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Term:
    result, *choices = promoted(trace, default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = trace.term(condition).select(choice, result)
    return result


def clip(
    trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Term | Traced:
    array = as_traced(trace, a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if array.dtype.kind in "iu":
        # A limit that the type cannot reach is no limit.
        ends = np.iinfo(array.dtype)
        low = None if type(low) is int and low <= ends.min else low
        high = None if type(high) is int and high >= ends.max else high
    limits = {formula: limit for formula, limit in (("maximum", low), ("minimum", high)) if limit is not None}
    result, *terms = promoted(trace, array, *limits.values())
    for formula, term in zip(limits, terms, strict=True):
        result = FORMULAS[formula](result, term)
    return delivered(result, out)


def round(trace: Trace, a: Any, decimals: int = 0) -> Term:
    x = trace.term(a, np.round(stand_in(a), decimals).dtype)
    if not x.dtype.is_float and decimals >= 0:
        return x
    real, scale = x if x.dtype.is_float else trace.term(a, np.float64), 10.0 ** abs(decimals)
    rounded = (real * scale).apply(ops.Round()) / scale if decimals >= 0 else (real / scale).apply(ops.Round()) * scale
    return rounded.cast(x.dtype)


def nan_to_num(trace: Trace, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Term:
    result = trace.term(x)
    if not result.dtype.is_float:
        return result
    dtype, largest = result.dtype.numpy, float(ml_dtypes.finfo(result.dtype.numpy).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    for found, number in ((~result.equals(result), nan), (result.equals(np.inf), high), (result.equals(-np.inf), low)):
        result = found.select(trace.term(number, dtype), result)
    return result


def isclose(trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = b * 1.0 if is_number(b) else as_traced(trace, b) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


def polyval(trace: Trace, p: Any, x: Any) -> Any:
    x = as_traced(trace, x)
    result = np.zeros_like(x)
    for coefficient in p if isinstance(p, Traced) else np.asarray(p):
        result = result * x + coefficient
    return result


def sinc(trace: Trace, x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)


IMPLEMENTATIONS = {
    Operator: apply_operator,
    np.around: round,
    np.clip: clip,
    np.isclose: isclose,
    np.nan_to_num: nan_to_num,
    np.polyval: polyval,
    np.real: as_traced,
    np.round: round,
    np.select: select,
    np.sinc: sinc,
    np.where: where,
}
