"""Builds the body of one TIR function.

Schedules compute subscripts in `ir.index`, where they simplify, and only then turn them into TIR. A subscript
that holds the variable of `lanes(n)` stands for n elements at once, and whatever is read there is a vector.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

from tvm import ir, tirx

from sketchfuse.ir import index
from sketchfuse.ir.errors import CompilerBug
from sketchfuse.ir.index import Index

from ..target import Target
from ..target.cpu import CpuTarget
from .vectors import LANE, lanes

Expr: TypeAlias = Any
"""A TIR expression. Python's arithmetic operators work on it, and widen a scalar to match a vector."""

UNBOUNDED = {"int64": 1 << 40, "int32": (1 << 31) - 1}
"""By the type of subscripts: the declared length of a buffer whose real length only the memory plan knows."""

LARGEST_NARROW_TERM = 1 << 29
"""The terms of a remainder cancel only in their sum. Past this, a few of them could overflow 32 bits on the way."""


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def element_type(value: Expr) -> str:
    return str(value.ty.dtype).split("x")[0]


def vector_type(element: str, count: int) -> str:
    return element if count == 1 else f"{element}x{count}"


def widen(value: Expr, count: int) -> Expr:
    """A scalar repeated in `count` lanes. A vector stays as it is."""
    return value if lanes_of(value) >= count else tirx.Broadcast(value, count)


def convert(value: Expr, element: str) -> Expr:
    return value if element_type(value) == element else tirx.Cast(vector_type(element, lanes_of(value)), value)


def within_shape(at: Sequence[Index], shape: Sequence[Index]) -> list[tuple[Index, Index]]:
    """The pairs `left <= right` that all hold where the subscripts lie within the shape."""
    return [pair for place, extent in zip(at, shape, strict=True) for pair in ((0, place), (place + 1, extent))]


@dataclass
class _Block:
    statements: list[Any] = field(default_factory=list)
    known: dict[Hashable, Expr] = field(default_factory=dict)

    def body(self) -> Any:
        if len(self.statements) > 1:
            return tirx.SeqStmt(self.statements)
        return self.statements[0] if self.statements else tirx.Evaluate(0)


