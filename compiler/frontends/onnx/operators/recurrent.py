"""LSTM, GRU and RNN. The inputs' products with W are one matmul before the loop, which leaves it those with R."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from sketchfuse.ir import ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, static

from ...shaping import joined, padded
from .. import bodies
from ..call import Call, Translation

Activation: TypeAlias = Callable[[Term], Term]

_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], tuple[float, ...]]] = {
    "relu": (lambda x: x.apply(ops.Relu()), ()),
    "tanh": (lambda x: x.apply(ops.Tanh()), ()),
    "sigmoid": (lambda x: x.apply(ops.Sigmoid()), ()),
    "softsign": (lambda x: x.apply(ops.Softsign()), ()),
    "softplus": (lambda x: x.apply(ops.Softplus()), ()),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (lambda alpha, x: x.apply(ops.LeakyRelu(alpha)), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: x.apply(ops.ThresholdedRelu(alpha)), (1.0,)),
    "scaledtanh": (lambda alpha, beta, x: (x * beta).apply(ops.Tanh()) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: x.apply(ops.HardSigmoid(alpha, beta)), (0.2, 0.5)),
    "elu": (lambda alpha, x: x.apply(ops.Elu(alpha)), (1.0,)),
}
"""With the defaults of the alpha and the beta that each takes."""


@dataclass(frozen=True)
class _Direction:
    """One direction's weights. Each is a list by gate."""

    call: Call
    recurrent: Sequence[Term]
    """Transposed, to multiply a state from the right."""
    recurrent_bias: Sequence[Term] | None
    peepholes: Sequence[Term] | None
    activations: Sequence[Activation]

    def product(self, state: Term, gate: int) -> Term:
        return state.apply(ops.MatMul(), self.recurrent[gate])

    def activate(self, number: int, x: Term) -> Term:
        limit = self.call["clip"]
        return self.activations[number](x if limit is None else x.apply(ops.Clamp(-limit, limit)))


Cell: TypeAlias = Callable[[_Direction, Sequence[Term], Sequence[Term]], list[Term]]
"""From the states, and the input's share of each gate, to the next states. The first is the output."""


def _plain_cell(weights: _Direction, states: Sequence[Term], inputs: Sequence[Term]) -> list[Term]:
    return [weights.activate(0, weights.product(states[0], 0) + inputs[0])]


def _gru_cell(weights: _Direction, states: Sequence[Term], inputs: Sequence[Term]) -> list[Term]:
    (hidden,) = states
    update, reset = (weights.activate(0, weights.product(hidden, gate) + inputs[gate]) for gate in range(2))
    if weights.call["linear_before_reset"]:
        product = weights.product(hidden, 2)
        recalled = reset * (product + weights.recurrent_bias[2] if weights.recurrent_bias else product)
    else:
        recalled = weights.product(reset * hidden, 2)
    return [(update.like(1) - update) * weights.activate(1, recalled + inputs[2]) + update * hidden]


def _lstm_cell(weights: _Direction, states: Sequence[Term], inputs: Sequence[Term]) -> list[Term]:
    hidden, memory = states

    def gate(number: int, seen: Term) -> Term:
        total = weights.product(hidden, number) + inputs[number]
        return weights.activate(0, total + seen * weights.peepholes[number] if weights.peepholes else total)

    # ONNX's order is input, output, forget, cell.
    admitted = gate(0, memory)
    kept = admitted.like(1) - admitted if weights.call["input_forget"] else gate(2, memory)
    memory = kept * memory + admitted * weights.activate(1, weights.product(hidden, 3) + inputs[3])
    return [gate(1, memory) * weights.activations[2](memory), memory]


def _activations(call: Call, defaults: Sequence[str], directions: int) -> Iterator[Activation]:
    """Each takes the next alpha and beta, if it has a use for them."""
    names = call["activations"] or tuple(defaults) * directions
    require(len(names) >= len(defaults) * directions, f"activations needs {len(defaults) * directions} names")
    given = [iter(call[name] or ()) for name in ("activation_alpha", "activation_beta")]
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"there is no activation {name!r}")
        function, settings = _ACTIVATIONS[name.lower()]
        yield partial(function, *map(next, given, settings))


@dataclass(frozen=True)
class _Kind:
    cell: Cell
    gates: int
    states: Sequence[str]
    """The names of the inputs that give their first values."""
    activations: Sequence[str]
    """The defaults, for one direction."""


@dataclass(frozen=True)
class _Layer:
    """What a node's directions share."""

    call: Call
    kind: _Kind
    x: Term
    """As `[steps, batch, depth]`."""
    lengths: Term | None
    """As `[batch, 1]`."""
    size: int
    directions: int

    def operand(self, name: str, direction: int, *shape: Dimension) -> Term | None:
        """One direction's part of it, which must have this shape."""
        if (whole := self.call.operand(name)) is None:
            return None
        if name in self.kind.states and whole.rank == 3:
            whole = _time_first(self.call, whole)
        return self.call.refit(whole, (self.directions, *shape)).slice(0, direction, 1).squeeze([0]).widened()

    def by_gate(self, whole: Term, gates: int) -> list[Term]:
        return [whole.slice(-1, gate * self.size, self.size) for gate in range(gates)]


