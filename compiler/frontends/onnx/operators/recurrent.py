"""LSTM, GRU and RNN. The inputs' products with W are one matmul before the loop, which leaves it those with R."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from sketchfuse.ir import ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, static

from .. import bodies
from ..call import Call, Translation

Activation: TypeAlias = Callable[[Term], Term]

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


def _layer(
    cell: Cell, gates: int, state_names: Sequence[str], activations: Sequence[str], call: Call
) -> list[Term | None]:
    require(call["direction"] in ("forward", "reverse", "bidirectional"), "direction has an unknown value")
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[call["direction"]]
    require(
        call.x.rank == call.required("R").rank == 3 and call.x.dtype.is_float, "X and R must be floats of three axes"
    )
    require(call["clip"] is None or call["clip"] > 0, "clip must be positive")
    by_time = (1, 0, 2) if call["layout"] else (0, 1, 2)
    x, (size,) = call.x.transpose(by_time).widened(), static(call.required("R").shape[2:], "the hidden size")
    require(call["hidden_size"] in (None, size), f"hidden_size is not the {size} that R has")
    steps, batch, depth = x.shape
    functions, lengths = _activations(call, activations, len(reversals)), call.operand("sequence_lens")
    lengths = lengths and call.refit(lengths, (batch,)).reshape((batch, 1))
    outputs, finals = [], []
    for number, is_reversed in enumerate(reversals):

        def own(name: str, *shape: int | None, number: int = number) -> Term | None:
            whole = call.operand(name)
            whole = whole and (whole.transpose(by_time) if name in state_names and whole.rank == 3 else whole)
            wanted = (len(reversals), *(batch if extent is None else extent for extent in shape))
            return whole and call.refit(whole, wanted).slice(0, number, 1).squeeze([0]).widened()

        def by_gate(whole: Term, count: int = gates) -> list[Term]:
            return [whole.slice(-1, gate * size, size) for gate in range(count)]

        (width,) = static(call.required("W").shape[-1:], "the input size")
        weights, recurrent = own("W", gates * size, width), own("R", gates * size, size)
        bias, peepholes = own("B", 2 * gates * size), own("P", 3 * size)
        assert weights and recurrent
        source = (x.flip(0) if is_reversed else x).reshape((steps * batch, depth))
        inputs = source.apply(ops.MatMul(), weights.transpose((1, 0)))
        if bias:
            # The last gate of such a GRU scales its recurrent bias. Any other is added before the loop.
            early = (gates - bool(call["linear_before_reset"])) * size
            inputs += bias.slice(0, 0, gates * size) + bias.slice(0, gates * size, early).apply(
                ops.Pad((0,), (gates * size - early,))
            )
        direction = _Direction(
            call,
            by_gate(recurrent.transpose((1, 0))),
            by_gate(bias, 2 * gates)[gates:] if bias else None,
            by_gate(peepholes, 3) if peepholes else None,
            [next(functions) for _ in activations],
        )
        scanned = [inputs.reshape((steps, batch, gates * size))]
        if lengths:
            is_within = Term.positions(call.builder, steps, 2) < lengths.cast(DType.I64)
            scanned.append(is_within.flip(0) if is_reversed else is_within)

        def step(
            _: Term, states: Sequence[Term], rows: Sequence[Term], direction: _Direction = direction
        ) -> bodies.Turn:
            following = cell(direction, states, by_gate(rows[0]))
            output = rows[1].select(following[0], 0) if lengths else following[0]
            following = list(map(rows[1].select, following, states)) if lengths else following
            return bodies.Turn(following, [output] if call.wants(0) else [])

        initial = [own(name, None, size) or x.like(0).broadcast((batch, size)) for name in state_names]
        last, stacked = bodies.loop(call.sizes, step, initial, scanned, steps)
        outputs += [(y.flip(0) if is_reversed else y).reshape((steps, 1, batch, size)) for y in stacked]
        finals.append([((lengths > 0).select(each, 0) if lengths else each).reshape((1, batch, size)) for each in last])
    y = _joined(outputs, 1).transpose((2, 0, 1, 3) if call["layout"] else range(4)) if outputs else None
    states = (_joined(each, 0).transpose(by_time) for each in zip(*finals, strict=True))
    return [each and each.cast(call.x.dtype) for each in (y, *states)]


def _joined(parts: Sequence[Term], axis: int) -> Term:
    return parts[0].apply(ops.Concat(axis), *parts[1:]) if parts[1:] else parts[0]


TRANSLATIONS: dict[str, Translation] = {
    "GRU": partial(_layer, _gru_cell, 3, ["initial_h"], ["Sigmoid", "Tanh"]),
    "LSTM": partial(_layer, _lstm_cell, 4, ["initial_h", "initial_c"], ["Sigmoid", "Tanh", "Tanh"]),
    "RNN": partial(_layer, _plain_cell, 1, ["initial_h"], ["Tanh"]),
}