class Code:
    """Statements are appended to the innermost open `loop` or `when`."""

    def __init__(self, target: Target, fast_math: bool = False) -> None:
        self.target = target
        self.fast_math = fast_math
        self.index_type = "int64" if isinstance(target, CpuTarget) else "int32"
        self._blocks = [_Block()]
        self._declarations: list[Any] = []
        self._sizes: dict[str, Expr] = {}
        self._variables: dict[str, Expr] = {}
        self._vectors: set[index.Symbol | index.Variable] = set()
        self._names = 0

    # Statements

    def append(self, statement: Any) -> None:
        self._blocks[-1].statements.append(statement)

    def declare(self, statement: Any) -> None:
        """Put a statement at the top of the function."""
        self._declarations.append(statement)

    def body(self) -> Any:
        (outermost,) = self._blocks
        return _Block([*self._declarations, *outermost.statements]).body()

    @contextmanager
    def nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Collect a block, and append the statement that `wrap` makes of it."""
        self._blocks.append(_Block())
        yield
        self.append(wrap(self._blocks.pop().body()))

    @contextmanager
    def loop(self, name: str, extent: Index, unroll: bool = False, below: Index | None = None) -> Iterator[Index]:
        """Count from 0 to `extent - 1`. `below` is a simpler bound on the counter, for when the extent varies."""
        if extent == 1:
            yield 0
            return
        counter = self.fresh(name, self.index_type)
        kind = tirx.ForKind.UNROLLED if unroll and isinstance(extent, int) else tirx.ForKind.SERIAL
        start, count = self.index(0), self.index(extent)
        with self.nested(lambda body: tirx.For(counter, start, count, kind, body)):
            yield self.name(counter, extent if below is None else below)

    @contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self.nested(
            lambda body: tirx.Evaluate(0) if condition is False else tirx.IfThenElse(condition, body, None)
        ):
            yield

    def branch(self, condition: Expr | bool, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        bodies = []
        for emit in (then, otherwise):
            self._blocks.append(_Block())
            emit()
            bodies.append(self._blocks.pop().body())
        self.append(tirx.IfThenElse(condition, *bodies))

    def pointer(self, name: str, element: str) -> tuple[Expr, Any]:
        """A pointer for the function's parameters, and the buffer through which to use it."""
        parameter = self.fresh(name, ir.PointerType(ir.PrimType(element), "global"))
        return parameter, self.view(parameter, name, element)

    def view(self, address: Expr, name: str, element: str) -> Any:
        """A buffer at an address that is known on entry. It promises no alignment beyond a byte's."""
        length = self.index(UNBOUNDED[self.index_type])
        buffer = tirx.decl_buffer((length,), element, self._numbered(name), address, data_alignment=1, layout=None)
        self.declare(tirx.DeclBuffer(buffer, data=address))
        return buffer

    def allocate(self, name: str, element: str, count: int, scope: str = "local") -> Any:
        """A small array: registers or stack in scope `local`, OpenCL's local memory in scope `shared`."""
        buffer = tirx.decl_buffer((self.index(count),), element, self._numbered(name), scope=scope, layout=None)
        self.declare(tirx.AllocBuffer(buffer))
        return buffer

    # Values

    def fresh(self, name: str, type: Any) -> Expr:
        return tirx.Var(self._numbered(name), type)

    def bind(self, value: Expr, name: str = "value") -> Expr:
        """Compute once, here. TIR is a tree, so an expression that is used twice must be bound."""
        if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        if isinstance(value, tirx.Select) and isinstance(self.target, CpuTarget) and "float" in element_type(value):
            # TVM's analysis makes an interval of the two sides, and then fails to multiply it. Memory hides it.
            cell = self.allocate("chosen", str(value.ty.dtype), 1)
            self.append(tirx.BufferStore(cell, value, [self.index(0)]))
            value = cell[self.index(0)]
        bound = self.fresh(name, value.ty)
        self.append(tirx.Bind(bound, value))
        return bound

    def remember(self, key: Hashable, compute: Callable[[], Expr]) -> Expr:
        """What was computed under this key in an enclosing block, or else `compute()`."""
        for block in reversed(self._blocks):
            if key in block.known:
                return block.known[key]
        return self.record(key, compute())

    def record(self, key: Hashable, value: Expr) -> Expr:
        self._blocks[-1].known[key] = value
        return value

    def select(self, condition: Expr | bool, chosen: Expr, otherwise: Expr) -> Expr:
        """Both sides are evaluated."""
        if isinstance(condition, bool):
            return chosen if condition else otherwise
        count = max(map(lanes_of, (condition, chosen, otherwise)))
        return tirx.Select(condition, widen(chosen, count), widen(otherwise, count))

    def shuffle(self, vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
        """The picked lanes of the vectors laid end to end."""
        if len(vectors) == 1 and list(picks) == list(range(lanes_of(vectors[0]))):
            return vectors[0]
        # TVM refuses a result that is longer than its sources.
        copies = index.ceiling_divide(len(picks), sum(map(lanes_of, vectors)))
        return tirx.Shuffle(list(vectors) * copies, list(picks))

    def has_vectors_of(self, count: int) -> bool:
        return True

    def fold_lanes(self, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combine a vector's lanes into a scalar, by halves."""
        count = lanes_of(vector)
        if count == 1:
            return vector
        vector, half = self.bind(vector), count // 2
        low, high = (self.bind(self.shuffle([vector], range(start, start + half))) for start in (0, half))
        folded = self.fold_lanes(combine(low, high), combine)
        return combine(self.bind(folded), self.bind(self.shuffle([vector], [count - 1]))) if count % 2 else folded

    # Subscripts

    def name(self, value: Expr, extent: Index) -> Index:
        """A subscript for a TIR integer, or vector of them, that the caller knows to be in `[0, extent)`."""
        if extent == 1:
            return 0
        value = self.bind(value, "index")
        leaf = index.Variable(str(value.name), extent)
        self._variables[leaf.name] = value
        if lanes_of(value) > 1:
            self._vectors.add(leaf)
        return index.of(leaf)

    def in_range(self, subscript: Index, extent: Index, name: str = "index") -> Index:
        """The same number as a variable of its own, which the caller knows to be in `[0, extent)`."""
        if isinstance(subscript, int):
            return subscript
        return self.name(self.bind(self.index(subscript), name), extent)

    def size_parameter(self, symbol: index.Symbol) -> Expr:
        self._sizes[symbol.name] = parameter = self.fresh("size", self.index_type)
        return parameter

    def width(self, subscript: Index) -> int:
        """How many lanes the subscript has."""
        for leaf in index.leaves(subscript):
            if isinstance(leaf, index.Variable) and leaf.name == LANE:
                return index.largest(leaf.extent)
            if leaf in self._vectors:
                return lanes_of(self._variables[leaf.name])
        return 1

    def lane_stride(self, subscript: Index) -> Index | None:
        """The distance from one lane to the next; None if it is uneven."""
        if not self._vectors.isdisjoint(index.leaves(subscript)):
            return None
        return index.stride(subscript, lanes(self.width(subscript)))

    def index(self, subscript: Index) -> Expr:
        if isinstance(subscript, int):
            return tirx.IntImm(self.index_type, subscript)
        count = self.width(subscript)
        if count > 1 and (step := self.lane_stride(subscript)) is not None:
            return tirx.Ramp(self.index(subscript - step * lanes(count)), self.index(step), count)
        is_wide = self.index_type != "int64" and _needs_64_bits(subscript)
        return convert(self._sum(subscript, "int64" if is_wide else self.index_type), self.index_type)

    def at_most(self, *pairs: tuple[Index, Index]) -> Expr | bool:
        """Whether `left <= right` in every pair; a bool where the bounds settle it."""
        if any(index.at_most(right + 1, left) for left, right in pairs):
            return False
        tests = [self.index(left - right) <= self.index(0) for left, right in pairs if not index.at_most(left, right)]
        if not tests:
            return True
        count = max(map(lanes_of, tests))
        inside = reduce(tirx.And, (widen(test, count) for test in tests))
        # TVM's analysis of a bound value fails on a vector of comparisons that it can settle.
        return self.bind(inside, "inside") if count == 1 else inside

    def differ(self, left: Index, right: Index) -> Expr | bool:
        difference = left - right
        return difference != 0 if isinstance(difference, int) else tirx.NE(self.index(difference), self.index(0))

    def _sum(self, subscript: Index, type: str) -> Expr:
        products = []
        for monomial, factor in index.terms(subscript):
            factors = [self._atom(atom, type) for atom in monomial]
            if factor != 1 or not factors:
                factors.append(tirx.IntImm(type, factor))
            products.append(reduce(lambda left, right: left * right, factors))
        return reduce(lambda left, right: left + right, products) if products else tirx.IntImm(type, 0)

    def _operand(self, subscript: Index, type: str, count: int) -> Expr:
        return widen(self.index(subscript) if type == self.index_type else self._sum(subscript, type), count)

    def _atom(self, atom: Any, type: str) -> Expr:
        if isinstance(atom, index.Symbol):
            return convert(self._sizes[atom.name], type)
        if isinstance(atom, index.Variable):
            return convert(self.index(index.of(atom)) if atom.name == LANE else self._variables[atom.name], type)
        return self.remember((atom, type), lambda: self.bind(self._operation(atom, type), "index"))

    def _operation(self, atom: Any, type: str) -> Expr:
        if index.magnitude(index.of(atom)) >= 1 << 62:
            raise CompilerBug("a subscript would overflow 64 bits")
        count = self.width(index.of(atom))
        left, right = (self._operand(side, type, count) for side in (atom.left, atom.right))
        if isinstance(atom, index.Minimum):
            return tirx.Min(left, right)
        if index.bounds(atom.right)[0] < 1:
            # A bounded extent may be 0 in this run. Nothing is then read at the quotient, but it must not trap.
            right = tirx.Max(right, self._operand(1, type, count))
        # Division is cheapest unsigned and narrow, so lift a negative numerator by whole divisors.
        if lift := index.lift(atom):
            left = left + right * self._operand(lift, type, 1)
        narrow = index.largest(atom.left) + index.largest(lift * atom.right) < 1 << 32 or type == "int32"
        unsigned = "uint32" if narrow and index.largest(atom.right) < 1 << 32 else "uint64"
        if isinstance(self.target, CpuTarget):
            # TVM's analysis fails on a cast to unsigned of what it cannot prove to be non-negative.
            left = tirx.Max(left, self._operand(0, type, count))
        quotient = convert(tirx.Div(convert(left, unsigned), convert(right, unsigned)), type)
        return quotient - self._operand(lift, type, 1) if lift else quotient

    def _numbered(self, name: str) -> str:
        self._names += 1
        return f"{name}{self._names}"


def _needs_64_bits(subscript: Index) -> bool:
    return any(
        index.magnitude(index.Expression(((monomial, factor),))) > LARGEST_NARROW_TERM
        for monomial, factor in index.terms(subscript)
        if any(isinstance(atom, index.Quotient | index.Minimum) for atom in monomial)
    )