def _time_first(call: Call, x: Term) -> Term:
    """With `layout` set, the batch comes first. The same transpose goes back."""
    return x.transpose((1, 0, 2)) if call["layout"] else x


def _translate(kind: _Kind, call: Call) -> list[Term | None]:
    require(call["direction"] in _REVERSALS, "direction has an unknown value")
    reversals, recurrent = _REVERSALS[call["direction"]], call.required("R")
    require(call.x.rank == recurrent.rank == 3 and call.x.dtype.is_float, "X and R must be floats of three axes")
    require(call["clip"] is None or call["clip"] > 0, "clip must be positive")
    x, (size,) = _time_first(call, call.x).widened(), static(recurrent.shape[2:], "the hidden size")
    require(call["hidden_size"] in (None, size), f"hidden_size is not the {size} that R has")
    steps, batch, _ = x.shape
    functions, lengths = _activations(call, kind.activations, len(reversals)), call.operand("sequence_lens")
    lengths = lengths and call.refit(lengths, (batch,)).reshape((batch, 1))
    layer = _Layer(call, kind, x, lengths, size, len(reversals))
    outputs, finals = [], []
    for direction, is_reversed in enumerate(reversals):
        weights, inputs = _prepare(layer, direction, is_reversed, [next(functions) for _ in kind.activations])
        last, rows = _run(layer, direction, is_reversed, weights, inputs)
        outputs += [(y.flip(0) if is_reversed else y).reshape((steps, 1, batch, size)) for y in rows]
        finals.append([((lengths > 0).select(end, 0) if lengths else end).reshape((1, batch, size)) for end in last])
    y = joined(outputs, 1).transpose((2, 0, 1, 3) if call["layout"] else range(4)) if outputs else None
    states = (_time_first(call, joined(by_direction, 0)) for by_direction in zip(*finals, strict=True))
    return [result and result.cast(call.x.dtype) for result in (y, *states)]


def _prepare(
    layer: _Layer, direction: int, is_reversed: bool, activations: Sequence[Activation]
) -> tuple[_Direction, Term]:
    """A direction's weights, and the inputs' share of all its gates at every step, in the order in which it runs."""
    call, gates, size, (steps, batch, depth) = layer.call, layer.kind.gates, layer.size, layer.x.shape
    width, (columns,) = gates * size, static(call.required("W").shape[-1:], "the input size")
    weights, recurrent = layer.operand("W", direction, width, columns), layer.operand("R", direction, width, size)
    bias, peepholes = layer.operand("B", direction, 2 * width), layer.operand("P", direction, 3 * size)
    assert weights and recurrent
    source = (layer.x.flip(0) if is_reversed else layer.x).reshape((steps * batch, depth))
    inputs = source.apply(ops.MatMul(), weights.transpose((1, 0)))
    if bias:
        # The last gate of such a GRU scales its recurrent bias. Any other is added before the loop.
        late = size if call["linear_before_reset"] else 0
        inputs += bias.slice(0, 0, width) + padded(bias.slice(0, width, width - late), 0, 0, late)
    own = _Direction(
        call,
        layer.by_gate(recurrent.transpose((1, 0)), gates),
        layer.by_gate(bias, 2 * gates)[gates:] if bias else None,
        layer.by_gate(peepholes, 3) if peepholes else None,
        activations,
    )
    return own, inputs.reshape((steps, batch, width))


def _run(
    layer: _Layer, direction: int, is_reversed: bool, weights: _Direction, inputs: Term
) -> tuple[list[Term], list[Term]]:
    """The last states, and every step's output if that is wanted. Past a sequence's length, its states stand still."""
    call, kind, (steps, batch, _) = layer.call, layer.kind, layer.x.shape
    scanned = [inputs]
    if layer.lengths:
        is_within = Term.positions(call.builder, steps, 2) < layer.lengths.cast(DType.I64)
        scanned.append(is_within.flip(0) if is_reversed else is_within)

    def step(_: Term, states: Sequence[Term], rows: Sequence[Term]) -> bodies.Turn:
        following = kind.cell(weights, states, layer.by_gate(rows[0], kind.gates))
        output = following[0]
        if layer.lengths:
            is_running = rows[1]
            output, following = is_running.select(output, 0), list(map(is_running.select, following, states))
        return bodies.Turn(following, [output] if call.wants(0) else [])

    shape = (batch, layer.size)
    initial = [layer.operand(name, direction, *shape) or layer.x.like(0).broadcast(shape) for name in kind.states]
    return bodies.loop(call.sizes, step, initial, scanned, steps)


TRANSLATIONS: dict[str, Translation] = {
    "GRU": partial(_translate, _Kind(_gru_cell, 3, ["initial_h"], ["Sigmoid", "Tanh"])),
    "LSTM": partial(_translate, _Kind(_lstm_cell, 4, ["initial_h", "initial_c"], ["Sigmoid", "Tanh", "Tanh"])),
    "RNN": partial(_translate, _Kind(_plain_cell, 1, ["initial_h"], ["Tanh"])),
}
