"""Walks an ONNX model, through its functions and branches, and builds the graph.

A node that cannot be translated leaves its results unknown, and the walk goes on, so that one message can list
all that is wrong. What no output depends on is no ground to refuse a model.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, TensorType

from ...system.limits import checked_type
from ..bindings import Bindings, Declared, check_symbols
from . import control, remedies, schemas, sequences, structure
from .call import Call, Translation
from .files import load_model, text
from .known import Evaluator
from .operators import TRANSLATIONS, VENDOR_OPERATORS
from .recording import Recorder
from .refusals import Refusal, Unsupported, UnsupportedModel
from .sequences import Held
from .sizes import Sizes
from .tensors import element_type, read_tensor
from .tidying import tidy
from .upgrading import upgraded
from .vendor import VendorOperator

Results = Sequence[Held | None]
"""None stands for a tensor that is unknown because of an earlier failure."""

_ONLY_TENSORS = "only tensors are supported, not sequences, maps or optional values"
_SKIP_UNUSED_OUTPUTS = frozenset({"If", "Loop", "LSTM", "GRU", "RNN"})
"""Their outputs come from a body, which would compute them even if nothing read them."""


def read_onnx(
    model: str | PathLike[str] | onnx.ModelProto,
    bindings: Bindings | None = None,
    vendor_operators: Sequence[VendorOperator] = (),
) -> Graph:
    """The model's graph, with its open dimensions bound. `vendor_operators` add to our own, or replace them."""
    loaded, path = (model, None) if isinstance(model, onnx.ModelProto) else (load_model(Path(model)), Path(model))
    return Reader(loaded, path, vendor_operators, bindings or Bindings()).read()


def model_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller gives. Older exporters list the weights among them too."""
    weights = dict(_weights(graph))
    return [declared for declared in graph.input if declared.name not in weights]


def _weights(graph: GraphProto) -> Iterator[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]]:
    yield from ((weight.name, weight) for weight in graph.initializer)
    yield from ((weight.values.name, weight) for weight in graph.sparse_initializer)


@dataclass(frozen=True)
class _Owner:
    operator: str
    node: str


@dataclass(frozen=True)
class Scope:
    """Where a node stands: in the model's graph, a branch, or the body of a function."""

    tensors: ChainMap[str, Held | None]
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto]
    """The attributes of the call whose body this is."""
    omitted: frozenset[str] = frozenset()
    """The optional inputs that the call left out."""
    prefix: str = ""
    depth: int = 0
    owner: _Owner | None = None
    """Set within a standard operator's body, since the user wrote nothing smaller than that operator."""


class _BodyFailed(Exception):
    """Why a body has no result has been noted already."""


