"""Fourier transforms, as products with tables of cosines and sines, and what goes with them."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term, real
from sketchfuse.ir.types import DType, normalise_axis, static

from ...shaping import padded
from ..call import Call, Translation
from ..limits import LARGEST_FOLD
from ..tensors import element_type
from .layers import matrix_product, swap_last_axes

_LONGEST_PRODUCT = 512
"""A longer transform is split into two shorter ones, if its length has a factor."""


class _Complex(NamedTuple):
    real: Term
    imaginary: Term | None

    def map(self, change: Callable[[Term], Term]) -> "_Complex":
        return _Complex(change(self.real), self.imaginary and change(self.imaginary))


def _roots(like: Term, rows: Dimension, columns: Dimension, length: Dimension, sign: int) -> tuple[Term, Term]:
    """The two parts of `exp(sign * 2j * pi * row * column / length)`."""
    steps = (Term.positions(like.builder, rows, 1) * Term.positions(like.builder, columns)).apply(ops.Mod(), length)
    # A table that is folded can afford doubles. One that a kernel makes may be on a device that has none.
    is_folded = not index.symbols(rows, columns, length) and index.largest(rows * columns) <= LARGEST_FOLD
    angles = steps.cast(DType.F64 if is_folded else like.dtype) / length * (sign * 2 * math.pi)
    # The sine of a rounded pi is not 0. The last bin of a real signal would get a phase of either sign from that.
    sines = (steps * 2).equals(length).select(0, angles.apply(ops.Sin()))
    return angles.apply(ops.Cos()).cast(like.dtype), sines.cast(like.dtype)


def _times(x: _Complex, cosines: Term, sines: Term, multiply: Callable[[Term, Term], Term]) -> _Complex:
    real_part, imaginary_part = multiply(x.real, cosines), multiply(x.real, sines)
    if x.imaginary is None:
        return _Complex(real_part, imaginary_part)
    return _Complex(real_part - multiply(x.imaginary, sines), imaginary_part + multiply(x.imaginary, cosines))


def _transform(x: _Complex, bins: Dimension, sign: int) -> _Complex:
    """The first `bins` frequencies along the last axis. A long one goes by Cooley and Tukey's factorisation."""
    *outer, length = x.real.shape
    factors = range(math.isqrt(length), 1, -1) if isinstance(length, int) and length > _LONGEST_PRODUCT else ()
    first = next((factor for factor in factors if length % factor == 0), None)
    if first is None:
        return _times(x, *_roots(x.real, length, bins, length, sign), matrix_product)

    def turned(parts: _Complex, *shape: Dimension) -> _Complex:
        return parts.map(lambda part: swap_last_axes(part.reshape((*outer, *shape))))

    second = length // first
    x = _transform(turned(x, first, second), first, sign)
    x = _times(x, *_roots(x.real, second, first, length, sign), Term.__mul__)
    x = turned(_transform(turned(x, second, first), second, sign), first, second)
    return x.map(lambda part: part.reshape((*outer, length)).slice(-1, 0, bins))


def _one(call: Call, name: str) -> Dimension | None:
    given = call.dimensions(name)
    require(len(given) <= 1 and all(index.at_most(1, size) for size in given), f"{name} must be one positive number")
    return given[0] if given else None


