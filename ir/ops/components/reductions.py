"""Components that combine many elements of one operand: along whole axes, in windows, or cumulatively."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ... import index
from ...errors import ValidationError, require
from ...operator import AclClass, Component
from ...types import Array, DType, Shape, TensorType, normalise_axis, static
from .elementwise import Add, Binary, Maximum, Minimum, Mul

__all__ = ["CumulativeSum", "Reduce", "Window"]

Kind = Literal["sum", "product", "max", "min"]
COMBINERS: dict[Kind, type[Binary]] = {"sum": Add, "product": Mul, "max": Maximum, "min": Minimum}


@dataclass(frozen=True)
class Combining(Component):
    kind: Kind

    @property
    def combiner(self) -> Binary:
        return COMBINERS[self.kind]()

    def identity(self, dtype: DType) -> float:
        """The result of combining nothing."""
        if self.kind in ("sum", "product"):
            return int(self.kind == "product")
        if dtype.is_float:
            return -np.inf if self.kind == "max" else np.inf
        least, greatest = dtype.limits
        return least if self.kind == "max" else greatest

    def _check(self, x: TensorType) -> None:
        require(self.kind in get_args(Kind), f"kind must be one of {', '.join(get_args(Kind))}")
        require(x.dtype.is_number, f"takes numbers; cast {x.dtype} first")


@dataclass(frozen=True)
class Reduce(Combining):
    """The reduced axes stay, with extent 1."""

    axes: tuple[int, ...]
    acl_class = AclClass.UNFUSABLE

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(sorted({normalise_axis(axis, rank) for axis in self.axes}))

    def infer(self, x: TensorType) -> TensorType:
        self._check(x)
        axes = self.reduced_axes(x.rank)
        return x.with_shape([1 if axis in axes else extent for axis, extent in enumerate(x.shape)])

    def evaluate(self, x: Array) -> Any:
        function: Any = type(self.combiner).function
        initial = self.identity(DType.of(x.dtype))
        return function.reduce(x, self.reduced_axes(x.ndim), _accumulator(x), keepdims=True, initial=initial)


@dataclass(frozen=True)
class Sliding:
    """How a window moves over some axes. Each tuple has one entry per axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def span(self) -> tuple[int, ...]:
        """How many input positions lie from a window's first element to its last."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True))

    @property
    def is_padded(self) -> bool:
        return any((*self.before, *self.after))

    def with_batch_and_channels(self) -> "Sliding":
        """With two axes in front, for the batch and the channels, along which it does not move."""
        size, stride, dilation = ((1, 1, *setting) for setting in (self.size, self.stride, self.dilation))
        return Sliding(size, stride, dilation, (0, 0, *self.before), (0, 0, *self.after))

    def moves(self, axis: int) -> bool:
        """Whether this axis is more than carried through."""
        return (self.size[axis], self.stride[axis], self.before[axis], self.after[axis]) != (1, 1, 0, 0)

    def result_shape(self, shape: Shape) -> Shape:
        settings = (self.size, self.stride, self.dilation, self.before, self.after)
        require(all(len(setting) == len(shape) for setting in settings), f"each setting needs {len(shape)} values")
        require(
            min((*self.size, *self.stride, *self.dilation, 1)) > 0,
            "sizes, strides and dilations must be positive",
        )
        require(min((*self.before, *self.after, 0)) >= 0, "padding cannot be negative")
        result = list(shape)
        for axis in filter(self.moves, range(len(shape))):
            padded = shape[axis] + self.before[axis] + self.after[axis]
            if not index.at_most(self.span[axis], padded):
                least = index.substitute(padded, {leaf: leaf.low for leaf in index.symbols(padded)})
                where = "" if padded == least else ", at the low end of the range"
                raise ValidationError(f"a window of {self.span[axis]} does not fit in {least} padded elements{where}")
            result[axis] = (padded - self.span[axis]) // self.stride[axis] + 1
        return tuple(result)

    def position(self, axis: int, output: index.Index, tap: index.Index) -> index.Index:
        """The input position, perhaps in the padding, that one tap of one window reads."""
        return output * self.stride[axis] + tap * self.dilation[axis] - self.before[axis]

    def taps(self, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each place in the window, with what every window sees there. It moves over the last axes of `x`."""
        leading = x.ndim - len(self.size)
        counts = static(self.result_shape(x.shape[leading:]))
        widths = [(0, 0)] * leading + list(zip(self.before, self.after, strict=True))
        padded = np.pad(x, widths, constant_values=np.array(fill, x.dtype)) if widths else x
        for tap in np.ndindex(*self.size):
            axes = zip(tap, self.dilation, self.stride, counts, strict=True)
            places = tuple(slice(at * gap, at * gap + count * step, step) for at, gap, step, count in axes)
            yield tap, padded[(slice(None),) * leading + places]


@dataclass(frozen=True)
class Window(Combining):
    """Combines a window that slides over every axis. Padding takes no part."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def sliding(self) -> Sliding:
        return Sliding(self.size, self.stride, self.dilation, self.before, self.after)

    def infer(self, x: TensorType) -> TensorType:
        self._check(x)
        return x.with_shape(self.sliding.result_shape(x.shape))

    def evaluate(self, x: Array) -> Array:
        identity = self.identity(DType.of(x.dtype))
        result = np.full((1,) * x.ndim, identity, _accumulator(x))
        for _, seen in self.sliding.taps(x, identity):
            result = self.combiner.evaluate(result, seen)
        return result


@dataclass(frozen=True)
class CumulativeSum(Component):
    """Each element plus all before it along `axis`."""

    axis: int
    acl_class = AclClass.UNFUSABLE

    def infer(self, x: TensorType) -> TensorType:
        normalise_axis(self.axis, x.rank)
        require(x.dtype.is_number, f"takes numbers; cast {x.dtype} first")
        return x

    def evaluate(self, x: Array) -> Array:
        return np.cumsum(x, self.axis, _accumulator(x))


def window_of(kind: Kind, sliding: Sliding) -> Window:
    return Window(kind, sliding.size, sliding.stride, sliding.dilation, sliding.before, sliding.after)


def _accumulator(x: Array) -> np.dtype[Any]:
    """Floats are combined in float64, so that a long sum does not drift."""
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype
