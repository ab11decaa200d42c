"""The arrays that a traced function is given. NumPy's dispatch protocols bring every use of one to its trace."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.calling import is_number
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.index import Index
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

from ...system.limits import checked_type
from .memory import Lens, Memory
from .places import current_line

Implementation = Callable[..., Any]
"""Takes a trace, and then the arguments of one of NumPy's functions. A term that it gives becomes a new array."""

MOST_NODES = 200_000

_METHODS = (
    "all", "any", "argmax", "argmin", "argsort", "conj", "conjugate", "copy", "cumprod", "cumsum", "diagonal", "dot",
    "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take",
    "trace", "var",
)  # fmt: skip
"""Those of an array's methods that take the arguments of the function of the same name."""

_NO_VALUES = "has no values while the function is traced"


class Trace:
    """One run of a function, as a graph that grows."""

    def __init__(self, builder: Builder, implementations: Mapping[Any, Implementation], names_lines: bool) -> None:
        self.builder = builder
        self._is_open = True
        self._implementations, self._names_lines = implementations, names_lines

    def __enter__(self) -> Trace:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False

    def call(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        """Record a call of one of NumPy's functions. All ufuncs have one implementation, and so have all operators."""
        require(self._is_open, "this array comes from a trace that has ended; return it from the function instead")
        require(len(self.builder.nodes) < MOST_NODES, f"with its loops unrolled, it passes {MOST_NODES} operators")
        family = next((kind for kind in (np.ufunc, Operator) if isinstance(function, kind)), None)
        implementation = self._implementations.get(family or function)
        if implementation is None:
            raise UserError(f"{spelled(function)} cannot be traced; docs/jit.md lists what can")
        given = (self, function, *arguments) if family else (self, *arguments)
        try:
            _signature(implementation).bind(*given, **keywords)
        except TypeError as error:
            raise UserError(f"{spelled(function)} cannot be traced with these arguments: {error}") from None
        with self.builder.origin(current_line()) if self._names_lines else nullcontext():
            result = implementation(*given, **keywords)
        return self.array(result) if isinstance(result, Term) else result

    def array(self, term: Term, formula: Index | None = None) -> Traced:
        """A new array. As in NumPy, one with no axes is a scalar."""
        checked_type(term.value.type)
        return Traced(self, Memory(term, formula), python_type=np.ndarray if term.rank else term.dtype.numpy.type)

    def size(self, extent: Index) -> Any:
        """An extent as a function sees it: an int, or a `Number` if it has a range."""
        return extent if isinstance(extent, int) else Number(self, Term.of(self.builder, extent, DType.I64), extent)

    def term(self, operand: Any, dtype: Any = None) -> Term:
        """An operand of any kind, converted to a NumPy type if one is given. What is not traced is copied."""
        if not isinstance(operand, Traced):
            array = np.array(operand, dtype)
            return Term(self.builder, self.builder.constant(array.astype(array.dtype.newbyteorder("="), copy=False)))
        require(operand.owner is self, "this array belongs to another trace; pass it as an argument")
        term: Term = operand.term
        if dtype is None:
            return term
        wanted = DType.of(dtype)
        if isinstance(operand, Number) and wanted.is_integer and wanted != DType.I64:
            # NumPy refuses a number that does not fit, and a kernel would wrap it.
            low, high = (-np.inf, np.inf) if operand.formula is None else index.bounds(operand.formula)
            limits = np.iinfo(wanted.numpy)
            require(limits.min <= low and high <= limits.max, f"this number may not fit in {wanted.numpy}")
        return term.cast(wanted)


class Traced(NDArrayOperatorsMixin):
    """An array or a NumPy scalar that has a type and a shape, but no values yet."""

    def __init__(
        self, owner: Trace, memory: Memory, lenses: tuple[Lens, ...] = (), python_type: type = np.ndarray
    ) -> None:
        self.owner, self.memory, self.lenses, self.python_type = owner, memory, lenses, python_type
        self._read: tuple[Term, Term] | None = None
        """The memory's value when this array was last read, and what that gave."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` falls back on this, so that a function takes the branches that it takes without `jit`.
        return self.python_type

    @property
    def term(self) -> Term:
        whole = self.memory.read()
        if self._read is None or self._read[0] is not whole:
            part = whole
            for lens in self.lenses:
                part = lens.read(part)
            self._read = whole, part
        return self._read[1]

    @property
    def formula(self) -> Index | None:
        return None if self.lenses else self.memory.formula

    def through(self, *lenses: Lens) -> Traced:
        """A view. One of a scalar is a new array, since scalars never change."""
        memory = self.memory if self.python_type is np.ndarray else Memory(self.term)
        view = Traced(self.owner, memory, (*self.lenses, *lenses))
        checked_type(view.term.value.type)
        return view

    def perhaps_viewed_as(self, term: Term) -> Traced:
        """For a result that NumPy makes a view or a copy, depending on the layout, or a view that is read-only."""
        checked_type(term.value.type)
        return Traced(self.owner, self.memory.relative(term))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.memory.term.dtype.numpy

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.owner.size, self.term.shape))

    @property
    def ndim(self) -> int:
        return self.term.rank

    @property
    def size(self) -> Any:
        return self.owner.size(self.term.value.type.elements)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def real(self) -> Traced:
        return self

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.owner.call(np.matrix_transpose, self)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return self.owner.call(np.astype, self, dtype, copy=copy)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return self.owner.call(np.clip, self, min, max, out)

    def fill(self, value: Any) -> None:
        self[...] = value

    def flatten(self) -> Any:
        return self.owner.call(np.ravel, self.owner.call(np.copy, self))

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return self.owner.call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **keywords)

    def transpose(self, *axes: Any) -> Any:
        return self.owner.call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name in ("item", "tolist", "tobytes"):
            self._refuse_conversion()
        if not name.startswith("_") and hasattr(self.python_type, name):
            raise UserError(f"the attribute {name!r} cannot be traced; docs/jit.md lists what can")
        raise AttributeError(f"a traced {self.python_type.__name__} has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        return self.owner.call(ufunc, method, *operands, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self.owner.call(function, *arguments, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return self.owner.call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.owner.call(operator.setitem, self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        length = self.term.shape[0]
        if not isinstance(length, int):
            raise UserError(f"len() needs a fixed size, but {length} has a range; use shape[0]")
        return length

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise UserError(f"cannot branch on {self!r}, which {_NO_VALUES}; use np.where, and & or | for `and` or `or`")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise UserError(
            f"{self!r} {_NO_VALUES}, so it cannot become, index or be stored in a plain array; "
            "make that array with like=, as in np.asarray(table, like=x)[i] or np.zeros(shape, like=x)"
        )

    def _refuse_conversion(self, *arguments: Any) -> NoReturn:
        raise UserError(f"{self!r} {_NO_VALUES}, so it cannot become a Python number; use NumPy's functions on it")

    __index__ = __int__ = __float__ = __complex__ = __round__ = _refuse_conversion

    def __copy__(self) -> Any:
        return self.owner.call(np.copy, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<traced {(self._read[1] if self._read else self.memory.term).value.type}>"


class Number(Traced):
    """A Python int or float that changes from call to call: an argument, or a size with a range.

    Like any Python number, it takes the element type of the arrays that it meets.
    """

    def __init__(self, owner: Trace, term: Term, formula: Index | None = None) -> None:
        super().__init__(owner, Memory(term, formula), python_type=float if term.dtype.is_float else int)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return f"<traced {self.python_type.__name__}>" if self.formula is None else f"<the size {self.formula}>"

    def _calculate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        """Python's operators give a Python number again, where a ufunc would give a NumPy scalar."""
        result = ufunc(*operands)
        if not all(is_number(operand) or isinstance(operand, Number) for operand in operands):
            return result
        if result.formula is not None:
            return self.owner.size(result.formula)
        if result.dtype == np.bool_:
            decided = _comparison(ufunc, *map(formula_of, operands))
            return result if decided is None else decided
        if ufunc in (np.power, np.left_shift) and result.dtype.kind == "i":
            # The result's type in Python, and whether it fits in 64 bits, would depend on the values.
            self._refuse_conversion()
        return Number(self.owner, result.term)

    def __neg__(self) -> Any:
        return self._calculate(np.negative, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self._calculate(np.absolute, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


def formula_of(operand: Any) -> Index | None:
    """What an operand's elements equal, if they are an int, sizes or subscripts."""
    if isinstance(operand, Traced):
        return operand.formula
    return int(operand) if isinstance(operand, int | np.signedinteger) and not isinstance(operand, bool) else None


def spelled(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    module = getattr(function, "__module__", None) or ""
    return f"np{module.removeprefix('numpy')}.{name}" if module.startswith("numpy") else name


@cache
def _signature(implementation: Implementation) -> inspect.Signature:
    return inspect.signature(implementation)


def _comparison(ufunc: np.ufunc, left: Index | None, right: Index | None) -> bool | None:
    """The answer, if it is the same throughout the sizes' ranges."""
    if left is None or right is None:
        return None
    possible = {-1: not index.at_most(right, left), 1: not index.at_most(left, right)}
    possible[0] = not (index.at_most(left + 1, right) or index.at_most(right + 1, left))
    answers = {bool(ufunc(sign, 0)) for sign, is_possible in possible.items() if is_possible}
    return answers.pop() if len(answers) == 1 else None


def _define_operators() -> None:
    def forward(ufunc: np.ufunc) -> Callable[[Number, Any], Any]:
        def method(self: Number, other: Any) -> Any:
            is_numeric = isinstance(other, int | float | np.generic | np.ndarray)
            if not is_numeric and ufunc in (np.equal, np.not_equal):
                return NotImplemented
            return self._calculate(ufunc, self, other)

        return method

    def reflected(ufunc: np.ufunc) -> Callable[[Number, Any], Any]:
        def method(self: Number, other: Any) -> Any:
            # `[x] * n` repeats a list, so it needs the number itself.
            return self._calculate(ufunc, other, self) if is_number(other) else NotImplemented

        return method

    def in_place(change: Callable[[Traced, Any], Any]) -> Callable[[Traced, Any], Any]:
        # Scalars never change: Python then falls back on the plain operator, and binds the name again.
        return lambda self, other: change(self, other) if self.python_type is np.ndarray else NotImplemented

    arithmetic = {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
        "mod": np.remainder, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift,
        "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    }  # fmt: skip
    comparisons = {
        "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "gt": np.greater,
        "ge": np.greater_equal,
    }  # fmt: skip
    for name, ufunc in (arithmetic | comparisons).items():
        setattr(Number, f"__{name}__", forward(ufunc))
    for name, ufunc in arithmetic.items():
        setattr(Number, f"__r{name}__", reflected(ufunc))
        setattr(Traced, f"__i{name}__", in_place(getattr(Traced, f"__i{name}__")))


_define_operators()
