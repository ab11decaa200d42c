"""Holds a node to the schema of its operator's version."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from sketchfuse.ir import index
from sketchfuse.ir.errors import ValidationError, require
from sketchfuse.ir.graph import Value

from . import control, sequences
from .files import text
from .limits import NEWEST_OPSET, OLDEST_OPSET
from .operators import TRANSLATIONS
from .refusals import DOMAIN_REASONS, REASONS, Unsupported
from .tensors import TYPE_CODES, read_tensor

Schema: TypeAlias = Any
"""An `onnx.defs.OpSchema`, whose type stub lacks much of it."""

TRANSLATED = frozenset({*TRANSLATIONS, *control.TRANSLATIONS, *sequences.TRANSLATIONS})
"""Any other operator is expanded from its function body."""

_CANNOT_UPGRADE = f"onnx.version_converter cannot bring this model to opset {OLDEST_OPSET}"
_CONVERT = "convert the model with onnx.version_converter"


def domain_of(name: str) -> str:
    """The standard domain, which has two spellings, is empty."""
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in imports}


def is_too_old(name: str, opset: int) -> bool:
    """Whether the operator's meaning changed between that opset and the oldest that we read."""
    has_both = opset < OLDEST_OPSET and onnx.defs.has(name, OLDEST_OPSET)
    return has_both and onnx.defs.get_schema(name, OLDEST_OPSET).since_version > opset


def find_schema(node: NodeProto, opsets: Mapping[str, int]) -> Schema:
    """The schema of an operator that can be compiled."""
    name, opset = text(node.op_type), opsets.get("")
    if domain := domain_of(node.domain):
        unknown = "this operator of a custom domain is not supported; docs/onnx.md lists those that are"
        raise Unsupported(DOMAIN_REASONS.get(domain, unknown))
    if name in REASONS:
        raise Unsupported(REASONS[name])
    if opset is None or opset < 1:
        raise ValidationError("the model names no opset, so it is truncated or damaged; download or export it again")
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise Unsupported(
            f"opset {opset} is newer than the installed onnx knows; "
            f"upgrade onnx, or export to opset {min(newest, NEWEST_OPSET)} or older"
        )
    if not onnx.defs.has(name, opset):
        raise Unsupported(f"opset {opset} has no such operator")
    schema: Schema = onnx.defs.get_schema(name, opset)
    if name not in TRANSLATED:
        if not schema.has_function and not schema.has_context_dependent_function:
            raise Unsupported("this operator is not supported; docs/onnx.md lists those that are")
    elif schema.since_version > NEWEST_OPSET:
        raise Unsupported(f"its meaning in opset {opset} is newer than sketchfuse; {_CONVERT} to opset {NEWEST_OPSET}")
    elif is_too_old(name, opset):
        raise Unsupported(f"its meaning in opset {opset} is too old, and {_CANNOT_UPGRADE}")
    return schema


def check_node(
    node: NodeProto, schema: Schema, attributes: Mapping[str, AttributeProto], given: Sequence[bool]
) -> None:
    """Refuse the wrong number of inputs or outputs, and attributes that are missing, unknown or of the wrong type."""
    version = f"in opset {schema.since_version}"
    require(len(given) <= schema.max_input, f"takes at most {schema.max_input} inputs {version}, not {len(given)}")
    require(1 <= len(node.output) <= schema.max_output, f"cannot have {len(node.output)} outputs")
    for position, formal in enumerate(schema.inputs):
        is_given = position < len(given) and given[position]
        options = onnx.defs.OpSchema.FormalParameterOption
        require(
            is_given
            or formal.option == options.Optional
            or (formal.option == options.Variadic and not formal.min_arity),
            f"input {formal.name!r} is missing",
        )
    formals = schema.attributes
    for name, attribute in attributes.items():
        require(name in formals, f"has no attribute {name!r} {version}")
        require(attribute.type == int(formals[name].type), f"attribute {name!r} must be {formals[name].type.name}")
    for name, formal_attribute in formals.items():
        require(name in attributes or not formal_attribute.required, f"attribute {name!r} is missing")


def defaults_of(schema: Schema) -> dict[str, AttributeProto]:
    return {name: formal.default_value for name, formal in schema.attributes.items() if formal.default_value.type}


def attribute_value(attribute: AttributeProto, model_path: Path | None) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return read_tensor(value, model_path)
    if isinstance(value, list):
        return tuple(text(item) if isinstance(item, bytes) else item for item in value)
    return text(value) if isinstance(value, bytes) else value


def function_body(
    node: NodeProto,
    schema: Schema,
    opset: int,
    attributes: Mapping[str, AttributeProto],
    values: Sequence[Value | None],
) -> FunctionProto:
    """The body that the onnx library gives an operator."""
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((known for known in versions if known <= opset), default=min(versions))
    if schema.function_opset_versions:
        return _parse(schema.get_function_with_opset_version(version))
    inputs = [f"input{position}" if value else "" for position, value in enumerate(values)]
    resolved = onnx.helper.make_node(node.op_type, inputs, [text(name) for name in node.output])
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    types = [_type_of(value).SerializeToString() for value in values]
    try:
        content = schema.get_context_dependent_function_with_opset_version(version, resolved.SerializeToString(), types)
    except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
        raise ValidationError(f"onnx cannot expand it: {str(error)!r}") from error
    require(content, "onnx cannot expand it for these operands and attributes")
    return _parse(content)


def _parse(content: bytes) -> FunctionProto:
    function = FunctionProto()
    function.ParseFromString(content)
    return function


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [None if isinstance(extent, index.Expression) else extent for extent in value.shape]
    return onnx.helper.make_tensor_type_proto(TYPE_CODES[value.dtype], shape)
