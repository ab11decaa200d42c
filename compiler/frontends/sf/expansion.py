"""Runs a model's statements, unrolling blocks and loops, to build its graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.arguments import array_of, attribute_types, checked_attribute, literal_type, suggestion, takes_words
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.calling import one_or_all
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.types import Array, DType, TensorType, static

from ...system.limits import checked_type
from ..bindings import Bindings
from ..inlining import inline
from . import limits, terms
from .bodies import with_bodies
from .library import Library, operators
from .syntax import Fault, Tree, at, spelling
from .terms import Term, Word, describe
from .weights import fill_seeded, stored_weight

_LITERALS: Mapping[str, Term] = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}
_INFIX = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod", "**": "pow", "@": "matmul"}
_SEEDING = {"seed": int, "scale": float, "mean": float}

Wanted = Literal["tensor", "size", "word", "anything"]
"""Settles what a name means where it could mean several things. A block's keyword argument may be anything."""


@dataclass(frozen=True)
class Scope:
    """The names in sight, and how to name the tensors made there."""

    variables: dict[str, Term]
    prefix: str = ""
    """The path of block calls, such as `layer1.0.`."""
    suffix: str = ""
    """The turn of each enclosing loop, such as `.2`."""
    statement: str = ""
    """The full name of the statement's first result."""
    wants: Wanted = "tensor"

    @property
    def is_unrolled(self) -> bool:
        return bool(self.prefix or self.suffix)

    def full_name(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"

    def wanting(self, wants: Wanted) -> Scope:
        return self if wants == self.wants else replace(self, wants=wants)


class Expansion:
    def __init__(
        self,
        blocks: Mapping[str, Tree],
        models: Mapping[str, Path],
        weights: Mapping[str, Array] | None,
        library: Library,
        data_bound: int | None,
    ) -> None:
        self.builder = Builder()
        self.dimensions: dict[str, index.Dimension] = {}
        self._fills: list[Callable[[], None]] = []
        """Constants get their values last, so that a file past a limit is refused before the memory is touched."""
        self._blocks, self._models, self._weights, self._library = blocks, models, weights, library
        self._data_bound = data_bound
        self._calls = Builder()  # Only to keep the paths of block calls unique.
        self._weight_names: set[str] = set()
        self._depth = self._steps = self._generated_bytes = 0

    def fill_constants(self) -> None:
        while self._fills:
            self._fills.pop()()

    def run(self, body: Tree, scope: Scope) -> None:
        for statement in body.children:
            with self._within(statement, scope):
                (self._assign if statement.data == "assignment" else self._loop)(statement, scope)

    def evaluate(self, tree: Tree, scope: Scope, names: Sequence[str] = ()) -> Term:
        """What an expression stands for. If it applies an operator, the results take these `names`."""
        with self._within(tree, scope):
            match tree.data:
                case "name":
                    return self._look_up(tree, scope)
                case "number":
                    return terms.number(str(tree.children[0]))
                case "literal":
                    return _LITERALS[str(tree.children[0])]
                case "list":
                    return self._list(tree, scope)
                case "shape":
                    return self.tensor(tree.children[0], scope).shape
                case "element":
                    return self._element(tree, scope)
                case "negation":
                    operand = self.evaluate(tree.children[0], scope)
                    if isinstance(operand, Value):
                        return self._apply(ops.Neg(), [operand], scope, names)
                    negated: Term = -operand if isinstance(operand, float) else terms.calculate("-", 0, operand)
                    return negated
                case "call":
                    return self._call(tree, scope, names)
                case "weight":
                    return self._weight(tree, scope)
                case "constant":
                    return self._constant(tree, scope)
                case _:
                    return self._infix(tree, scope, names)

    def tensor(self, tree: Tree, scope: Scope) -> Value:
        term = self.evaluate(tree, scope.wanting("tensor"))
        if not isinstance(term, Value):
            raise Fault(tree, f"expected a tensor, but this is {describe(term)}")
        return term

    def extent(self, tree: Tree, scope: Scope) -> index.Dimension:
        term = self.evaluate(tree, scope.wanting("size"))
        if isinstance(term, bool) or not isinstance(term, int | index.Expression) or index.largest(term) < 0:
            hint = "; divide with //" if isinstance(term, float) and tree.data == "product" else ""
            raise Fault(tree, f"a size must be a whole number from 0 up, not {describe(term)}{hint}")
        return term

    def tensor_type(self, tree: Tree, scope: Scope) -> TensorType:
        with at(tree):
            shape = tuple(self.extent(extent, scope) for extent in tree.children[1:])
            return checked_type(TensorType(element_type(tree), shape))

    @contextmanager
    def _within(self, tree: Tree, scope: Scope) -> Iterator[None]:
        self._depth += 1
        self._steps += scope.is_unrolled
        try:
            if self._depth > limits.NESTING:
                raise UserError(f"brackets, loops and block calls nest more than {limits.NESTING} deep")
            if self._steps > limits.STEPS:
                raise UserError(limits.too_many_steps())
            yield
        except UserError as error:
            raise Fault(tree, str(error)) from None
        self._depth -= 1

    def _assign(self, statement: Tree, scope: Scope) -> None:
        targets, expression = statement.children
        names = [scope.full_name(spelling(target)) for target in targets.children]
        _bind(targets, self.evaluate(expression, replace(scope, statement=names[0]), names), scope)

    def _loop(self, statement: Tree, scope: Scope) -> None:
        targets, expression, body = statement.children
        items = self.evaluate(expression, scope)
        if not isinstance(items, tuple | range):
            raise Fault(expression, f"a loop takes a list or a range, such as range(3), not {describe(items)}")
        for position, item in enumerate(items):
            turn = replace(scope, suffix=f"{scope.suffix}.{item if isinstance(items, range) else position}")
            with self._within(statement, turn):
                _bind(targets, item, turn)
                self.run(body, turn)

    def _look_up(self, tree: Tree, scope: Scope) -> Term:
        name = spelling(tree)
        term = scope.variables.get(name)
        if scope.wants == "word":
            return term if name in scope.variables and not isinstance(term, Value) else Word(name, tree)
        hidden = scope.wants == "size" and isinstance(term, Value)
        if name in self.dimensions and (hidden or name not in scope.variables):
            return self.dimensions[name]
        if name not in scope.variables:
            if scope.wants == "anything":
                return Word(name, tree)
            raise UserError(f"{name!r} is not defined{suggestion(name, (*scope.variables, *self.dimensions))}")
        if isinstance(term, Word) and scope.wants != "anything":
            raise Fault(term.place, f"{term.text!r} is not defined")
        return term

    def _list(self, tree: Tree, scope: Scope) -> Term:
        items = tuple(self.evaluate(item, scope) for item in tree.children)
        for place, item in zip(tree.children, items, strict=True):
            # Otherwise `a = [a, a]` in a loop would double a list at each turn.
            if place.data != "list" and isinstance(item, tuple) and any(isinstance(part, tuple) for part in item):
                raise Fault(place, "a list of lists can go into another list only if it is written out there")
        return items

    def _element(self, tree: Tree, scope: Scope) -> Term:
        items, position = self.evaluate(tree.children[0], scope), self.evaluate(tree.children[1], scope.wanting("size"))
        if not isinstance(items, tuple | range):
            hint = "; use slice or gather" if isinstance(items, Value) else ""
            raise UserError(f"only a list has elements, and this is {describe(items)}{hint}")
        if not isinstance(position, int) or not -len(items) <= position < len(items):
            raise Fault(tree.children[1], f"{describe(items)} has no element {describe(position)}")
        return items[position]

    def _infix(self, tree: Tree, scope: Scope, names: Sequence[str]) -> Term:
        left = self.evaluate(tree.children[0], scope)
        for symbol, operand in zip(tree.children[1::2], tree.children[2::2], strict=True):
            right = self.evaluate(operand, scope)
            with at(symbol):
                if symbol in _INFIX and (isinstance(left, Value) or isinstance(right, Value)):
                    last = operand is tree.children[-1]
                    left = self._apply(operators()[_INFIX[str(symbol)]](), [left, right], scope, names if last else ())
                else:
                    left = terms.calculate(str(symbol), left, right)
        return left

    def _call(self, tree: Tree, scope: Scope, names: Sequence[str]) -> Term:
        name = spelling(tree.children[0])
        if isinstance(word := scope.variables.get(name), Word):
            name = word.text
        positional, keywords = _split(tree.children[1])
        known = self._library.operators
        if name in self._models:
            return self._inline(name, positional, keywords, scope, names)
        is_function = name in terms.FUNCTIONS and name not in self._blocks
        if not is_function and name not in self._blocks and name not in known:
            raise UserError(f"unknown operator {name!r}{suggestion(name, (*known, *self._blocks, *self._models))}")
        inner = scope if is_function and scope.wants == "size" else scope.wanting("tensor")
        arguments = [self.evaluate(argument, inner) for argument in positional]
        if name in self._blocks:
            return self._expand(tree, name, arguments, keywords, scope, names)
        if is_function and (name not in known or not any(isinstance(argument, Value) for argument in arguments)):
            require(not keywords, f"{name} takes no attributes")
            return terms.FUNCTIONS[name](*arguments)
        return self._apply(self._operator(tree, known[name], arguments, keywords, scope), arguments, scope, names)

    def _operator(
        self, call: Tree, kind: type[Operator], operands: Sequence[Term], keywords: Mapping[str, Tree], scope: Scope
    ) -> Operator:
        name, types = kind.name, attribute_types(kind)
        # An attribute that is a graph is written as the name of a block.
        bodies = [key for key in types if types[key] is Graph]
        attributes = self._attributes(name, keywords, {**types, **dict.fromkeys(bodies, str)}, scope)
        for field in dataclasses.fields(kind):
            given = field.name in attributes or field.default is not dataclasses.MISSING
            require(given, f"{name} needs the attribute {field.name}, as in {name}(..., {field.name}=...)")
        if not bodies:
            return kind(**attributes)
        blocks = {key: attributes.pop(key) for key in bodies}
        return with_bodies(kind, attributes, blocks, operands, self.builder, partial(self._body, call, scope))

    def _body(self, call: Tree, scope: Scope, block: str, inputs: Sequence[Value]) -> Term:
        """A body is expanded once, so its tensors and weights go by their own names."""
        require(block in self._blocks, f"there is no block {block!r}{suggestion(block, self._blocks)}")
        outer, self._weight_names = self._weight_names, set()
        results = self._expand(call, block, inputs, {}, scope, [block], is_body=True)
        self._weight_names = outer
        return results

    def _attributes(
        self, owner: str, keywords: Mapping[str, Tree], types: Mapping[str, Any], scope: Scope
    ) -> dict[str, Any]:
        attributes = {}
        for name, keyword in keywords.items():
            if name not in types:
                hint = suggestion(name, types) or f"; it has {', '.join(types) or 'none'}"
                raise Fault(keyword, f"{owner} has no attribute {name!r}{hint}")
            expression = keyword.children[1]
            term = self.evaluate(expression, scope.wanting("word" if takes_words(types[name]) else "size"))
            with at(expression):
                attributes[name] = checked_attribute(name, terms.as_attribute(term), types[name])
        return attributes

    def _apply(self, operator: Operator, arguments: Sequence[Term], scope: Scope, names: Sequence[str]) -> Term:
        if scope.is_unrolled and len(self.builder.nodes) >= limits.OPERATORS:
            raise UserError(limits.too_many_operators())
        names = names or [f"{scope.statement}.{operator.name}"]
        dtypes = [argument.dtype for argument in arguments if isinstance(argument, Value)]
        operands = [self._operand(argument, dtypes, scope) for argument in arguments]
        types = _result_types(operator, *(operand.type for operand in operands))
        names = names if len(names) == len(types) else [names[0]] * len(types)
        results = tuple(map(Value, map(self.builder.unique, names), types))
        self.builder.nodes.append(Node(operator, tuple(operands), results, origins=(results[0].name,)))
        return results[0] if len(results) == 1 else results

    def _operand(self, term: Term, beside: Sequence[DType], scope: Scope) -> Value:
        if isinstance(term, index.Expression):
            size = self._apply(ops.Extent(term), [], scope, ())
            term = self._apply(ops.Cast(literal_type(beside, 0)), [size], scope, ())
        if isinstance(term, Value):
            return term
        if not isinstance(term, int | float):
            raise UserError(f"an operand is a tensor or a number, not {describe(term)}; attributes are name=value")
        scalar = array_of([term], literal_type(beside, term)).reshape(())
        return self.builder.constant(scalar, name=f"{scope.statement}.number")

    def _expand(
        self,
        call: Tree,
        name: str,
        arguments: Sequence[Term],
        keywords: Mapping[str, Tree],
        scope: Scope,
        names: Sequence[str],
        is_body: bool = False,
    ) -> Term:
        _, parameters, results, body = self._blocks[name].children
        defaults = {spelling(parameter.children[0]): parameter.children[1] for parameter in parameters.children}
        require(len(arguments) <= len(defaults), f"{name!r} takes ({', '.join(defaults)}), but got {len(arguments)}")
        variables = dict(zip(defaults, arguments, strict=False))
        for parameter, keyword in keywords.items():
            if parameter not in defaults:
                raise Fault(keyword, f"{name!r} has no parameter {parameter!r}{suggestion(parameter, defaults)}")
            if parameter in variables:
                raise Fault(keyword, f"{parameter!r} is given twice")
            variables[parameter] = self.evaluate(keyword.children[1], scope.wanting("anything"))
        for parameter, default in defaults.items():
            require(parameter in variables or default is not None, f"{name!r} needs the argument {parameter!r}")
        path = self._call_path(name, scope, names)
        inner = Scope(variables, scope.prefix if is_body else f"{path}.", statement=path)
        try:
            for parameter, default in defaults.items():
                if parameter not in variables:
                    variables[parameter] = self.evaluate(default, inner.wanting("anything"))
            self.run(body, inner)
            returned = tuple(self.evaluate(result, inner) for result in results.children)
        except Fault as fault:
            fault.calls.append(call)
            raise
        return returned[0] if len(returned) == 1 else returned

    def _inline(
        self, name: str, positional: Sequence[Tree], keywords: Mapping[str, Tree], scope: Scope, names: Sequence[str]
    ) -> Term:
        from ..onnx.calling import by_name, input_names  # It is slow to import, and few files need it.

        file = self._models[name]
        by_keyword = {key: self.tensor(keyword.children[1], scope) for key, keyword in keywords.items()}
        operands = by_name(input_names(file), [self.tensor(tree, scope) for tree in positional], by_keyword)
        if any(value.is_constant for value in operands.values()):
            self.fill_constants()
        graph = self._library.read_onnx(file, Bindings.of_call(operands, self._data_bound))
        if scope.is_unrolled and len(self.builder.nodes) + len(graph.nodes) > limits.OPERATORS:
            raise UserError(limits.too_many_operators())
        path = self._call_path(name, scope, names)
        results: Term = one_or_all(inline(self.builder, graph, operands, f"{path}."))
        return results

    def _call_path(self, block: str, scope: Scope, names: Sequence[str]) -> str:
        """What the full names within a call start with."""
        return self._calls.unique(names[0] if names else f"{scope.statement}.{block}")

    def _weight(self, tree: Tree, scope: Scope) -> Value:
        declared, seeded = tree.children
        name, type = scope.statement, self.tensor_type(declared, scope)
        require(name not in self._weight_names, f"the weight {name!r} is declared twice; give each its own name")
        self._weight_names.add(name)
        static(type.shape, "a weight's shape")
        if seeded is not None:
            require(type.dtype.is_float, f"only floating-point weights can be seeded; cast one to {type.dtype}")
            positional, keywords = _split(seeded.children[0]) if seeded.children[0] else ([], {})
            require(not positional, "seeded takes only the attributes seed=, scale= and mean=")
            settings = self._attributes("seeded", keywords, _SEEDING, scope)
        if self._weights is not None:
            return self.builder.constant(stored_weight(self._weights, name, type), name=name)
        require(seeded, f"the weight {name!r} has no values; pass --weights FILE, or put 'seeded' after its type")
        array = self._allocate(type)
        self._fills.append(partial(fill_seeded, array, name, **settings))
        return self.builder.constant(array, name=name)

    def _constant(self, tree: Tree, scope: Scope) -> Value:
        declared, expression = tree.children
        type = self.tensor_type(declared, scope)
        array, term = self._allocate(type), self.evaluate(expression, scope.wanting("size"))
        with at(expression):
            values = array_of(terms.as_numbers(term, array.shape), type.dtype)
        self._steps += values.size * scope.is_unrolled
        self._fills.append(partial(np.copyto, array.reshape(-1), values))
        return self.builder.constant(array, name=scope.statement)

    def _allocate(self, type: TensorType) -> Array:
        shape = static(type.shape, "a constant's shape")
        self._generated_bytes += type.largest_bytes
        limit = limits.GENERATED_BYTES
        require(self._generated_bytes <= limit, f"seeded weights and constants come to more than {limit >> 30} GiB")
        try:
            return np.empty(shape, type.dtype.numpy)
        except MemoryError:
            raise UserError(f"there is not enough memory for {type}") from None


def element_type(type: Tree) -> DType:
    name = str(type.children[0])
    if name not in tuple(DType):
        raise Fault(type, f"unknown element type {name!r}; use one of {', '.join(DType)}")
    return DType(name)


@lru_cache(maxsize=1024)
def _result_types(operator: Operator, *operands: TensorType) -> tuple[TensorType, ...]:
    """Remembered, since unrolling repeats itself and a composite decomposes to find its types."""
    results = Builder().add_all(operator, *(Value("operand", type) for type in operands))
    return tuple(checked_type(result.type) for result in results)


def _bind(targets: Tree, term: Term, scope: Scope) -> None:
    names = [spelling(target) for target in targets.children]
    if len(names) == 1:
        scope.variables[names[0]] = term
    elif isinstance(term, tuple | range) and len(term) == len(names):
        scope.variables.update(zip(names, term, strict=True))
    else:
        raise Fault(targets, f"{len(names)} names cannot share {describe(term)}")


def _split(arguments: Tree) -> tuple[list[Tree], dict[str, Tree]]:
    positional: list[Tree] = []
    keywords: dict[str, Tree] = {}
    for argument in arguments.children:
        if argument.data != "keyword":
            if keywords:
                raise Fault(argument, "operands come before attributes, and a list of values needs [brackets]")
            positional.append(argument)
        elif (name := spelling(argument.children[0])) in keywords:
            raise Fault(argument, f"{name!r} is given twice")
        else:
            keywords[name] = argument
    return positional, keywords
