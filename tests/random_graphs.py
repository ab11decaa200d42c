"""Whole graphs at random: odd shapes, broadcasts, shared values, several outputs, and sometimes a bounded batch.

Inputs are multiples of 1/8. A value that only selects among such numbers is *exact*, and only exact values meet a
comparison or a cast, so no rounding difference can flip a result.
"""

import contextlib
import math
import random
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from sketchfuse.ir import DType, TensorType, ValidationError, index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.interpreter import trace
from sketchfuse.ir.printer import to_text

EXTENTS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33)
WIDE = (16, 24, 32, 40, 64, 67, 96)
"""Enough channels for the schedules that only large layers get."""
MOST_ELEMENTS = 300_000


@dataclass(frozen=True, repr=False)
class Example:
    graph: Graph
    inputs: dict

    def __repr__(self):
        return f"{to_text(self.graph)}# run on {[array.shape for array in self.inputs.values()]}"

    def scale(self):
        """The largest magnitude anywhere in the graph, which bounds the rounding errors."""
        arrays = (array for value, array in trace(self.graph, self.inputs) if value.dtype.is_float)
        return max((float(np.abs(array).max(initial=1)) for array in arrays), default=1)


def examples():
    """Each step has a seed of its own, so that Hypothesis can shrink a graph by dropping steps."""
    seeds = st.integers(0, 2**32)
    return st.builds(example, seeds, st.lists(seeds, min_size=1, max_size=16, unique=True))


def example(seed, step_seeds):
    maker = Maker(seed)
    for step_seed in step_seeds:
        maker.grow(f"{seed}/{step_seed}")
    return maker.finish()


class Maker:
    """Holds f32 values only. A step that visits another type casts back."""

    def __init__(self, seed):
        self.random, self.seed = random.Random(seed), seed
        self.builder, self.inputs, self.exact = Builder(), {}, set()
        shape = [self.pick(*EXTENTS) for _ in range(self.pick(0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5))]
        while math.prod(shape) > MOST_ELEMENTS // 50:
            shape[self.random.randrange(len(shape))] = self.pick(1, 2, 3)
        self.widths = EXTENTS
        if self.random.random() < 0.25:
            self.widths = WIDE
            shape = [self.pick(1, 1, 2), self.pick(*WIDE), self.random.randint(6, 45), self.random.randint(6, 45)]
        self.batch = self.random.randint(1, 5)
        if len(shape) >= 2 and self.random.random() < 0.2 and math.prod(shape[1:]) < MOST_ELEMENTS // 5:
            shape[0 if self.widths is WIDE else self.pick(0, 0, 1)] = index.symbol("N", 1, 5)
        self.values = [self.input(shape)]

    def pick(self, *choices):
        return self.random.choice(choices)

    def numbers(self, shape):
        sizes = [index.substitute(extent, dict.fromkeys(index.leaves(extent), self.batch)) for extent in shape]
        return np.asarray(np.random.default_rng(self.random.getrandbits(32)).integers(-16, 17, sizes) / 8, np.float32)

    def input(self, shape, array=None):
        array = self.numbers(shape) if array is None else array
        value = self.builder.input(f"x{len(self.inputs)}", TensorType(DType.of(array.dtype), tuple(shape)))
        self.inputs[value.name] = array
        self.exact.add(value)
        return value

    def operand(self, shape, scale=1):
        """A constant, mostly, or else a new input."""
        is_fixed = all(isinstance(extent, int) for extent in shape)
        if not all(isinstance(extent, int) or str(extent) == "N" for extent in shape):
            raise ValidationError("an input's extent is a number or a symbol")
        if math.prod(map(index.largest, shape)) > 4 * MOST_ELEMENTS:
            raise ValidationError("too large")
        array = np.asarray(self.numbers(shape) * np.float32(scale))
        value = self.builder.constant(array) if is_fixed and self.random.random() < 0.8 else self.input(shape, array)
        (self.exact.add if scale == 1 else self.exact.discard)(value)
        return value

    def partner(self, x):
        """Something that broadcasts with `x`: a shared value, a smaller operand, or one that enlarges it."""
        shared = [each for each in self.values if each.shape == x.shape]
        if shared and self.random.random() < 0.5:
            return self.pick(*shared)
        shape = [self.pick(1, 1, 3) if extent == 1 else self.pick(1, extent) for extent in x.shape]
        return self.operand(shape[self.pick(0, 0, 1, 2) :])

    def add(self, operator, *operands, exact=False):
        result = self.builder.add(operator, *operands)
        if exact and self.exact.issuperset(operands):
            self.exact.add(result)
        return result

    def axis(self, x):
        return self.pick(x.rank - 1, self.random.randrange(x.rank)) if x.rank else 0

    def extent(self, x, axis):
        if axis >= x.rank or not isinstance(x.shape[axis], int) or not x.shape[axis]:
            raise ValidationError("needs a fixed axis")
        return x.shape[axis]

    def grow(self, seed):
        """Try steps until one suits the value that it is offered."""
        self.random = random.Random(seed)
        for _ in range(10):
            x = self.pick(self.values[-1], self.values[-1], self.pick(*self.values))
            kept, inputs = len(self.builder.nodes), len(self.inputs)
            with contextlib.suppress(ValidationError):
                result = self.pick(*STEPS)(self, x)
                if result.rank <= 6 and index.largest(result.type.elements) <= MOST_ELEMENTS:
                    self.values.append(result)
                    return
            del self.builder.nodes[kept:], self.builder.inputs[inputs:]

    def finish(self):
        self.random = random.Random(self.seed)
        read = {value for node in self.builder.nodes for value in node.inputs} - {self.values[-1]}
        outputs = [value for value in self.values if value not in read or self.random.random() < 0.12]
        graph = self.builder.finish({f"y{position}": value for position, value in enumerate(outputs)})
        return Example(graph, {value.name: self.inputs[value.name] for value in graph.inputs})


