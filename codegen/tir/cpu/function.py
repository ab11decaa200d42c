"""A CPU kernel under construction. `CpuLaunch` gives its calling convention."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from sketchfuse.ir import index
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, Index, Symbol
from sketchfuse.ir.types import DType

from ...program import ALIGNMENT, Argument, CpuLaunch
from ...step import Step
from ...target.cpu import CpuTarget
from ...tile.microkernel import MicroKernel
from ...view import View
from ..code import Expr
from ..function import Function
from ..memory import Registers, StridedArray
from ..scalar.storage import storage_type
from . import words
from .denormals import flushing_denormals


class CpuFunction(Function):
    def __init__(self, name: str, step: Step, views: Mapping[Value, View], symbols: Sequence[Symbol]) -> None:
        super().__init__(name, step, views, symbols)
        assert isinstance(step.job.target, CpuTarget)
        self.target = step.job.target
        self._task, self._previous = self.code.fresh("task", "int64"), self.code.fresh("previous", "int64")
        self._scratch_parameter, self._scratch = self.code.pointer("scratch", "uint8")
        self._scratch_bytes = 0
        self._tasks: Dimension = 1
        self._wrappers: dict[str, None] = {}

    def task(self, *counts: Dimension) -> tuple[Index, ...]:
        """Share a grid of tasks among the threads, and give this call's place in it.

        A thread takes neighbouring tasks, so the last count should be the one along which work is reused.
        """
        self._tasks = index.product(counts)
        places = index.unravel(self.code.name(self._task, self._tasks), counts)
        return tuple(self.code.in_range(place, count, "task") for place, count in zip(places, counts, strict=True))

    def starts_run(self, length: Dimension) -> Any:
        """Whether the thread's last task was in another run of `length` tasks, so that its scratch is stale."""
        if length == 1:
            return True
        size = self.code.index(length)
        return tirx.Or(self._previous < 0, tirx.NE(tirx.Div(self._previous, size), tirx.Div(self._task, size)))

    def follows_previous(self, place: Index) -> Index:
        """1 if the thread's last task was the one before this, at the same places but for the last; else 0."""
        is_next = tirx.And(tirx.EQ(self._previous + 1, self._task), self.code.index(place) > 0)
        return self.code.name(tirx.Cast("int64", is_next), 2)

    def scratch(self, name: str, dtype: DType, shape: Sequence[Dimension]) -> StridedArray:
        """A dense array in the thread's own memory, sized for the bounds of its shape."""
        extents = [index.largest(extent) for extent in shape]
        element = storage_type(self.code, dtype)
        start = tirx.address_of(tirx.BufferLoad(self._scratch, [self.code.index(self._scratch_bytes)]))
        address = self.code.fresh(name, ir.PointerType(ir.PrimType(element), "global"))
        self.code.declare(tirx.Bind(address, tirx.reinterpret(address.ty, start)))
        size = index.largest(index.product(extents)) * dtype.size
        self._scratch_bytes += index.round_up(size, ALIGNMENT)
        return StridedArray(self.code, self.code.view(address, name, element), dtype, index.dense_strides(extents))

    def tile(self, name: str, dtype: DType, shape: Sequence[int]) -> StridedArray:
        """A small dense array on the stack. It becomes registers if all its subscripts are constants in the end."""
        buffer = self.code.allocate(name, storage_type(self.code, dtype), index.largest(index.product(shape)))
        return StridedArray(self.code, buffer, dtype, index.dense_strides(shape))

    def registers(self, name: str, dtype: DType, count: int = 1, lanes: int = 1) -> Registers:
        return Registers(self.code, name, dtype, count, lanes)

    def prefetch(self, tensor: StridedArray, address: Index, level: int = 2) -> None:
        """Ask for a line to be brought to a cache level. The address may lie outside the tensor."""
        element = tirx.BufferLoad(tensor.buffer, [self.code.index(address)])
        # The operands of `llvm.prefetch`, whose locality is 3 for the nearest cache.
        is_write, locality, is_data = 0, 4 - level, 1
        call = tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(element), is_write, locality, is_data)
        self.code.append(tirx.Evaluate(call))

    def multiply_words(self, kernel: MicroKernel, left: Expr, right: Expr, total: Expr) -> Expr:
        self._wrappers[words.wrapper(kernel)] = None
        return words.multiply_words(self.code, kernel, left, right, total)

    def add_tensor_parameter(self, view: View) -> tuple[Any, Index]:
        parameter, buffer = self.code.pointer("tensor", storage_type(self.code, view.dtype))
        self.tensor_parameters.append(parameter)
        return buffer, 0

    def launch(self, arguments: tuple[Argument, ...]) -> CpuLaunch:
        return CpuLaunch(self.name, arguments, self._tasks, self._scratch_bytes)

    def prim_func(self) -> Any:
        own = [self._task, self._previous, self._scratch_parameter, self.status_parameter]
        body = self.code.body()
        if any(convolution.fast_relaxed_math for convolution in self.step.job.convolutions):
            body = flushing_denormals(self.code, self.target, body)
        for wrapper in self._wrappers:
            body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(wrapper), body)
        function = tirx.PrimFunc([*self.tensor_parameters, *self.size_parameters, *own], body)
        return function.with_attr({"global_symbol": self.name, "tirx.noalias": True})
