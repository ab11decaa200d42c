"""One launch of a kernel, while a schedule writes it. Each target adds its own calling convention."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tvm import tirx

from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Dimension, Index, Symbol
from sketchfuse.ir.types import DType

from ..program import Argument, CpuLaunch, OpenClLaunch
from ..step import Step
from ..view import View
from .code import Code, Expr
from .elements import Elements
from .lookups import checked_lookups
from .memory import Registers, StridedArray
from .rounding import products_of
from .sums import PRODUCTS, SUMS, PairwiseSum


class Function(ABC):
    code_class: ClassVar[type[Code]] = Code

    def __init__(self, name: str, step: Step, views: Mapping[Value, View], symbols: Sequence[Symbol]) -> None:
        self.name = name
        self.step = step
        self.views = views
        self.code = self.code_class(step.job.target, step.job.relaxed)
        self.elements = Elements(self.code, step.sketch, self.tensor, self._report_bad_index, products_of(step.sketch))
        self.used: dict[Value, StridedArray] = {}
        """The tensors that the code has touched, which become its arguments in this order."""
        self.tensor_parameters: list[Expr] = []
        self.size_parameters = [self.code.size_parameter(symbol) for symbol in symbols]
        self.status_parameter, self._status = self.code.pointer("status", self.code.index_type)
        self.status_offset: Expr = self.code.index(0)

    def tensor(self, value: Value) -> StridedArray:
        if value not in self.used:
            view = self.views[value]
            buffer, offset = self.add_tensor_parameter(view)
            start = offset + view.offset - view.fixed_offset
            self.used[value] = StridedArray(
                self.code, buffer, view.dtype, view.strides, start, view.dtype != value.dtype
            )
        return self.used[value]

    def pairwise_sum(self, totals: Registers, terms: Dimension, of_products: bool = False) -> PairwiseSum:
        return PairwiseSum(self.code, totals, terms, PRODUCTS if of_products else SUMS)

    @abstractmethod
    def registers(self, name: str, dtype: DType, count: int = 1, lanes: int = 1) -> Registers: ...

    @abstractmethod
    def add_tensor_parameter(self, view: View) -> tuple[Any, Index]:
        """Extend `tensor_parameters`. Gives the buffer, and where in it the launch says that the tensor starts."""

    @abstractmethod
    def launch(self, arguments: tuple[Argument, ...]) -> CpuLaunch | OpenClLaunch:
        """How to call the finished function on these tensors, which stand for `used`."""

    @abstractmethod
    def prim_func(self) -> Any:
        """The finished function as TIR."""

    def _report_bad_index(self, lookup: Node, extent: Index) -> None:
        results = [node.output for node in checked_lookups(self.step.sketch)]
        word = self.status_offset + results.index(lookup.output)
        self.code.append(tirx.BufferStore(self._status, self.code.index(extent + 1), [word]))
