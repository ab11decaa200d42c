"""An OpenCL kernel under construction. `OpenClLaunch` gives its calling convention."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from sketchfuse.ir import index
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, Index, Symbol
from sketchfuse.ir.types import DType

from ...program import Argument, Image, OpenClLaunch, Space
from ...step import Step
from ...target.device import MOST_ELEMENTS, DeviceProfile
from ...view import View
from ..code import Expr, convert, vector_type
from ..function import Function
from ..memory import Registers, StridedArray
from ..scalar.storage import exact, register_type, storage_type
from ..scalar.vector import Vector
from .code import OpenClCode
from .memory import AlignedArray, ImageReader
from .nvidia import ApproximateElements, Instructions

ENTER = "sf_enter"
"""Defined in codegen/opencl/stretch.cl."""


class OpenClRegisters(Registers):
    def __setitem__(self, number: Index, value: Expr) -> None:
        super().__setitem__(number, exact(self._code, value))


def _cast_lanes(code: OpenClCode, value: Expr, element: str, cast: str) -> Expr:
    """Some drivers have half arithmetic but not the `convert_` functions for it."""
    lanes = Vector.of(code, value).split()
    return Vector.join([lane.call(cast, element=element) for lane in lanes]).expr


class HalfRegisters(Registers):
    def __init__(self, code: OpenClCode, name: str, count: int, lanes: int) -> None:
        self._code, self._lanes = code, lanes
        self._buffer = code.allocate(name, vector_type("float16", lanes), count)


class OpenClFunction(Function):
    code: OpenClCode
    code_class = OpenClCode

    def __init__(self, name: str, step: Step, views: Mapping[Value, View], symbols: Sequence[Symbol]) -> None:
        super().__init__(name, step, views, symbols)
        assert isinstance(step.job.target, DeviceProfile)
        self.profile = step.job.target
        self.status_offset = self.code.fresh("offset", "int32")
        self.group_size = 1
        self._groups: Dimension = 1
        self._local_bytes = 0
        self._images: list[Image] = []
        self.nvidia = Instructions(self.code, self.profile, self._cells_of_twins)
        """Only for a profile with a compute capability."""
        if self.profile.compute_capability and (self.profile.allows_tf32 or step.job.precision == DType.F16):
            self.elements = ApproximateElements(**vars(self.elements))
        self.has_entered = True
        """False only until a kernel in a stretch, which `enters_later`, does."""
        self.most_registers = 0
        """For each work-item, where the schedule counts on several groups sharing a compute unit; 0 for no limit."""

    def grid(
        self, counts: Sequence[Dimension], group_size: int, most_registers: int = 0, enters_later: bool = False
    ) -> tuple[tuple[Index, ...], Index]:
        """Launch a grid of work-groups. Gives this group's place in it, and the work-item's number in the group.

        `enters_later` promises a call of `enter`.
        """
        self.most_registers = most_registers
        self.has_entered = not (enters_later and self.profile.is_in_stretch)
        self._groups, self.group_size = index.product(counts), group_size
        group, item = (tirx.call_pure_extern("int32", f"(int)get_{kind}_id", 0) for kind in ("group", "local"))
        return self.places(self.code.name(group, self._groups), counts), self.code.name(item, group_size)

    def enter(self) -> None:
        """In a stretch, waits here for the kernels before. Until then, a kernel may touch no tensors but constants.

        Every work-item must come here. One that never says so is made to wait before it starts.
        """
        if not self.has_entered:
            self.code.append(tirx.Evaluate(tirx.call_extern("void", ENTER)))
        self.has_entered = True

    def is_constant(self, value: Value) -> bool:
        return self.views[value].storage.space in (Space.WEIGHT, Space.PREPARED)

    def places(self, number: Index, counts: Sequence[Dimension]) -> tuple[Index, ...]:
        """A row-major position within the counts, as a variable for each."""
        places = index.unravel(number, counts)
        return tuple(self.code.in_range(place, count, "place") for place, count in zip(places, counts, strict=True))

    def local(self, name: str, dtype: DType, count: int) -> AlignedArray:
        """An array that the work-group shares."""
        element, quads = register_type(dtype), index.ceiling_divide(count, 4)
        memory = self.code.allocate(name, vector_type(element, 4), quads, "shared")
        singles = tirx.decl_buffer((4 * quads,), element, name, memory.data, scope="shared", layout=None)
        self.code.declare(tirx.DeclBuffer(singles, data=memory.data))
        self._local_bytes += 4 * quads * dtype.arithmetic.size
        vectors = {4: memory}
        if self.profile.compute_capability and dtype.arithmetic == DType.F32:
            vectors[2] = tirx.decl_buffer((2 * quads,), "float32x2", name, memory.data, scope="shared", layout=None)
            self.code.declare(tirx.DeclBuffer(vectors[2], data=memory.data))
        return AlignedArray(self.code, singles, dtype.arithmetic, (1,), vectors=vectors)

    def _cells_of_twins(self) -> Any:
        """Two cells of four floats for each work-item, as twins.cl asks."""
        return self.local("lanes", DType.F32, 8 * self.group_size).vectors[4]

    def registers(self, name: str, dtype: DType, count: int = 1, lanes: int = 1) -> Registers:
        return OpenClRegisters(self.code, name, dtype, count, lanes)

    def half_registers(self, name: str, count: int, lanes: int) -> Registers:
        """These and `halves` need cl_khr_fp16."""
        return HalfRegisters(self.code, name, count, lanes)

    def halves(self, value: Expr) -> Expr:
        return self.code.bind(_cast_lanes(self.code, value, "float16", "(half)"))

    def floats(self, value: Expr) -> Expr:
        return self.code.bind(_cast_lanes(self.code, value, "float32", "(float)"))

    def read_where(
        self, condition: Expr | bool, read: Callable[[], Expr], dtype: DType, lanes: int, fill: Expr
    ) -> Expr:
        """`read()` if the condition holds; otherwise `fill`, and memory is not touched."""
        result = self.registers("element", dtype, lanes=lanes)
        if condition is not True:
            result[0] = fill
        if condition is not False:
            with self.code.when(condition):
                result[0] = convert(read(), register_type(dtype))
        return self.code.bind(result[0])

    def packed_image(self, width: int, height: int) -> ImageReader:
        """The first packed tensor, bound as an image."""
        value = self.step.packed[0]
        view = self.views[value]
        parameter = self.code.fresh("image", ir.PointerType(ir.PrimType("float32"), "global.texture"))
        self._images.append(Image(len(self.used), width, height, view.dtype == DType.F16))
        self.used[value] = StridedArray(self.code, None, view.dtype, view.strides)
        self.tensor_parameters.append(parameter)
        return ImageReader(self.code, parameter)

    def tensor(self, value: Value) -> StridedArray:
        if value not in self.used:
            plain = super().tensor(value)
            types = self._vector_types(plain.dtype).items()
            pointer, _offset = self.tensor_parameters[-2:]
            vectors = {count: self.code.view(pointer, "vectors", type) for count, type in types}
            self.used[value] = AlignedArray(**vars(plain), vectors=vectors)
        return self.used[value]

    def _vector_types(self, dtype: DType) -> dict[int, str]:
        if self.profile.compute_capability and dtype == DType.F16:
            return {count: vector_type("uint32", count // 2) for count in (2, 4, 8)}
        counts = (2, 4) if self.profile.compute_capability and dtype == DType.F32 else (4,)
        is_plain = dtype == dtype.arithmetic and dtype != DType.BOOL
        return {count: vector_type(register_type(dtype), count) for count in counts if is_plain}

    def add_tensor_parameter(self, view: View) -> tuple[Any, Index]:
        parameter, buffer = self.code.pointer("tensor", storage_type(self.code, view.dtype))
        offset = self.code.fresh("offset", "int32")
        self.tensor_parameters += [parameter, offset]
        if view.fixed_offset % 4:
            return buffer, self.code.name(offset, MOST_ELEMENTS)
        # As a multiple, the offset shows which addresses are those of aligned vectors. Tensor cores copy 16 bytes at
        # a time. `build.step_digest` must tell apart any two offsets that give another `shift`.
        cell = max(16 // view.dtype.size, 4) if self.profile.compute_capability else 4
        shift = math.gcd(cell, view.fixed_offset).bit_length() - 1
        vectors = self.code.fresh("start", "int32")
        self.code.declare(tirx.Bind(vectors, tirx.RShift(offset, self.code.index(shift))))
        return buffer, (1 << shift) * self.code.name(vectors, MOST_ELEMENTS >> shift)

    def launch(self, arguments: tuple[Argument, ...]) -> OpenClLaunch:
        images = tuple(self._images)
        return OpenClLaunch(self.name, arguments, (self._groups,), (self.group_size,), self._local_bytes, images)

    def prim_func(self) -> Any:
        parameters = [*self.tensor_parameters, *self.size_parameters, self.status_parameter, self.status_offset]
        return tirx.PrimFunc(parameters, self.code.body()).with_attr(
            {"global_symbol": self.name, "tirx.noalias": True, "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH)}
        )