class Reader:
    def __init__(
        self, model: onnx.ModelProto, path: Path | None, vendor_operators: Sequence[VendorOperator], bindings: Bindings
    ) -> None:
        self.model, self.path, self.bindings = model, path, bindings
        self.vendor_operators = {(known.domain, known.name): known for known in (*VENDOR_OPERATORS, *vendor_operators)}
        self.functions = {
            (schemas.domain_of(function.domain), function.name, function.overload): function
            for function in model.functions
        }
        self.builder = Recorder()
        self.sizes = Sizes(self.builder, Evaluator(self.builder), bindings.data_bound)
        self.tensor_names: dict[Value, str] = {}
        self.node_names = Builder()
        self.nodes_read = 0
        self.refusals: list[Refusal] = []
        self.errors: list[str] = []
        self.switches: dict[str, None] = {}
        """The inputs that choose between branches, of which one has failed."""

    def read(self) -> Graph:
        structure.check_expansion(self.model.graph, self.functions)
        names = self._output_names()
        tensors = self._inputs(names)
        has_inputs = not self.errors and not self.refusals
        shapes = {text(name): value.shape for name, value in tensors.items() if isinstance(value, Value)}
        model = upgraded(self.model, shapes)
        scope = Scope(ChainMap(tensors), schemas.opsets_of(model.opset_import), {})
        outputs = {}
        for name, result in zip(names, self._graph(model.graph, scope, names), strict=True):
            if isinstance(result, Value):
                outputs[text(name)] = result
            elif result:
                self.refusals.append(Refusal("Output", f"output {text(name)!r}", _ONLY_TENSORS))
        # With every output known, whatever failed was for a branch that is not taken or a result that is not used.
        if not (has_inputs and names and len(outputs) == len(set(names))):
            raise self._failure(model.graph, names, scope)
        metadata = {text(entry.key): text(entry.value) for entry in model.metadata_props}
        return tidy(self.builder.finish(outputs, text(self.model.graph.name) or "model", metadata), self.tensor_names)

    def _failure(self, graph: GraphProto, outputs: Sequence[str], scope: Scope) -> UserError:
        deciding = [*(name for refusal in self.refusals for name in refusal.deciding_inputs), *self.switches]
        notes = remedies.constants(deciding, self.builder.inputs)
        if not self.refusals:
            return UserError(
                "\n".join([*remedies.errors(self.errors), *notes]) or "the model has no outputs; export it again"
            )
        notes += remedies.outputs(graph, outputs, scope.tensors, self.builder)
        return UnsupportedModel(self.refusals, [*(f"also, {line}" for line in remedies.errors(self.errors)), *notes])

    def _output_names(self) -> list[str]:
        graph = self.model.graph
        if not self.bindings.outputs:
            return [output.name for output in graph.output]
        names = (
            *(declared.name for declared in graph.input),
            *(name for node in graph.node for name in node.output if name),
        )
        tensors = {text(name): name for name in names}
        return [tensors[name] for name in self.bindings.chosen_outputs(tensors)]

    @contextmanager
    def _blaming(self, what: str, kind: str, name: str) -> Iterator[None]:
        """Note a failure, and go on."""
        try:
            yield
        except structure.PastLimit:
            raise
        except _BodyFailed:
            pass
        except Unsupported as refusal:
            self.refusals.append(Refusal(what, f"{kind} {name!r}", str(refusal), refusal.deciding_inputs))
        except UserError as error:
            operator = f" ({what})" if kind == "node" and what.isprintable() else ""
            self.errors.append(f"{kind} {name!r}{operator}: {error}")

    def _inputs(self, outputs: Sequence[str]) -> dict[str, Held | None]:
        bindings, inputs = self.bindings, {text(declared.name): declared for declared in model_inputs(self.model.graph)}
        unused: set[str] = set()
        if bindings.outputs:
            needed = structure.needed_tensors(self.model.graph.node, outputs)
            unused = {name for name, declared in inputs.items() if declared.name not in needed}
        try:
            declared_shapes = {
                name: _declared_shape(declared.type, name in bindings.shapes) for name, declared in inputs.items()
            }
            shapes = bindings.bind(declared_shapes, unused)
            if not bindings.is_part:
                check_symbols(list(shapes.values()))
        except UserError as error:
            # That the model cannot be compiled at all, if so, is worth hearing first.
            self.errors.append(str(error))
            shapes = {}
        tensors: dict[str, Held | None] = {declared.name: None for declared in inputs.values()}
        for name, declared in inputs.items():
            type = None
            with self._blaming("Input", "input", name):
                if name not in unused and not declared.type.HasField("tensor_type"):
                    raise Unsupported(_ONLY_TENSORS)
                dtype = None if name in unused else element_type(declared.type.tensor_type.elem_type)
                type = checked_type(TensorType(dtype, shapes[name])) if dtype and name in shapes else None
            if type and name in bindings.constants:
                tensors[declared.name] = self.builder.constant(bindings.constant(name, type), name=name)
            elif type:
                tensors[declared.name] = self.builder.input(name, type)
        return tensors

    def _graph(self, graph: GraphProto, scope: Scope, outputs: Sequence[str] | None = None) -> Results:
        outputs = [output.name for output in graph.output] if outputs is None else outputs
        needed = structure.needed_tensors(graph.node, outputs)
        for name, stored in _weights(graph):
            if name not in needed:
                continue
            scope.tensors[name] = None
            with self._blaming("Initializer", "weight", text(name)):
                scope.tensors[name] = value = self.builder.constant(read_tensor(stored, self.path))
                self.tensor_names[value] = scope.prefix + text(name)
        return self._nodes(graph.node, outputs, scope)

    def _nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope) -> Results:
        self.nodes_read += len(nodes)
        structure.check_node_count(self.nodes_read)
        structure.check_depth(scope.depth)
        names, needed = self._name_nodes(nodes, scope), structure.needed_tensors(nodes, outputs)
        for position in structure.running_order(nodes):
            node, domain = nodes[position], schemas.domain_of(nodes[position].domain)
            if needed.isdisjoint(node.output):
                continue
            what = f"{domain}.{text(node.op_type)}" if domain else text(node.op_type)
            results: Results = ()
            blamed = f"{scope.owner.operator}, which needs {what}" if scope.owner else what
            with self._blaming(blamed, "node", names[position]), self.builder.origin(names[position]):
                wanted = [bool(name) and name in needed for name in node.output]
                results = self._node(node, names[position], scope, wanted)
            scope.tensors.update(dict.fromkeys(filter(None, node.output)))
            for name, value in zip(node.output, results, strict=False):
                if name and value:
                    scope.tensors[name] = value
                    if not scope.owner and isinstance(value, Value):
                        self.tensor_names.setdefault(value, scope.prefix + text(name))
        for name in outputs:
            if name not in scope.tensors and not scope.owner:
                raise UserError(f"output {text(name)!r} is computed by no node; the model is damaged")
        return [scope.tensors.get(name) for name in outputs]

    def _name_nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> list[str]:
        """Each node's own name if it has one that is free, or else its operator and position."""
        if scope.owner:
            return [scope.owner.node] * len(nodes)
        unique = self.node_names.unique
        given = [unique(scope.prefix + text(node.name)) if node.name else None for node in nodes]
        return [name or unique(f"{scope.prefix}{text(nodes[at].op_type)}_{at}") for at, name in enumerate(given)]

    def _node(self, node: NodeProto, name: str, scope: Scope, wanted: Sequence[bool]) -> Results:
        function = self.functions.get(structure.callee_key(node))
        attributes = _attributes(node, scope)
        given = [tensor != "" and tensor in scope.tensors for tensor in node.input]
        values = [scope.tensors.get(tensor) if tensor else None for tensor in node.input]
        for tensor, is_given in zip(node.input, given, strict=True):
            require(is_given or not tensor or tensor in scope.omitted, f"reads {text(tensor)!r}, which nothing defines")
        is_known = all(value or not is_given for is_given, value in zip(given, values, strict=True))
        if function:
            operands = {position: values[position] for position, is_given in enumerate(given) if is_given}
            return self._call(function, node, attributes, operands, replace(scope, prefix=f"{name}/"))
        if vendor := self.vendor_operators.get((schemas.domain_of(node.domain), text(node.op_type))):
            vendor.check_inputs(given)
            return self._vendor_node(node, vendor, attributes, _tensors(values), scope, wanted) if is_known else ()
        schema = self._schema(node, name, scope)
        schemas.check_node(node, schema, attributes, given)
        attributes = schemas.defaults_of(schema) | attributes
        if not is_known:
            # A branch may be one that is never taken, so it alone is no ground to refuse the model.
            self._survey(structure.subgraphs(node) if self.refusals or node.op_type != "If" else (), name, scope)
            return ()
        if node.op_type == "Identity":
            return values
        if node.op_type not in schemas.TRANSLATED:
            inner = replace(scope, owner=scope.owner or _Owner(node.op_type, name))
            return self._expand(node, schema, attributes, _tensors(values), inner)
        call = Call(
            self.sizes,
            schema.since_version,
            _tensors(values) if node.op_type in TRANSLATIONS else _without_sequences(values),
            {formal.name: position for position, formal in enumerate(schema.inputs)},
            self._attribute_values(attributes),
            wanted if node.op_type in _SKIP_UNUSED_OUTPUTS else list(map(bool, node.output)),
            self.bindings.keeps_state,
        )
        if node.op_type in control.TRANSLATIONS:
            return control.TRANSLATIONS[node.op_type](call, values, partial(self._body, node, name, call, scope))
        if node.op_type in sequences.TRANSLATIONS:
            return [sequences.TRANSLATIONS[node.op_type](call, values)]
        return _translate(TRANSLATIONS[node.op_type], call)

    def _body(
        self, node: NodeProto, name: str, call: Call, scope: Scope, graph: GraphProto, inputs: Sequence[Held]
    ) -> Sequence[Held]:
        formals = [declared.name for declared in model_inputs(graph)]
        require(len(formals) == len(inputs), f"its body takes {len(formals)} inputs, not {len(inputs)}")
        tensors = scope.tensors.new_child(dict(zip(formals, inputs, strict=True)))
        prefix = scope.prefix if node.op_type == "If" else f"{name}/"
        results = self._graph(graph, replace(scope, tensors=tensors, prefix=prefix, depth=scope.depth + 1))
        if all(results):
            return [result for result in results if result]
        if node.op_type == "If" and (switches := self.builder.inputs_behind(call.x.value)):
            self.switches |= dict.fromkeys(switches)
            self._survey([other for other in structure.subgraphs(node) if other is not graph], name, scope)
        raise _BodyFailed

    def _vendor_node(
        self,
        node: NodeProto,
        vendor: VendorOperator,
        attributes: Mapping[str, AttributeProto],
        values: Sequence[Value | None],
        scope: Scope,
        wanted: Sequence[bool],
    ) -> Results:
        version = scope.opsets.get(vendor.domain, 1)
        settings = vendor.with_defaults(self._attribute_values(attributes))
        call = Call(self.sizes, version, values, vendor.positions, settings, wanted, self.bindings.keeps_state)
        results = _translate(vendor.translate, call)
        for position, is_wanted in enumerate(wanted):
            if is_wanted and not (position < len(results) and results[position]):
                raise Unsupported(f"its output {position} is not supported")
        return results

    def _attribute_values(self, attributes: Mapping[str, AttributeProto]) -> dict[str, Any]:
        return {name: schemas.attribute_value(attribute, self.path) for name, attribute in attributes.items()}

    def _schema(self, node: NodeProto, name: str, scope: Scope) -> schemas.Schema:
        try:
            return schemas.find_schema(node, scope.opsets)
        except Unsupported:
            self._survey(structure.subgraphs(node), name, scope)
            raise

    def _survey(self, graphs: Sequence[GraphProto], name: str, scope: Scope) -> None:
        """List what is unsupported inside bodies that cannot be entered."""
        for graph in graphs:
            unknown = dict.fromkeys((*scope.tensors, *(declared.name for declared in graph.input)))
            with suppress(UserError), self.sizes.body():
                self._graph(graph, replace(scope, tensors=ChainMap(unknown), prefix=f"{name}/", depth=scope.depth + 1))

    def _expand(
        self,
        node: NodeProto,
        schema: schemas.Schema,
        attributes: Mapping[str, AttributeProto],
        values: Sequence[Value | None],
        scope: Scope,
    ) -> Results:
        """A standard operator's body, with 16-bit floats widened so that each result is rounded once."""
        wide = [value and Term(self.builder, value).widened().value for value in values]
        body = schemas.function_body(node, schema, scope.opsets[""], attributes, wide)
        results = self._call(body, node, attributes, {at: value for at, value in enumerate(wide) if value}, scope)
        # A result has the type of the operand that shares its type variable, or else that of the first operand.
        dtypes = {formal.type_str: value.dtype for formal, value in zip(schema.inputs, values, strict=False) if value}
        first = next(iter(dtypes.values()), None)

        def narrowed(result: Value, dtype: DType | None) -> Value:
            if dtype is None or dtype.arithmetic != result.dtype:
                return result
            return Term(self.builder, result).cast(dtype).value

        pairs = zip(_tensors(results), schema.outputs, strict=False)
        return [result and narrowed(result, dtypes.get(formal.type_str, first)) for result, formal in pairs]

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        attributes: Mapping[str, AttributeProto],
        operands: Mapping[int, Held | None],
        outer: Scope,
    ) -> Results:
        require(len(node.input) <= len(function.input), f"takes at most {len(function.input)} inputs")
        require(not any(node.output[len(function.output) :]), f"gives at most {len(function.output)} outputs")
        tensors = {function.input[position]: value for position, value in operands.items()}
        scope = replace(
            outer,
            tensors=ChainMap(tensors),
            omitted=frozenset(function.input) - tensors.keys(),
            opsets={**outer.opsets, **schemas.opsets_of(function.opset_import)},
            arguments={**{text(default.name): default for default in function.attribute_proto}, **attributes},
            depth=outer.depth + 1,
        )
        results = self._nodes(function.node, function.output, scope)
        is_complete = all(value or not name for name, value in zip(node.output, results, strict=False))
        require(is_complete or self.errors or self.refusals, "its body leaves an output undefined")
        return results


