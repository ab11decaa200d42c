"""`--state`: pairs outputs with the inputs that they become in the next run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.arguments import suggestion
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph, State, Value
from sketchfuse.runtime.errors import listed

_EXAMPLE = "--state 'present.*=past_key_values.*'"


def patterns_of(given: str | Sequence[str] | Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Each output's pattern with its input's, from a mapping or from `OUTPUT=INPUT` as the command line has it."""
    entries = [given] if isinstance(given, str) else given
    try:
        pairs = list(entries.items()) if isinstance(entries, Mapping) else [entry.split("=") for entry in entries]
        patterns = tuple((str.strip(output), str.strip(input)) for output, input in pairs)
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"--state: {given!r} is not OUTPUT=INPUT, as in {_EXAMPLE}") from None
    for output, input in patterns:
        if output.count("*") != input.count("*"):
            raise UserError(f"--state: {output!r} and {input!r} must have as many * as each other, as in {_EXAMPLE}")
    return patterns


def with_state(graphs: Sequence[Graph], patterns: Sequence[tuple[str, str]]) -> list[Graph]:
    """The variants of one model, with the state marked, and its inputs and outputs moved to the end."""
    if not patterns:
        return list(graphs)
    pairs = _pairs(graphs[0], patterns)
    # One buffer serves all the variants, so they must agree on how it is laid out.
    found = [{_appended_axis(graph, output, input) for graph in graphs} for output, input in pairs.items()]
    axes = [None if others else axis for axis, *others in found]
    return [_marked(graph, pairs, axes) for graph in graphs]


def _pairs(graph: Graph, patterns: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Inputs by output, in the order of the inputs."""
    inputs = [value.name for value in graph.inputs]
    sources: dict[str, str] = {}
    for outputs, template in patterns:
        pattern = re.compile("(.*?)".join(map(re.escape, outputs.split("*"))), re.DOTALL)
        matches = [match for name in graph.outputs if (match := pattern.fullmatch(name))]
        if not matches:
            raise UserError(f"--state: no output matches {outputs!r}; the model has {listed(graph.outputs)}")
        for match in matches:
            parts = zip(template.split("*"), (*match.groups(), ""), strict=True)
            output, input = match[0], "".join(text + matched for text, matched in parts)
            if input not in inputs:
                hint = suggestion(input, inputs) or f"; it has {listed(inputs) or 'none'}"
                raise UserError(f"--state: the model has no input {input!r} for the output {output!r}{hint}")
            if sources.setdefault(input, output) != output:
                raise UserError(f"--state: the input {input!r} cannot follow both {sources[input]!r} and {output!r}")
    pairs: dict[str, str] = {}
    for input in filter(sources.__contains__, inputs):
        if pairs.setdefault(sources[input], input) != input:
            both = f"{pairs[sources[input]]!r} and {input!r}"
            raise UserError(f"--state: the output {sources[input]!r} cannot become both {both}")
    return pairs


def _input(graph: Graph, name: str) -> Value:
    return next(value for value in graph.inputs if value.name == name)


def _appended_axis(graph: Graph, output: str, input: str) -> int | None:
    node = graph.producers.get(graph.outputs[output])
    if node and isinstance(node.operator, ops.Concat) and node.inputs[0] is _input(graph, input):
        return node.operator.axis % node.output.rank
    return None


def _marked(graph: Graph, pairs: Mapping[str, str], axes: Sequence[int | None]) -> Graph:
    kept = [_input(graph, name) for name in pairs.values()]
    for name, before, axis in zip(pairs, kept, axes, strict=True):
        _check_types(name, graph.outputs[name], before, axis)
    inputs = [value for value in graph.inputs if value not in kept]
    outputs = {name: value for name, value in graph.outputs.items() if name not in pairs}
    state = tuple(State(len(inputs) + number, len(outputs) + number, axis) for number, axis in enumerate(axes))
    outputs |= {name: graph.outputs[name] for name in pairs}
    return replace(graph, inputs=(*inputs, *kept), outputs=outputs, state=state)


def _check_types(name: str, after: Value, before: Value, axis: int | None) -> None:
    problem = f"--state: the output {name!r} is {after.type}, so it cannot become the input {before.name!r}"
    if (after.dtype, after.rank) != (before.dtype, before.rank):
        raise UserError(f"{problem}, which is {before.type}")
    for number, (new, old) in enumerate(zip(after.shape, before.shape, strict=True)):
        if index.bounds(new)[0] > index.largest(old) or index.largest(new) < index.bounds(old)[0]:
            remedy = "; give the axis that grows a range, as in --dim past=0..2047" if number == axis else ""
            raise UserError(f"{problem}, which is {before.type}{remedy}")
