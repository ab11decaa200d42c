"""Steps that keep a tensor from one run to the next. The runs of a graph are made in order, on one instance."""

import itertools

import numpy as np

from sketchfuse.ir import index

from .steps import END, Unsuitable, axis_of, fixed, require_filled


def steady_but_for(x, axis):
    """The shape of `x` with nothing along `axis`. A state's other extents cannot change between runs."""
    require_filled(x)
    return [0 if other == axis else fixed(x, other) for other in range(x.rank)]


def growing_axis(maker, x):
    varying = [axis for axis, extent in enumerate(x.shape) if not isinstance(extent, int)]
    return varying[0] if varying else axis_of(maker, x)


def append(maker, x):
    """As a decoder's cache."""
    axis = growing_axis(maker, x)
    shape = steady_but_for(x, axis)
    empty = np.zeros(shape, np.float32)
    pasts = [np.concatenate([empty, *x.arrays[:run]], axis) for run in range(len(x.arrays))]
    shape[axis] = index.symbol(maker.name(), 0, pasts[-1].shape[axis] + maker.pick(0, 0, 7))
    past = maker.state_input(shape, pasts, x.exact)
    return maker.keep(maker.add("Concat", past, x, axis=axis, exact=True), past)


def delay(maker, x):
    """As a streaming convolution keeps the last few positions."""
    axis, length = growing_axis(maker, x), maker.pick(1, 2, 5)
    shape = steady_but_for(x, axis)
    shape[axis] = length
    streams = [np.concatenate([np.zeros(shape, np.float32), *x.arrays[:run]], axis) for run in range(len(x.arrays))]
    tail = maker.state_input(shape, [stream.take(range(-length, 0), axis) for stream in streams], x.exact)
    joined = maker.add("Concat", tail, x, axis=axis, exact=True)
    maker.keep(maker.add("Slice", joined, *map(maker.integers, (-length, END, axis)), exact=True), tail)
    return joined


def accumulate(maker, x):
    """As a recurrent cell. Later steps read the state from before the run, or from after it."""
    require_filled(x)
    if not all(isinstance(extent, int) for extent in x.shape):
        raise Unsuitable("needs a fixed shape")
    operator, function = maker.pick(("Max", np.maximum), ("Sub", np.subtract))
    states = itertools.accumulate(x.arrays[:-1], function, initial=np.zeros(x.shape, np.float32))
    before = maker.state_input(x.shape, list(map(np.asarray, states)), x.exact)
    after = maker.keep(maker.add(operator, before, x, exact=operator == "Max"), before)
    return maker.pick(after, after, before)


STEPS = (append, delay, accumulate)
