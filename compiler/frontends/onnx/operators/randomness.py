"""Random numbers, as a hash of a seed and each element's position. So they fuse, and no thread count changes them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import Array, DType

from ..call import Call, Translation
from ..tensors import element_type

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""As a fraction of 2^64. It is the step between SplitMix64's states."""


def _word(number: int) -> Array:
    return np.array(number % 2**64, np.uint64)


def _mixed(state: Term) -> Term:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = state.apply(ops.Xor(), state.apply(ops.ShiftRight(), shift)) * _word(factor)
    return state.apply(ops.Xor(), state.apply(ops.ShiftRight(), 31))


def _uniform(call: Call, shape: Sequence[Dimension], dtype: DType, stream: int = 0) -> Term:
    """From 0 up to 1, without 1. Nodes differ by their `seed` attribute, or else by their place in the model."""
    require(dtype.is_float, f"gives floating-point numbers, not {dtype}")
    # A loop's body draws a seed of its own in each turn.
    seed = call.sizes.remember(ops.Seed, lambda: call.builder.add(ops.Seed()), from_outside=False)
    # The shift keeps a `seed` attribute's bits clear of any place in a model.
    salt = len(call.builder.producers) if call["seed"] is None else int(np.float32(call["seed"]).view(np.uint32)) << 30
    start = _mixed(Term(call.builder, seed).cast(DType.U64) + _word((2 * salt + stream) * _GOLDEN_RATIO))
    bits = _mixed(start + Term.positions(call.builder, index.product(shape)).cast(DType.U64) * _word(_GOLDEN_RATIO))
    digits = 53 if dtype == DType.F64 else 24
    whole = bits.apply(ops.ShiftRight(), 64 - digits).cast(DType.I64 if digits > 31 else DType.I32)
    uniform: Term = whole.cast(dtype.arithmetic) * 2.0**-digits
    return uniform.reshape(shape)


def _between(call: Call, shape: Sequence[Dimension], dtype: DType) -> Term:
    low, high = float(call["low"]), float(call["high"])
    return _uniform(call, shape, dtype) * (high - low) + low


def _normal(call: Call, shape: Sequence[Dimension], dtype: DType) -> Term:
    """By Box and Muller's transform."""
    first, second = (_uniform(call, shape, dtype, stream) for stream in range(2))
    radius = ((first.like(1) - first).apply(ops.Log()) * -2).apply(ops.Sqrt())
    return radius * ((second - 0.5) * (2 * math.pi)).apply(ops.Cos()) * float(call["scale"]) + float(call["mean"])


def _result_type(call: Call) -> DType:
    return call.x.dtype if call["dtype"] is None else element_type(call["dtype"])


def _drawn(draw: Callable[[Call, Sequence[Dimension], DType], Term], call: Call) -> Term:
    shape, dtype = call.x.shape if call["shape"] is None else call["shape"], _result_type(call)
    require(min(map(index.largest, shape), default=0) >= 0, "the shape holds a negative size")
    return draw(call, shape, dtype).cast(dtype)


def _bernoulli(call: Call) -> Term:
    return (_uniform(call, call.x.shape, call.x.dtype) < call.x.widened()).cast(_result_type(call))


def _multinomial(call: Call) -> Term:
    require(call.x.rank == 2 and call["sample_size"] >= 0, "takes a matrix, and a sample_size from 0 up")
    batch, classes = call.x.shape
    sums = call.x.widened().apply(ops.Softmax(1)).apply(ops.CumulativeSum(1)).reshape((batch, 1, classes))
    draws = _uniform(call, (batch, call["sample_size"], 1), call.x.dtype) * sums.reduce("max", [2])
    return (sums <= draws).cast(DType.I32).reduce("sum", [2]).squeeze([2]).cast(_result_type(call))


TRANSLATIONS: dict[str, Translation] = {
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "RandomNormal": partial(_drawn, _normal),
    "RandomNormalLike": partial(_drawn, _normal),
    "RandomUniform": partial(_drawn, _between),
    "RandomUniformLike": partial(_drawn, _between),
}
