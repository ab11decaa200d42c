"""Bytes that go four to a word, the first in the lowest bits."""

from tvm import tirx

from ..code import Code, Expr, lanes_of
from ..scalar.vector import Vector

DOT = "sf_dot_bytes"
"""Defined in words.cl."""


def packed(code: Code, integers: Expr) -> Expr:
    """The low bytes of 4, 8 or 16 integers, as words."""
    vector = Vector.of(code, integers)
    quads = (vector.pick(range(first, first + 4)) for first in range(0, vector.lanes, 4))
    as_bytes = (quad.call("convert_uchar4", element="uint8") for quad in quads)
    return Vector.join([quad.bound(tirx.call_pure_extern("int32", "as_int", quad.expr)) for quad in as_bytes]).expr


def add_products(code: Code, left: Expr, rights: Expr, sums: Expr) -> Expr:
    """Each lane's sum, plus the products of the left word's unsigned bytes and its right word's signed ones."""
    pairs = zip(Vector.of(code, rights).split(), Vector.of(code, sums, lanes_of(rights)).split(), strict=True)
    return Vector.join([Vector.of(code, left).call(DOT, right, total) for right, total in pairs]).expr
