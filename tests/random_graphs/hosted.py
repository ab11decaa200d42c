"""Steps that need the host: branches, loops, sorting, scattering and sizes from data."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from . import quantised
from .steps import Unsuitable, axis_of, fixed, number, partner, require_exact, require_filled


def body(maker, inputs, nodes, outputs):
    """`inputs` and `outputs` map names to element types, and to ranks where those matter."""

    def declared(tensors):
        return [helper.make_tensor_value_info(name, *kind) for name, kind in tensors.items()]

    made = [helper.make_node(operator, operands, [result]) for operator, operands, result in nodes]
    return onnx.GraphProto(name=maker.name(), node=made, input=declared(inputs), output=declared(outputs))


FLOATS = TensorProto.FLOAT, None


def branch(maker, x):
    require_exact(x)
    other, first, second = partner(maker, x), maker.name(), maker.name()
    corner = maker.add("Gather", maker.add("Reshape", x, maker.integers(-1)), maker.given(np.int64(-1)))
    condition = maker.add("Less", corner, number(maker, maker.mean))
    sides = {
        "then_branch": body(maker, {}, [("Add", [x.name, other.name], first)], {first: FLOATS}),
        "else_branch": body(maker, {}, [(maker.pick("Max", "Mul"), [other.name, x.name], second)], {second: FLOATS}),
    }
    return maker.add("If", condition, captured=[x, other], **sides)


def loop(maker, x):
    require_filled(x)
    turn, go, state, turned, mixed, following, row = (maker.name() for _ in range(7))
    nodes, captured = [("Identity", [state], turned)], []
    if x.rank and isinstance(width := x.shape[-1], int) and width <= 100 and maker.chance(0.5):
        captured = [quantised.weights(maker, (width, width), 1, width)]
        nodes = [("MatMul", [state, captured[0].name], turned)]
    nodes += [(maker.pick("Add", "Sub"), [turned, x.name], mixed), ("Tanh", [mixed], following), ("Neg", [state], row)]
    inputs = {turn: (TensorProto.INT64, ()), go: (TensorProto.BOOL, ()), state: FLOATS}
    graph = body(maker, inputs, nodes, {go: inputs[go], following: FLOATS, row: FLOATS})
    count = maker.given(np.int64(maker.pick(1, 2, 3)))
    return maker.pick(*maker.add_all("Loop", count, None, x, results=2, captured=captured, body=graph))


def recur(maker, x):
    require_filled(x)
    if x.rank != 3 or x.largest > 20_000:
        raise Unsuitable("needs a short sequence")
    (kind, gates), size, depth = maker.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), maker.pick(3, 16, 21), fixed(x, 2)
    direction = maker.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    weights = (maker.operand((ways, gates * size, width), 0.3 * width**-0.5) for width in (depth, size))
    return maker.pick(*maker.add_all(kind, x, *weights, results=2, hidden_size=size, direction=direction))


def top(maker, x):
    require_exact(x)
    axis = axis_of(maker, x)
    count = maker.integers(maker.random.randint(1, min(array.shape[axis] for array in x.arrays)))
    values, positions = maker.add_all("TopK", x, count, results=2, exact=True, axis=axis, largest=maker.pick(0, 1))
    return maker.pick(values, maker.add("Cast", positions, to=TensorProto.FLOAT))


def masked(maker, x):
    """As PyTorch exports `x[mask] = f(x[mask])`."""
    require_exact(x)
    if not x.rank:
        raise Unsuitable("needs an axis")
    mask = maker.add("Less", x, number(maker, maker.mean + maker.pick(-3, -1, 0.5)))
    places = maker.add("Transpose", maker.add("NonZero", mask))
    return maker.add("ScatterND", x, places, maker.add(maker.pick("Neg", "Tanh"), maker.add("GatherND", x, places)))


def scatter(maker, x):
    require_filled(x)
    axis = axis_of(maker, x)
    shape = [maker.random.randint(1, fixed(x, at)) if at != axis else maker.pick(1, 4, 9) for at in range(x.rank)]
    extent = fixed(x, axis)
    positions = maker.given(maker.generator().integers(-extent, extent, shape), as_input=maker.chance(0.7))
    return maker.add(
        "ScatterElements", x, positions, maker.operand(shape), axis=axis, reduction=maker.pick("add", "max")
    )


STEPS = (branch, loop, recur, top, masked, scatter)