def _dft(call: Call) -> Term:
    x, is_inverse, is_half = real(call.builder, call.x.value), bool(call["inverse"]), bool(call["onesided"])
    require(x.rank >= 2 and x.shape[-1] in (1, 2), "the last axis must hold a real number, or the two parts of one")
    axis = normalise_axis((*call.integers("axis"), -2)[0], x.rank)
    require(axis < x.rank - 1, "the axis cannot be the last")
    length = _one(call, "dft_length") or (2 * (x.shape[axis] - 1) if is_inverse and is_half else x.shape[axis])
    bins = length // 2 + 1 if is_half else length
    x = x.slice(axis, 0, index.minimum(x.shape[axis], bins if is_inverse else length))
    x = padded(x, axis, 0, length - x.shape[axis])
    order = [*(at for at in range(x.rank - 1) if at != axis), axis]
    parts = [x.slice(-1, at, 1).squeeze([-1]).transpose(order) for at in range(index.largest(x.shape[-1]))]
    if is_inverse and is_half:
        # Each bin but the two ends stands for its mirror image too.
        places = Term.positions(call.builder, length)
        parts = [(places.equals(0) | (places * 2).equals(length)).select(part, part * 2) for part in parts]
    given = _Complex(parts[0], parts[1] if parts[1:] else None)
    result = _transform(given, length if is_inverse else bins, 1 if is_inverse else -1)
    back = [order.index(at) for at in range(len(order))]
    parts = [(part / length if is_inverse else part).transpose(back) for part in result if part]
    first, second = (part.reshape((*part.shape, 1)) for part in parts)
    return (first if is_inverse and is_half else first.apply(ops.Concat(-1), second)).cast(call.x.dtype)


def _stft(call: Call) -> Term:
    """One strided convolution, whose filters are the window times each cosine and sine."""
    x, window = real(call.builder, call.x.value), call.operand("window")
    x = x.reshape((*x.shape, 1)) if x.rank == 2 else x
    require(x.rank == 3 and x.shape[2] in (1, 2), "the signal must be [batch, length, 1 or 2]")
    given = _one(call, "frame_length") or (window.value.type.elements if window else x.shape[1])
    (length,), (step, *_) = static([given], "the length of a frame"), call.integers("frame_step")
    bins = length // 2 + 1 if call["onesided"] else length
    tables = _roots(x, bins, length, length, -1)
    cosines, sines = (
        (table * call.refit(window, (length,)).widened() if window else table).reshape((bins, 1, 1, length))
        for table in tables
    )
    filters = cosines.apply(ops.Concat(1), sines)
    if x.shape[2] == 2:
        filters = filters.apply(ops.Concat(2), (-sines).apply(ops.Concat(1), cosines))
    source = call.sizes.at_least(x, (0, length, 0)).transpose((0, 2, 1))
    result = source.apply(ops.Conv(step), filters.reshape((2 * bins, x.shape[2], length))).transpose((0, 2, 1))
    return result.reshape((*result.shape[:2], bins, 2)).cast(call.x.dtype)


def _window(coefficients: tuple[float, ...], call: Call) -> Term:
    size = call.sizes.measure(call.x, "its 'size'")
    dtype = element_type(call["output_datatype"])
    places = Term.positions(call.builder, size).cast(DType.F64 if dtype == DType.F64 else DType.F32)
    angles = places * (2 * math.pi) / (size if call["periodic"] else size - 1)
    terms = ((angles * multiple).apply(ops.Cos()) * factor for multiple, factor in enumerate(coefficients) if multiple)
    return sum(terms, places.like(coefficients[0])).cast(dtype)


def _hamming_window(call: Call) -> Term:
    return _window((25 / 46, -21 / 46) if call["alpha"] is None else (call["alpha"], -call["beta"]), call)


def _mel_weights(call: Call) -> Term:
    names = "num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"
    settings = [call.numbers(name) for name in names]
    require(
        all(len(numbers) == 1 and 0 <= numbers[0] < math.inf for numbers in settings),
        "each input must be one number from 0 up",
    )
    (bands,), (length,), (rate,), (low,), (high,) = settings
    require(rate and (length // 2 + 1) * (bands + 2) <= LARGEST_FOLD, "the rate is 0, or the matrix is too large")
    first, last = (2595 * np.log10(1 + hertz / 700) for hertz in (low, high))
    mels = first + np.arange(bands + 2) * (last - first) / (bands + 2)
    edges = np.floor((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    return call.term(weights, element_type(call["output_datatype"]))


TRANSLATIONS: dict[str, Translation] = {
    "BlackmanWindow": partial(_window, (0.42, -0.5, 0.08)),
    "DFT": _dft,
    "HammingWindow": _hamming_window,
    "HannWindow": partial(_window, (0.5, -0.5)),
    "MelWeightMatrix": _mel_weights,
    "STFT": _stft,
}