def _tensors(held: Results) -> list[Value | None]:
    require(all(item is None or isinstance(item, Value) for item in held), "takes tensors, not sequences")
    return _without_sequences(held)


def _without_sequences(held: Results) -> list[Value | None]:
    return [item if isinstance(item, Value) else None for item in held]


def _translate(translation: Translation, call: Call) -> Results:
    translated = translation(call)
    results = [term.value if term else None for term in ([translated] if isinstance(translated, Term) else translated)]
    for value in filter(None, results):
        checked_type(value.type)
    return results


def _attributes(node: NodeProto, scope: Scope) -> dict[str, AttributeProto]:
    """A node's attributes, with those that refer to its function's taken from the call."""
    found = {
        text(attribute.name): scope.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        for attribute in node.attribute
    }
    return {name: attribute for name, attribute in found.items() if attribute is not None}


def _declared_shape(type: onnx.TypeProto, is_given: bool) -> Declared:
    """Some exporters write an open dimension as 0, so that counts as open where the user gives the shape."""

    def extent(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dimension.HasField("dim_value"):
            return dimension.dim_value if dimension.dim_value >= (1 if is_given else 0) else None
        return None if dimension.dim_param in ("", "?", "-1", "None") else text(dimension.dim_param)

    return (
        [extent(dimension) for dimension in type.tensor_type.shape.dim] if type.tensor_type.HasField("shape") else None
    )
