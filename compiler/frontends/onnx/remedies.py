"""The last lines of a refusal: what else is wrong, and the options that would get round it."""

from collections.abc import Mapping, Sequence

from onnx import GraphProto

from sketchfuse.ir import index
from sketchfuse.ir.graph import Value

from ..bindings import shell_word
from . import structure
from .files import text
from .recording import Recorder

_MOST_LISTED = 8
_LARGEST_SETTING = 16
"""An input of more elements is data, which nobody would want to fix."""


def errors(messages: Sequence[str]) -> list[str]:
    distinct = list(dict.fromkeys(messages))
    more = [f"{len(distinct) - _MOST_LISTED} more nodes fail"] if distinct[_MOST_LISTED:] else []
    return [*distinct[:_MOST_LISTED], *more]


def constants(deciding: Sequence[str], inputs: Sequence[Value]) -> list[str]:
    settings = [
        value for value in inputs if value.name in deciding and index.largest(value.type.elements) <= _LARGEST_SETTING
    ]
    options = " ".join(f"--constant {shell_word(f'{value.name}=VALUE')}" for value in settings[:_MOST_LISTED])
    return [f"an input that is the same in every run can be fixed: {options}"] if settings else []


def outputs(graph: GraphProto, wanted: Sequence[str], tensors: Mapping[str, object], builder: Recorder) -> list[str]:
    """Names the tensors at which all that could be read ends."""
    needed = structure.needed_tensors(graph.node, wanted)
    failed = (node for node in graph.node if any(name in needed and not tensors.get(name) for name in node.output))
    ends = [
        text(name)
        for name in dict.fromkeys((*wanted, *(name for node in failed for name in node.input)))
        if isinstance(value := tensors.get(name), Value)
        and value in builder.producers
        and builder.depends_on_data(value)
    ]
    if not 0 < len(ends) <= _MOST_LISTED:
        return []
    return [f"to compile all that comes before, and do the rest yourself: --outputs {shell_word(','.join(ends))}"]
