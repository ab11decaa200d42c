"""Gives each size that a model computes a dimension: a formula where there is one, or else a measured symbol."""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from sketchfuse.ir import fitting, index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

from .elements import Element, Unknown
from .known import Evaluator
from .limits import LARGEST_INFERRED_BOUND
from .recording import Recorder
from .refusals import Unsupported

Result = TypeVar("Result")


class Sizes:
    def __init__(self, builder: Recorder, evaluator: Evaluator, data_bound: int | None) -> None:
        self.builder, self.evaluator, self.data_bound = builder, evaluator, data_bound
        self.computed: set[index.Symbol] = set()
        self._names = Builder()
        self._remembered: ChainMap[Hashable, Any] = ChainMap()

    def element(self, scalar: Term) -> Element:
        description = self.evaluator.describe(scalar.reshape(()).value)
        assert not isinstance(description, Unknown)
        return description.item()

    def measure(self, scalar: Term, what: str, most: Dimension | None = None) -> Dimension:
        """The integer as a dimension. `most` is a bound that shapes give, and `what` is for a refusal."""
        element = self.element(scalar)
        if not isinstance(element, Unknown):
            return fitting.simplified(element if isinstance(element, index.Expression) else int(element))
        high = (
            self.bound(element.high, what, [scalar.value]) if most is None else min(element.high, index.largest(most))
        )
        size = self.new("size", int(min(max(element.low, 0), high)), int(high))
        scalar.reshape(()).cast(DType.I64).apply(ops.Measure(size))
        self.evaluator.learn(element, size)
        return size

    def bound(self, inferred: float, what: str, deciding: Sequence[Value]) -> int:
        """For a size that no shape bounds. The limits of the arithmetic behind it may, as `inferred` says."""
        if inferred <= LARGEST_INFERRED_BOUND:
            return math.floor(inferred)
        if self.data_bound is None:
            inputs = sorted({name for value in deciding for name in self.builder.inputs_behind(value)})
            source = f"the data in input {inputs[0]!r}" if inputs else "data"
            raise Unsupported(f"{what} depends on {source}, and no shape bounds it; give --data-bound", inputs)
        return math.floor(min(inferred, self.data_bound))

    def new(self, name: str, low: int, high: int) -> Dimension:
        """A symbol for a control operator to define."""
        require(high >= 0, "a size that it computes is always negative")
        taken = {symbol.name for value in self.builder.inputs for symbol in index.symbols(*value.shape)}
        while (unique := self._names.unique(name)) in taken:
            pass
        # With one value in its range it would be a number, which no operator can define.
        symbol = index.Symbol(unique, low if low < high else max(high - 1, 0), max(high, 1))
        self.computed.add(symbol)
        return index.of(symbol)

    def at_least(self, x: Term, least: Sequence[Dimension]) -> Term:
        """A user can narrow an input's range, but not that of a computed size. So each run checks those."""
        shape = tuple(
            extent if self.computed.isdisjoint(index.symbols(extent)) else index.maximum(extent, fewest)
            for extent, fewest in zip(x.shape, least, strict=True)
        )
        return Term(self.builder, self.builder.refit(x.value, shape))

    def remember(self, key: Hashable, make: Callable[[], Result], *, from_outside: bool = True) -> Result:
        """What was made under this key in this body, or else in those around it."""
        if key not in (self._remembered if from_outside else self._remembered.maps[0]):
            self._remembered[key] = make()
        result: Result = self._remembered[key]
        return result

    @contextmanager
    def body(self) -> Iterator[list[Node]]:
        """Collects the nodes of a branch or a loop. What is measured there is forgotten after it."""
        outer, self._remembered = self._remembered, self._remembered.new_child()
        try:
            with self.builder.aside() as nodes, self.evaluator.scope():
                yield nodes
        finally:
            self._remembered = outer
