"""Calls of ufuncs, and so Python's operators on arrays."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sketchfuse.ir import index
from sketchfuse.ir.calling import is_number
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.serial import Update
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

from .arrays import Trace, formula_of, spelled
from .formulas import FORMULAS, Formula
from .indexing import update_at
from .operands import as_traced, stand_in, store
from .products import PRODUCTS

_LARGEST_FORMULA = 64
"""In atoms. Each remainder doubles a formula, and a hash of subscripts takes many."""

_BY_NAME: Mapping[str, Formula] = {**FORMULAS, **PRODUCTS}
_COMPARISONS = (np.less, np.less_equal, np.equal, np.not_equal, np.greater, np.greater_equal)
_REDUCTIONS: Mapping[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_UPDATES: Mapping[np.ufunc, Update] = {np.add: "sum", np.multiply: "product", np.maximum: "max", np.minimum: "min"}
_ON_SUBSCRIPTS: Mapping[np.ufunc, Callable[..., Index]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.minimum: index.minimum,
    np.maximum: index.maximum,
}


def call_ufunc(trace: Trace, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
    if "out" in keywords and ufunc.nout == 1:
        (keywords["out"],) = keywords["out"]
    if ufunc is np.divmod and method == "__call__" and not keywords:
        return np.floor_divide(*operands), np.remainder(*operands)
    if method == "reduce" and ufunc in _REDUCTIONS:
        return trace.call(_REDUCTIONS[ufunc], *operands, **{"axis": 0, **keywords})
    if method == "accumulate" and ufunc is np.add:
        return trace.call(np.cumsum, *operands, **{"axis": 0, **keywords})
    if method == "at" and ufunc in _UPDATES:
        return update_at(trace, _UPDATES[ufunc], *operands)
    if method == "outer":
        left, right = (as_traced(trace, operand) for operand in operands)
        method, operands = "__call__", (left[(..., *(None,) * right.ndim)], right)
    name = ufunc.__name__
    # Anybody can make a ufunc and give it one of these names.
    is_known = any(getattr(sys.modules.get(module), name, None) is ufunc for module in ("numpy", "scipy.special"))
    if method != "__call__" or not is_known or name not in _BY_NAME:
        called = spelled(ufunc) if method == "__call__" else f"{spelled(ufunc)}.{method}"
        raise UserError(f"{called} cannot be traced; docs/jit.md lists what can")
    for keyword in keywords.keys() - {"out", "where", "dtype", "casting"}:
        raise UserError(f"{spelled(ufunc)} cannot be traced with {keyword}=")
    return _apply(trace, ufunc, operands, **keywords)


def _apply(
    trace: Trace,
    ufunc: np.ufunc,
    operands: Sequence[Any],
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    given = [_promotion_type(operand) for operand in operands]
    if all(kind in (int, float) for kind in given):
        given = list(map(np.dtype, given))
    wanted: Any = None if dtype is None else type(np.dtype(dtype))
    *dtypes, result_type = ufunc.resolve_dtypes(
        (*given, None if out is None else out.dtype),
        signature=(*(None for _ in operands), wanted),
        casting=casting,
    )
    if ufunc in _COMPARISONS and all(kind.kind in "iu" for kind in dtypes):
        result = _compare_integers(trace, ufunc, operands, dtypes)
    else:
        result = _BY_NAME[ufunc.__name__](*map(trace.term, operands, dtypes)).cast(DType.of(result_type))
    if where is not True:
        require(out is not None, f"{spelled(ufunc)} with where= needs out=, for the other elements")
        result = trace.term(where, bool).select(result.cast(DType.of(out.dtype)), trace.term(out))
    if out is not None:
        return store(out, result)
    return trace.array(result, _formula(ufunc, operands) if result.dtype == DType.I64 else None)


def _promotion_type(operand: Any) -> Any:
    """A NumPy type, or `int` or `float` for a Python number, which gives way to the arrays beside it."""
    example = stand_in(operand)
    return type(example) if type(example) in (int, float) else np.asarray(example).dtype


def _compare_integers(trace: Trace, ufunc: np.ufunc, operands: Sequence[Any], dtypes: Sequence[Any]) -> Term:
    """NumPy compares these exactly, even where no one type holds both."""
    for side, (operand, dtype) in enumerate(zip(operands, dtypes, strict=True)):
        if is_number(operand) and not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max:
            answer = ufunc(np.sign(operand), 0) if side == 0 else ufunc(0, np.sign(operand))
            return trace.term(answer).broadcast(trace.term(operands[1 - side]).shape)
    left, right = map(trace.term, operands, dtypes)
    compare = FORMULAS[ufunc.__name__]
    if left.dtype == right.dtype:
        return compare(left, right)
    signed, answer = (left, ufunc(-1, 0)) if left.dtype.is_signed else (right, ufunc(0, -1))
    return (signed < 0).select(bool(answer), compare(left.cast(DType.U64), right.cast(DType.U64)))


def _formula(ufunc: np.ufunc, operands: Sequence[Any]) -> Index | None:
    """Arithmetic on sizes and subscripts is followed exactly, so that its results can be shapes and addresses."""
    formulas = [formula for operand in operands if (formula := formula_of(operand)) is not None]
    if ufunc not in _ON_SUBSCRIPTS or len(formulas) < len(operands):
        return None
    if ufunc in (np.floor_divide, np.remainder) and not index.at_most(1, formulas[1]):
        return None
    result = _ON_SUBSCRIPTS[ufunc](*formulas)
    return result if index.size(result) <= _LARGEST_FORMULA and index.magnitude(result) < 2**62 else None


IMPLEMENTATIONS = {np.ufunc: call_ufunc}
