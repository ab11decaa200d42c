"""What a schedule is: a class is a template, and an instance is that template with one config."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.analysis import Analysis, analyse
from sketchfuse.ir.fusion.block_weights import block_weights
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Regions
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.stages import Stage
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.fusion.work import Work, count_work
from sketchfuse.ir.graph import Value
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.ops.components.contractions import Contraction, Convolve
from sketchfuse.ir.ops.components.index_maps import Slice
from sketchfuse.ir.types import DType, Shape, TensorType

from .target import Target
from .target.cpu import CpuTarget
from .tile.operations import TileProgram
from .view import View


def stored_precision(precision: DType) -> DType:
    """The type in which float32 tensors lie in memory."""
    return DType.F16 if precision == DType.F16 else DType.F32


@dataclass(frozen=True, eq=False)
class Job:
    """A sketch that our rules accept, and what it is to be built for."""

    sketch: Sketch
    target: Target
    precision: DType = DType.F32
    """f16 narrows stored weights and auxiliary tensors. bf16 narrows only the operands of direct products."""
    fast_math: bool = False
    may_pack: bool = True
    """False for the kernels that do the packing."""
    disabled: frozenset[str] = frozenset()
    """Mechanisms that `candidates` must leave out. A config says all that is built, so nothing else may ask."""
    channels_last: frozenset[Value] = frozenset()
    """The inputs that are expected to lie so. Layouts are settled after fusion, so this is only for prices."""

    @property
    def follows_layouts(self) -> bool:
        """Whether layouts, and the ways of vectors through them, are chosen by price. Unlike the other mechanisms,
        this one is in no config."""
        return "layouts" not in self.disabled

    @cached_property
    def analysis(self) -> Analysis:
        return analyse(self.sketch)

    @property
    def form(self) -> placement.Form:
        return self.analysis.form

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.analysis.stages

    @property
    def regions(self) -> Regions | Verdict:
        return self.analysis.regions

    @property
    def streamed_regions(self) -> Regions | Verdict:
        return self.analysis.streamed_regions

    @cached_property
    def reads_in_part(self) -> bool:
        """Whether some input may be touched only in places."""
        return any(isinstance(node.operator, (Lookup, Slice)) for node in self.sketch.nodes)

    @cached_property
    def work(self) -> Work:
        return count_work(self.sketch)

    @property
    def convolutions(self) -> tuple[Convolve, ...]:
        return tuple(root.operator for root in self.sketch.roots if isinstance(root.operator, Convolve))

    @property
    def domain(self) -> Shape:
        """What the loops of a sketch that is not compound cover."""
        return placement.anchor(self.sketch).shape

    @property
    def is_cpu(self) -> bool:
        return isinstance(self.target, CpuTarget)

    @cached_property
    def is_one_product(self) -> bool:
        """Whether it is a convolution or matmul, or siblings: several that read one operand in the same way, and
        whose weights can be packed side by side."""
        roots = self.sketch.roots
        if not self.analysis.has_independent_stages:
            return self.form is placement.Form.PRODUCT
        if len(self.stages) != len(roots) or not all(isinstance(root.operator, Contraction) for root in roots):
            return False
        products = [Product.of(root) for root in roots]
        ways = {
            (root.operator, root.inputs[0], product.window, root.output.rank)
            for root, product in zip(roots, products, strict=True)
        }
        return len(ways) == 1 and all(product.groups == 1 for product in products) and self._packs_weights_alike()

    def _packs_weights_alike(self) -> bool:
        """Whether the products' weights are all constants, or on a CPU all in blocks of one format."""
        roots = self.sketch.roots
        formats = {weights and weights.format for weights in (block_weights(self.sketch, root) for root in roots)}
        are_in_blocks = self.is_cpu and len(formats) == 1 and None not in formats
        return self.may_pack and (are_in_blocks or all(root.inputs[1].is_constant for root in roots))

    @property
    def descriptor(self) -> tuple[int, int, int] | None:
        return next(filter(None, (convolution.descriptor for convolution in self.convolutions)), None)

    @property
    def uses_image(self) -> bool:
        return any(convolution.export_to_cl_image for convolution in self.convolutions)

    @property
    def leaves_tile_open(self) -> bool:
        """Whether any algorithm may be used. A descriptor or an image is for the direct one to honour or refuse."""
        return not self.descriptor and not self.uses_image

    def allows_tile(self, tile: tuple[int, int, int]) -> Verdict:
        for convolution in self.convolutions:
            if convolution.descriptor not in (None, tile):
                return Verdict("descriptor", f"the convolution asks for the tile {convolution.descriptor}")
        return ACCEPTED

    @property
    def relaxed(self) -> bool:
        """Whether the kernel may bend IEEE arithmetic."""
        return self.fast_math or any(convolution.fast_relaxed_math for convolution in self.convolutions)


@dataclass(frozen=True)
class Schedule(ABC):
    """Fields are ints, bools, strings or tuples of them, so that plans can hold them as text.

    Only `emit` may need TVM, and it gets all that it needs from its functions.
    """

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def suits(cls, job: Job) -> bool:
        """Whether the template is meant for this kind of sketch."""

    @classmethod
    @abstractmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        """Configs worth pricing for a job that the template suits. Of equals, the first is taken."""

    def supports(self, job: Job) -> Verdict:
        """Whether this config, which a user may have written, can be built for a job that the template suits."""
        return ACCEPTED

    @abstractmethod
    def estimate(self, job: Job) -> float:
        """Seconds for one run."""

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        """Weights as the kernel wants to read them, made from the sketch's values by at most one root each.

        Constants are packed once. The results are dense, and are `Function.packed` in `emit`.
        """
        return ()

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        """Memory that the kernel's launches pass to one another: `Function.temporary` in `emit`."""
        return ()

    @abstractmethod
    def emit(self, job: Job, new_function: Callable[[], Any]) -> None:
        """Write the kernel, calling `new_function` once for each launch."""

    def __str__(self) -> str:
        settings = (f"{field.name}={getattr(self, field.name)}" for field in fields(self))
        return f"{self.name}({', '.join(settings)})"


@dataclass(frozen=True)
class Tensors:
    """A kernel's memory, once the plan is made."""

    views: Mapping[Value, View]
    packed: tuple[Value, ...]
    temporaries: tuple[Value, ...]

    @property
    def weights(self) -> Value | None:
        """Of a kernel that packs at most one tensor."""
        return self.packed[0] if self.packed else None


@dataclass(frozen=True)
class TileSchedule(Schedule):
    """A template that says what its kernel does as a tile program. The target's lowering then emits that."""

    @abstractmethod
    def program(self, job: Job, tensors: Tensors) -> TileProgram: ...

    def emit(self, job: Job, new_function: Callable[[], Any]) -> None:
        raise TypeError(f"the template {self.name} has a tile program, which its target lowers")


def within(rule: str, **settings: tuple[int, int]) -> Verdict:
    """Refuses a config unless each setting, given as `(value, limit)`, is from 1 to its limit."""
    for name, (value, limit) in settings.items():
        if not 1 <= value <= limit:
            return Verdict(rule, f"{name} must be from 1 to {limit}, not {value}")
    return ACCEPTED