def unary(maker, x):
    if maker.random.random() < 0.5:
        return maker.add(maker.pick(ops.Relu(), ops.Neg(), ops.Abs(), ops.Clamp(-0.5, 1)), x, exact=True)
    smooth = (ops.Sigmoid(), ops.Tanh(), ops.Gelu(), ops.Swish(), ops.HardSwish(), ops.LeakyRelu(0.1), ops.Elu())
    return maker.add(maker.pick(*smooth), x)


def binary(maker, x):
    operator = maker.pick(ops.Add(), ops.Add(), ops.Sub(), ops.Mul(), ops.Mul(), ops.Maximum(), ops.Minimum())
    operands = maker.random.sample([x, maker.partner(x)], 2)
    return maker.add(operator, *operands, exact=isinstance(operator, ops.Maximum | ops.Minimum))


def discrete(maker, x):
    if x not in maker.exact:
        raise ValidationError("needs an exact value")
    kind = maker.pick("where", "position", "integer", "half")
    if kind == "where":
        condition = maker.add(maker.pick(ops.Less(), ops.Equal()), x, maker.operand(x.shape[1:]))
        return maker.add(ops.Where(), condition, maker.partner(x), x)
    if kind == "position":
        other = maker.add(maker.pick(ops.ArgMax, ops.ArgMin)(maker.axis(x), maker.pick(False, True)), x)
    elif kind == "integer":
        dtype = maker.pick(DType.I8, DType.I16, DType.I32, DType.I64)
        other = maker.add(ops.Cast(dtype), maker.add(ops.Mul(), x, maker.builder.constant(8, DType.F32)))
        other = maker.add(maker.pick(ops.Div(), ops.Mod(), ops.Xor()), other, maker.builder.constant(-3, dtype))
    else:
        other = maker.add(ops.Cast(maker.pick(DType.F16, DType.BF16, DType.F64)), x)
    return maker.add(ops.Cast(DType.F32), maker.pick(transpose, lambda _, same: same)(maker, other))


def positions(maker, x):
    """Each element's place along an axis, or the length of that axis, as data."""
    axis = maker.axis(x)
    if not x.rank:
        raise ValidationError("needs an axis")
    places = maker.add(ops.Reshape((x.shape[axis], *(1,) * (x.rank - axis - 1))), maker.add(ops.Iota(x.shape[axis])))
    numbers = maker.add(ops.Cast(DType.F32), maker.pick(places, places, maker.add(ops.Extent(x.shape[axis]))))
    return maker.add(maker.pick(ops.Add(), ops.Mul()), x, maker.add(ops.Mul(), numbers, maker.operand((), 0.1)))


def transpose(maker, x):
    return maker.add(ops.Transpose(tuple(maker.random.sample(range(x.rank), x.rank))), x, exact=True)


