"""Sizes that follow from others, as in `past+new`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.index import Dimension

LARGEST_EXTENT = (1 << 31) - 1
DIM_EXAMPLE = "8, 1,4,16, 1..512, 32..960:32 or past+new"

_ARITHMETIC: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def formula(text: str, names: Sequence[str], size_of: Callable[[str], Dimension], owner: str) -> Dimension:
    """Arithmetic on dimensions. Their names may hold any characters, so the longest that fits is taken."""
    names = sorted(names, key=len, reverse=True)
    pattern = "|".join(rf"(?<!\w){re.escape(name)}(?!\w)" for name in names) or "(?!)"
    source = re.sub(pattern, lambda match: f" _[{names.index(match[0])}] ", text).strip()
    refusal = UserError(
        f"--dim {owner}: {text!r} is not whole numbers, or + - * // % min max of them and of dimensions"
    )

    def value(tree: ast.expr) -> Dimension:
        match tree:
            case ast.Constant(int(number)) if 0 <= number <= LARGEST_EXTENT:
                return number
            case ast.Subscript(ast.Name("_"), ast.Constant(int(number))) if number < len(names):
                return size_of(names[number])
            case ast.Name(name):
                raise UserError(f"--dim {owner}: no --dim gives {name!r}; a size is as in {DIM_EXAMPLE}")
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
                return (index.minimum if name == "min" else index.maximum)(value(left), value(right))
            case ast.BinOp(left, kind, right) if type(kind) in _ARITHMETIC:
                first, second = value(left), value(right)
                if isinstance(kind, ast.FloorDiv | ast.Mod) and not index.at_most(1, second):
                    raise UserError(f"--dim {owner}: a divisor in {text!r} may be 0")
                result: Dimension = _ARITHMETIC[type(kind)](first, second)
                return result
        raise refusal

    try:
        size = value(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise refusal from None
    if not (index.at_most(0, size) and index.at_most(size, LARGEST_EXTENT)):
        raise UserError(f"--dim {owner}: {text!r} must be from 0 to {LARGEST_EXTENT} at every size")
    return size
