"""Winograd's transforms of one line of a tile.

Points go in pairs of opposite sign, whose rows differ only in the sign of their odd terms, which halves the work.
"""

from collections.abc import Iterable, Sequence

from sketchfuse.ir.types import DType

from ..tile.transforms import Transforms
from .code import Code, Expr
from .scalar import storage


def transform_input(code: Code, transforms: Transforms, line: Sequence[Expr]) -> list[Expr]:
    points = transforms.points
    results: dict[float, Expr] = {}
    for point in points:
        terms = list(zip(transforms.input_row(point), line, strict=False))
        if point > 0 and all(-other in points for other in points):
            even, odd = _combine(code, terms[0::2]), _combine(code, terms[1::2])
            results[point], results[-point] = code.bind(even + odd), code.bind(even - odd)
        elif point not in results:
            results[point] = _combine(code, terms)
    return [*(results[point] for point in points), _combine(code, zip(transforms.input_row(None), line, strict=True))]


def transform_output(code: Code, transforms: Transforms, line: Sequence[Expr]) -> list[Expr]:
    at = dict(zip(transforms.points, line, strict=False))
    # For each point, what its even powers multiply, and what its odd ones do.
    folded = {
        point: (code.bind(value + at[-point]), code.bind(value - at[-point]))
        if point and -point in at
        else (value, value)
        for point, value in at.items()
        if point >= 0
    }
    results = []
    for power in range(transforms.outputs):
        terms = [(point**power, pair[power % 2]) for point, pair in folded.items()]
        results.append(_combine(code, [*terms, (float(power == transforms.outputs - 1), line[-1])]))
    return results


def _combine(code: Code, terms: Iterable[tuple[float, Expr]]) -> Expr:
    """A weighted sum that starts, if it can, from a term that needs no multiplication."""
    (factor, total), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    if factor != 1:
        total = total * storage.constant(factor, DType.F32)
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = value * storage.constant(factor, DType.F32) + total
    return code.bind(total)