def reshape(maker, x):
    start = maker.axis(x)
    merged = index.product(x.shape[start : start + 2])
    parts = [part for part in (1, 2, 3, 4, 8, 11) if merged % part == 0]
    part = maker.pick(*parts)
    middle = maker.pick((merged,), (part, merged // part), (merged // part, part))
    return maker.add(ops.Reshape((*x.shape[:start], *middle, *x.shape[start + 2 :])), x, exact=True)


def cut(maker, x):
    axis, step = maker.axis(x), maker.pick(1, 1, 1, 2, 3, -1)
    positions = range(maker.extent(x, axis))[maker.random.randrange(maker.extent(x, axis)) :: step]
    count = 0 if maker.random.random() < 0.04 else maker.random.randint(1, len(positions))
    return maker.add(ops.Slice(axis, positions[0], count, step), x, exact=True)


def concat(maker, x):
    axis = maker.axis(x)

    def others(value):
        return value.rank, value.shape[:axis], value.shape[axis + 1 :]

    matching = [each for each in maker.values if others(each) == others(x)]
    operands = [x, *maker.random.choices(matching, k=maker.pick(1, 2))]
    return maker.add(ops.Concat(axis), *maker.random.sample(operands, len(operands)), exact=True)


def pad(maker, x):
    before, after = (tuple(maker.pick(0, 0, 1, 2) * isinstance(extent, int) for extent in x.shape) for _ in "ba")
    mode = maker.pick("constant", "constant", "reflect", "edge", "wrap")
    fill = [maker.operand(())] if mode == "constant" and maker.pick(False, True) else []
    return maker.add(ops.Pad(before, after, mode), x, *fill, exact=True)


def gather(maker, x):
    axis = maker.axis(x)
    extent, whole = maker.extent(x, axis), maker.pick(False, True)
    shape = maker.pick((), (3,), (2, 5)) if whole else [maker.extent(x, each) for each in range(x.rank)]
    generator = np.random.default_rng(maker.random.getrandbits(32))
    array = np.asarray(generator.integers(-extent, extent, shape), maker.pick(np.int32, np.int64))
    positions = maker.input(shape, array) if maker.pick(False, True) else maker.builder.constant(array)
    maker.exact.add(positions)
    return maker.add((ops.Gather if whole else ops.GatherElements)(axis), x, positions, exact=True)


def reduce(maker, x):
    axes = tuple({maker.axis(x) for _ in range(maker.pick(1, 1, 2, 3))})
    if 0 in x.shape:
        return maker.add(ops.Reduce("sum", axes), x)
    operator = maker.pick(ops.Mean(axes), *(ops.Reduce(kind, axes) for kind in ("sum", "max", "min")))
    result = maker.add(operator, x, exact=getattr(operator, "kind", "sum") != "sum")
    return maker.pick(result, result, maker.add(ops.Sub(), x, result))


def along_rows(maker, x):
    axis = maker.axis(x)
    # A large epsilon keeps a nearly constant row from magnifying rounding errors.
    norms = (ops.LayerNorm(axis, epsilon=0.1), ops.RmsNorm(axis, epsilon=0.1))
    return maker.add(maker.pick(ops.Softmax(axis), ops.LogSoftmax(axis), ops.CumulativeSum(axis), *norms), x)


def matmul(maker, x):
    depth = maker.extent(x, max(x.rank - 1, 0))
    if x.rank >= 2 and maker.random.random() < 0.25:
        other = maker.pick(*(each for each in maker.values if each.shape == x.shape))
        swapped = maker.add(ops.Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)), other)
        scores = maker.add(ops.Mul(), maker.add(ops.MatMul(), x, swapped), maker.operand((), 1 / depth))
        return maker.add(ops.MatMul(), maker.add(ops.Softmax(), scores), x) if maker.pick(False, True) else scores
    batch = maker.pick((), (), x.shape[:-2])
    if x.rank >= 2 and maker.random.random() < 0.2:
        rows = maker.extent(x, x.rank - 2)
        return maker.add(ops.MatMul(), maker.operand((*batch, maker.pick(*EXTENTS), rows), rows**-0.5), x)
    return maker.add(ops.MatMul(), x, maker.operand((*batch, depth, maker.pick(*maker.widths, 50)), depth**-0.5))


def _window(maker, x):
    """A size, and the stride, padding and dilation to go with it."""
    if not 3 <= x.rank <= 5:
        raise ValidationError("needs one to three spatial axes")
    rank = x.rank - 2
    if maker.random.random() < 0.5:
        size = maker.pick(1, 3)
        return (size,) * rank, (maker.pick(1, 1, 2), size // 2, 1)
    size = tuple(maker.pick(1, 2, 3, 5) for _ in range(rank))
    stride, dilation = (tuple(maker.pick(1, 1, most) for _ in size) for most in (maker.pick(2, 3), 2))
    return size, (stride, tuple(maker.random.randrange(each) for each in size * 2), dilation)


def convolve(maker, x):
    size, settings = _window(maker, x)
    channels = maker.extent(x, 1)
    groups = maker.pick(1, 1, channels, maker.pick(*(each for each in range(1, 9) if channels % each == 0)))
    outputs = groups * (maker.pick(*maker.widths) if groups == 1 else maker.pick(1, 1, 2, 5))
    scale = (channels // groups * math.prod(size)) ** -0.5
    bias = [maker.operand((outputs,))] * maker.pick(0, 1)
    if maker.random.random() < 0.15:
        weights = maker.operand((channels, outputs // groups, *size), scale)
        return maker.add(ops.ConvTranspose(*settings, groups=groups), x, weights, *bias)
    return maker.add(ops.Conv(*settings, groups), x, maker.operand((outputs, channels // groups, *size), scale), *bias)


def pool(maker, x):
    size, (stride, padding, _) = _window(maker, x)
    for axis in range(1, x.rank):
        maker.extent(x, axis)
    kind, flags = maker.pick("max", "average"), [maker.pick(False, True) for _ in range(2)]
    window = ops.Pool(kind, size, stride, padding, 1, *flags)
    resize = ops.Resize(scale=maker.pick(2, 2, 1.5), mode=maker.pick("nearest", "linear"))
    return maker.add(maker.pick(window, window, window, ops.Pool(kind), ops.Lrn(3, alpha=0.5), resize), x)


STEPS = (*(unary, binary, convolve) * 3, matmul, matmul, concat, concat, pool, pool)
STEPS += (discrete, positions, transpose, reshape, cut, pad, gather, reduce, along_rows)
